"""Queries over one attempt of a run, with the steps that it inherits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from tb_layerlens import storage
from tb_layerlens.errors import NotLoggedError, listing
from tb_layerlens.reading.attempts import Attempt, Span
from tb_layerlens.reading.snapshots import Snapshot, SnapshotTensor, parse_snapshot
from tb_layerlens.reading.stream import Files, Place, Stream
from tb_layerlens.reading.table import Parts, Table, build_table, stats_at
from tb_layerlens.records import format
from tb_layerlens.records.blocks import read_histograms, read_units
from tb_layerlens.records.catalog import Series, weave
from tb_layerlens.records.documents import unpack_document
from tb_layerlens.records.framing import Source
from tb_layerlens.records.header import Record
from tb_layerlens.records.measurement import Absence, Array, Histograms, Stats, Units
from tb_layerlens.records.merging import merge_histograms, merge_units
from tb_layerlens.records.names import ACTIVATION, KINDS, PER_EXAMPLE_KINDS, WEIGHT, Key
from tb_layerlens.records.snapshots import StoredTensor
from tb_layerlens.records.structure import Structure

T = TypeVar("T")


@dataclass(frozen=True)
class LoggedDocument:
    step: int
    body: Mapping[str, Any]
    """Unchecked: it may come from anybody."""
    place: Place

    def attachment(self) -> bytes:
        with Files() as files:
            found = files.read(self.place, lambda file, at: unpack_document(at.read(file))[1])
        if found is None:
            raise format.DamagedError(f"A record in {self.place.file.name} cannot be read.")
        return found


@dataclass(frozen=True, eq=False)
class RunData:
    """Does not change; the index makes a new one when the files do."""

    revision: str
    attempt: int
    attempts: Sequence[Attempt]
    spans: Sequence[Span]
    empty: Sequence[Stream]
    """Writers of which no step can be read."""
    snapshot_files: frozenset[str]

    @cached_property
    def steps(self) -> list[int]:
        return sorted(self._scalars)

    @cached_property
    def series(self) -> Mapping[Key, Series]:
        """In execution order."""
        found: dict[Key, Series] = {}
        for stream in self._streams_newest_first():
            own = {series.key: series for _, series in stream.catalog if series.kind in KINDS}
            both = own | found
            found = {key: both[key] for key in weave(list(found), own)}
        return found

    def names(self, kind: str) -> list[str]:
        return [key.name for key in self.series if key.kind == kind]

    @cached_property
    def structure(self) -> Structure:
        found = (stream.structure for stream in self._streams_newest_first())
        return next((structure for structure in found if structure), Structure())

    @cached_property
    def absences(self) -> Mapping[Key, Absence]:
        """What the attempt itself never logged, and why."""
        return {key: why for key, (why, _) in self._absences.items()}

    def absent_since(self, key: Key) -> int:
        return self._absences[key][1]

    def table(
        self,
        kind: str,
        columns: Iterable[str],
        names: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
    ) -> Table:
        """`columns` are fields of `Stats`, or `norm`."""
        names = self.names(kind) if names is None else names
        steps = self.steps if steps is None else steps
        return build_table(kind, columns, names, steps, self._scalars)

    def stats(self, name: str, kind: str, step: int) -> Stats:
        with Files() as files:
            stats = stats_at(files, Key(name, kind), self._scalars.get(step, ()))
        if stats is None:
            raise self.not_logged(Key(name, kind), step)
        return stats

    def histograms(self, name: str, kind: str, steps: Iterable[int]) -> list[Histograms | None]:
        found = self._by_worker(Key(name, kind), steps, self._histograms, read_histograms)
        return [merge_histograms(parts) if parts else None for parts in found]

    def units(self, name: str, steps: Iterable[int]) -> list[Units | None]:
        found = self._by_worker(Key(name, ACTIVATION), steps, self._units, read_units)
        return [p[0] if len(p) == 1 else merge_units([(u, 1) for u in p]) for p in found]

    def metrics(self, steps: Iterable[int] | None = None) -> dict[str, tuple[Array, Array]]:
        """Each metric's steps and values. `loss` is that of the step's own batch."""
        found: dict[str, dict[int, float]] = defaultdict(dict)
        with Files() as files:
            for step in self.steps if steps is None else steps:
                for _, place in sorted(self._scalars.get(step, ()), key=lambda p: -p[0].worker):
                    if record := files.scalars(place):
                        for name, value in record.metrics.items():
                            found[name][step] = value
        return {
            name: (np.array(list(values), np.int64), np.array(list(values.values())))
            for name, values in found.items()
        }

    @cached_property
    def snapshots(self) -> Mapping[int, Snapshot]:
        """By ascending step. The one at the end of training lies after the last logged step."""
        parts: dict[int, tuple[Stream, dict[Key, SnapshotTensor]]] = {}
        with Files() as files:
            for streams, stop in self.spans:
                for place in streams[0].places[format.SNAPSHOT]:
                    step = place.record.step
                    tensors = files.document(place, parse_snapshot) if step <= stop else None
                    if tensors and step == stop:  # The weights that the next attempt began with.
                        tensors = {k: t for k, t in tensors.items() if k.kind == WEIGHT}
                        tensors = {} if self._goes_on_at(streams[0], step) else tensors
                    if tensors:
                        parts[step] = (streams[0], parts.get(step, (None, {}))[1] | tensors)
        snapshots = {}
        for step, (stream, tensors) in sorted(parts.items()):
            folder = storage.join(stream.folder, format.SNAPSHOT_FOLDER)
            needed = {storage.join(folder, file) for file in {t.file for t in tensors.values()}}
            snapshots[step] = Snapshot(step, tensors, folder, needed <= self.snapshot_files)
        return snapshots

    def open_tensor(self, name: str, kind: str, step: int) -> StoredTensor:
        key = Key(name, kind)
        steps = [at for at, snapshot in self.snapshots.items() if key in snapshot.tensors]
        if step in steps:
            return self.snapshots[step].open(key)
        if not steps and key not in self.series:
            raise self.not_logged(key, step)
        raise NotLoggedError(
            f"No snapshot holds the {kind} {name!r} at step {step}. "
            f"Steps with a snapshot of it: {listing(steps)}."
        )

    def documents(self, topic: str) -> list[LoggedDocument]:
        """Those of a topic that tells what happened (traces, notes, origins), oldest first."""
        with Files() as files:
            return [
                LoggedDocument(place.record.step, body, place)
                for _, place in self._places(topic)
                if (body := files.document(place, dict)) is not None
            ]

    @property
    def problems(self) -> list[str]:
        """Sentences on what is damaged or missing. Damage shows once a query has met it."""
        notes = [str(note.body.get("message")) for note in self.documents(format.NOTE)]
        if missing := [step for step, snapshot in self.snapshots.items() if not snapshot.available]:
            notes.append(
                f"The snapshots of steps {listing(missing)} are missing: whole tensors need the "
                f"folder {format.SNAPSHOT_FOLDER} beside the event files."
            )
        streams = [*self._streams_newest_first(), *self.empty]
        return list(dict.fromkeys([*(p for s in streams for p in s.problems()), *notes]))

    def not_logged(self, key: Key, step: int) -> NotLoggedError:
        """The error for a tensor that is not there at `step`; it says what is."""
        name, kind = key
        if kind not in KINDS:
            return NotLoggedError(f"There is no kind {kind!r}. Kinds: {listing(KINDS)}.")
        if key in self.absences:
            return NotLoggedError(f"{name!r} has no {kind} ({self.absences[key].message}).")
        if key not in self.series:
            known = listing(self.names(kind))
            return NotLoggedError(f"No {kind} is logged for {name!r}. Logged: {known}.")
        table = self.table(kind, (), [name])
        steps = table.steps[table.present[0]].tolist()
        if step in steps:
            return NotLoggedError(f"The record of the {kind} {name!r} at step {step} is damaged.")
        return NotLoggedError(
            f"The {kind} {name!r} is not logged at step {step!r}. Steps: {listing(steps)}."
        )

    @cached_property
    def _absences(self) -> Mapping[Key, tuple[Absence, int]]:
        return self.spans[-1].streams[0].absences if self.spans else {}

    @cached_property
    def _scalars(self) -> Mapping[int, Parts]:
        return self._by_step(format.SCALARS)

    @cached_property
    def _histograms(self) -> Mapping[int, Parts]:
        return self._by_step(format.HISTOGRAMS)

    @cached_property
    def _units(self) -> Mapping[int, Parts]:
        return self._by_step(format.UNITS)

    def _streams_newest_first(self) -> list[Stream]:
        return [stream for span in reversed(self.spans) for stream in span.streams]

    def _places(self, topic: str) -> Iterator[tuple[Stream, Place]]:
        for streams, stop in self.spans:
            for stream in streams:
                yield from ((stream, p) for p in stream.places[topic] if p.record.step < stop)

    def _by_step(self, topic: str) -> dict[int, Parts]:
        parts = defaultdict(list)
        for part in self._places(topic):
            parts[part[1].record.step].append(part)
        return dict(parts)

    @staticmethod
    def _goes_on_at(stream: Stream, step: int) -> bool:
        return any(place.record.step >= step for place in stream.places[format.SCALARS])

    @staticmethod
    def _by_worker(
        key: Key,
        steps: Iterable[int],
        records: Mapping[int, Parts],
        read: Callable[..., T | None],
    ) -> list[list[T]]:
        found = []
        with Files() as files:
            for step in steps:
                by_worker: dict[int, T] = {}
                for stream, place in records.get(step, ()):
                    if key in stream.ids:
                        own: Callable[[Source, Record], T | None]
                        own = partial(read, series=stream.ids[key])
                        if (value := files.read(place, own)) is not None:
                            by_worker[stream.worker] = value
                parts = list(by_worker.values())
                found.append(parts if key.kind in PER_EXAMPLE_KINDS else parts[:1])
        return found
