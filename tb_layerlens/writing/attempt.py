"""One attempt's files. Everything here runs on the writing thread."""

import secrets
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tb_layerlens import __version__, storage
from tb_layerlens.errors import LayerLensError
from tb_layerlens.records import format
from tb_layerlens.records.blocks import pack_histograms, pack_units
from tb_layerlens.records.catalog import Series, catalog_to_json, weave
from tb_layerlens.records.documents import pack_document
from tb_layerlens.records.measurement import Absence, Array
from tb_layerlens.records.names import Key
from tb_layerlens.records.packed import rows_of
from tb_layerlens.records.scalars import pack_scalars
from tb_layerlens.records.step import Document, Measurements, StepRecord
from tb_layerlens.records.structure import Structure
from tb_layerlens.writing.event_file import EventFile
from tb_layerlens.writing.snapshot_files import SnapshotFiles

_REPEAT_GROWTH = 4


class Start(NamedTuple):
    step: int | None
    """None: the lowest step that gets logged."""
    worker: int = 0


class Entry(NamedTuple):
    record: StepRecord
    keep_room: bool = False
    """Whether a snapshot must leave room for the final weights."""
    last: bool = False


class _Order(NamedTuple):
    ids: Array
    """Ascending."""
    places: Sequence[int]
    """Of each id, its last place among a step's measurements."""


class AttemptFiles:
    def __init__(self, location: str, start: Start, snapshot_budget: int) -> None:
        folder = storage.join(location, format.FOLDER)
        if start.worker:
            folder = storage.join(folder, f"{format.WORKER_PREFIX}{start.worker}")
        names = (format.EVENT_FILE.fullmatch(e.name) for e in storage.list_folder(folder))
        number = max((int(name["attempt"]) + 1 for name in names if name), default=0)
        token, started = secrets.token_hex(4), time.time()
        name = format.event_file_name(started, number, token)
        self._events = EventFile(storage.join(folder, name))
        self._snapshots = SnapshotFiles(folder, token, snapshot_budget)

        self._catalog: dict[Key, tuple[int, Series]] = {}
        self._ordered: Sequence[Series] = ()
        self._order = _Order(np.zeros(0, np.int64), ())
        self._absences: dict[Key, tuple[Absence, int]] = {}
        self._structure: Structure | None = None
        self._manifest: dict[str, Any] = {
            "version": format.VERSION,
            "writer": f"tb-layerlens {__version__}",
            "attempt": number,
            "started": started,
            "start_step": start.step,
            "worker": start.worker,
        }
        self._states = {format.MANIFEST: pack_document(self._manifest)}
        self._unwritten = {format.MANIFEST}
        self._steps = 0
        self._repeat_at = 2

    def write(self, entries: Sequence[Entry]) -> None:
        """One failure loses only its own part; the first is raised when all have been tried."""
        by_step = [(step, list(run)) for step, run in groupby(entries, lambda e: e.record.step)]
        errors: list[Exception] = []

        def go_on_after(part: Callable[..., None], *arguments: object) -> None:
            try:
                part(*arguments)
            except Exception as error:
                errors.append(error)
                self._unwritten.update(self._states)  # They may be among what was lost.

        go_on_after(self._notice_removal)
        for step, parts in by_step:
            go_on_after(self._add_step, step, [part.record for part in parts])
        go_on_after(self._events.commit)  # Before the snapshots, which can take a while.
        for step, parts in by_step:
            go_on_after(self._add_snapshot, step, parts)
        if entries[-1].last:
            self._unwritten.update(self._states)
            go_on_after(self._add_states, entries[-1].record.step)
        go_on_after(self._events.commit)
        if errors:
            raise errors[0]

    def _notice_removal(self) -> None:
        if self._events.was_removed():
            self._unwritten.update(self._states)

    def _add_snapshot(self, step: int, parts: Sequence[Entry]) -> None:
        tensors = {key: array for part in parts for key, array in part.record.snapshot.items()}
        if tensors:
            keep_room = all(part.keep_room for part in parts)
            self._add_documents(step, self._snapshots.write(step, tensors, keep_room))

    def _add_step(self, step: int, records: Sequence[StepRecord]) -> None:
        measurements = _joined([record.measurements for record in records])
        if measurements:
            self._note_start(step)
        ids, places = self._order_of(measurements.series)
        for record in records:
            self._note_absences(record)
            if record.structure is not None and record.structure != self._structure:
                self._structure = record.structure
                self._set_state(format.STRUCTURE, record.structure.to_json())
        self._steps += bool(measurements)
        if self._steps >= self._repeat_at:
            self._repeat_at *= _REPEAT_GROWTH
            self._unwritten.update(self._states)
        self._add_states(step)

        metrics = {name: value for record in records for name, value in record.metrics.items()}
        packed = [measurements.packed[at] for at in places]
        if packed:
            self._events.add(format.HISTOGRAMS, step, pack_histograms(ids, packed))
        if units := pack_units(ids, packed):
            self._events.add(format.UNITS, step, units)
        if packed or metrics:  # Last: once a reader sees the step, all of it is there.
            self._events.add(format.SCALARS, step, pack_scalars(ids, rows_of(packed), metrics))
        for record in records:
            self._add_documents(step, record.documents)

    def _order_of(self, series: Sequence[Series]) -> _Order:
        if series is not self._ordered:
            keys = [one.key for one in series]
            if not all(map(self._catalog.__contains__, keys)):
                self._note_series(series)
            places = {self._catalog[key][0]: at for at, key in enumerate(keys)}
            ids = sorted(places)
            self._order = _Order(np.array(ids, np.int64), [places[number] for number in ids])
            self._ordered = series
        return self._order

    def _note_start(self, step: int) -> None:
        """Stated, so that losing the first step does not put an earlier attempt's in its place."""
        if self._manifest["start_step"] is None or step < self._manifest["start_step"]:
            self._manifest["start_step"] = step
            self._set_state(format.MANIFEST, self._manifest)

    def _note_series(self, seen: Sequence[Series]) -> None:
        known = dict(self._catalog)
        for series in seen:
            if series.key not in known:
                known[series.key] = (len(known), series)
        if len(known) > format.MAX_SERIES:
            raise LayerLensError(
                f"{len(known):,} tensors are over the limit of {format.MAX_SERIES:,} for a run. "
                "Choose fewer with layers=."
            )
        order = weave(list(self._catalog), (series.key for series in seen))
        self._catalog = {key: known[key] for key in order}
        self._set_state(format.CATALOG, catalog_to_json(self._catalog.values()))

    def _note_absences(self, record: StepRecord) -> None:
        first_seen = {key: (why, record.step) for key, why in record.absences.items()}
        absences = {
            key: entry
            for key, entry in (first_seen | self._absences).items()
            if key not in self._catalog
        }
        if absences != self._absences:
            self._absences = absences
            listed = [
                {**key._asdict(), **why._asdict(), "step": step}
                for key, (why, step) in absences.items()
            ]
            self._set_state(format.ABSENCES, {"absences": listed})

    def _set_state(self, topic: str, body: dict[str, Any]) -> None:
        self._states[topic] = pack_document(body)
        self._unwritten.add(topic)

    def _add_states(self, step: int) -> None:
        for topic, payload in self._states.items():
            if topic in self._unwritten:
                self._events.add(topic, step, payload)
        self._unwritten.clear()

    def _add_documents(self, step: int, documents: Sequence[Document]) -> None:
        for topic, body, attachment in documents:
            self._events.add(topic, step, pack_document(body, attachment))


def _joined(parts: Sequence[Measurements]) -> Measurements:
    filled = [part for part in parts if part]
    if len(filled) == 1:
        return filled[0]
    series = [one for part in filled for one in part.series]
    return Measurements(series, [one for part in filled for one in part.packed])
