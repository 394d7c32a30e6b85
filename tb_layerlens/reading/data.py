"""Queries over one attempt of a run, with the steps that it inherits."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tb_layerlens import storage
from tb_layerlens.errors import NotLoggedError, listing
from tb_layerlens.reading.attempts import Attempt, Parts, Span, parts_at
from tb_layerlens.reading.curves import read_curves, with_metrics
from tb_layerlens.reading.documents import documents_by_step
from tb_layerlens.reading.event_file import Place
from tb_layerlens.reading.guesses import completed_series, completed_structure
from tb_layerlens.reading.query import Query
from tb_layerlens.reading.snapshots import Snapshot, snapshot_folder
from tb_layerlens.reading.stream import Stream
from tb_layerlens.reading.table import Table, build_table, metrics_at, stats_at
from tb_layerlens.records import format
from tb_layerlens.records.blocks import read_histograms, read_units
from tb_layerlens.records.catalog import Series, weave
from tb_layerlens.records.curves import Curve
from tb_layerlens.records.data import DataFacts
from tb_layerlens.records.documents import unpack_document
from tb_layerlens.records.framing import Readable
from tb_layerlens.records.header import Record
from tb_layerlens.records.internals import Internals
from tb_layerlens.records.loop import Loop
from tb_layerlens.records.measurement import Absence, Array, Histograms, Stats, Units
from tb_layerlens.records.merging import merge_histograms, merge_units
from tb_layerlens.records.names import ACTIVATION, KINDS, WEIGHT, Key
from tb_layerlens.records.snapshots import SnapshotTensor, StoredTensor, snapshot_from_json
from tb_layerlens.records.start import Hyperparameter, Start
from tb_layerlens.records.structure import Structure
from tb_layerlens.records.validation import Validation

T = TypeVar("T")
B = TypeVar("B", Histograms, Units)


@dataclass(frozen=True)
class LoggedDocument:
    """A document as it was read, with its step."""

    step: int
    body: Mapping[str, Any]
    """Unchecked: it may come from anybody."""
    place: Place

    def attachment(self) -> bytes:
        with Query() as query:
            found = query.read(self.place, lambda file, at: unpack_document(at.read(file))[1])
        if found is None:
            raise format.DamagedError(f"A record in {self.place.file.name} cannot be read.")
        return found


@dataclass(frozen=True, eq=False)
class RunData:
    """One attempt with the steps it inherits. The index makes a new one when the files change."""

    revision: str
    attempt: int
    attempts: Sequence[Attempt]
    spans: Sequence[Span]
    empty: Sequence[Stream]
    """Writers of which no step can be read."""
    snapshot_files: frozenset[str]
    all_streams: Sequence[Stream]
    """Of the whole run, since a later attempt may have superseded this one's final weights."""
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def derived(self, compute: Callable[["RunData"], T]) -> T:
        """`compute(self)`, kept for as long as this view is. Nobody may change the result."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        result: T = self._derived[compute]
        return result

    @cached_property
    def steps(self) -> list[int]:
        logged = set[int]()
        for streams, stop in self.spans:
            for stream in streams:
                own = stream.by_step(format.SCALARS)
                logged.update(own if stop == math.inf else (step for step in own if step < stop))
        return sorted(logged)

    @cached_property
    def series(self) -> Mapping[Key, Series]:
        """In execution order."""
        found: dict[Key, Series] = {}
        with Query() as query:
            for stream in self._streams_newest_first():
                own = {s.key: s for _, s in stream.catalog(query) if s.kind in KINDS}
                both = own | found
                found = {key: both[key] for key in weave(list(found), own)} if found else own
        layers = {layer.name: layer for layer in self.structure.layers}
        return {key: completed_series(one, layers.get(one.layer)) for key, one in found.items()}

    def names(self, kind: str) -> list[str]:
        return list(self.rows(kind))

    def rows(self, kind: str) -> Mapping[str, int]:
        """Each name's place among `names(kind)`."""
        return self._rows.get(kind, {})

    @cached_property
    def _rows(self) -> Mapping[str, Mapping[str, int]]:
        rows: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
        for name, kind in self.series:
            rows[kind][name] = len(rows[kind])
        return rows

    @cached_property
    def structure(self) -> Structure:
        with Query() as query:
            found = (stream.structure(query) for stream in self._streams_newest_first())
            return completed_structure(next((one for one in found if one), Structure()))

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
        keys = [Key(name, kind) for name in names]
        return build_table(keys, columns, steps, self._scalars(steps))

    def table_of_all(self, columns: Iterable[str], steps: Sequence[int]) -> Table:
        """A row for each of `series`, in one pass. It counts a weight once for each worker."""
        return build_table([*self.series], columns, steps, self._scalars(steps), len(self.steps))

    def stats(self, name: str, kind: str, step: int) -> Stats:
        with Query() as query:
            stats = stats_at(query, Key(name, kind), next(self._scalars([step])))
        if stats is None:
            raise self.not_logged(Key(name, kind), step)
        return stats

    def histograms(self, name: str, kind: str, steps: Iterable[int]) -> list[Histograms | None]:
        found = self._by_worker(Key(name, kind), steps, format.HISTOGRAMS, read_histograms)
        return [merge_histograms(parts) if parts else None for parts in found]

    def units(self, name: str, steps: Iterable[int]) -> list[Units | None]:
        found = self._by_worker(Key(name, ACTIVATION), steps, format.UNITS, read_units)
        return [p[0] if len(p) == 1 else merge_units([(u, 1) for u in p]) for p in found]

    def metrics(
        self, steps: Iterable[int] | None = None, in_all: int = 0
    ) -> dict[str, tuple[Array, Array]]:
        """Each metric's steps and values. `loss` is that of the step's own batch.

        `in_all` is the length of a longer pass that this is a part of, as for `build_table`.
        """
        found: dict[str, dict[int, float]] = defaultdict(dict)
        steps = self.steps if steps is None else list(steps)
        with Query(max(len(steps), in_all)) as query:
            for parts in self._scalars(steps):
                for name, value in metrics_at(query, parts).items():
                    found[name][parts[0][1].record.step] = value
        return {
            name: (np.array(list(values), np.int64), np.array(list(values.values())))
            for name, values in found.items()
        }

    @cached_property
    def curves(self) -> Mapping[str, Curve]:
        """Every number by step: the `curve` records, and the logged steps' metrics."""
        return self.some_curves(self.steps)

    def some_curves(self, steps: Iterable[int], since: int = 0) -> dict[str, Curve]:
        """As `curves`, from the metrics of only `steps` and the records that begin from `since`."""
        return with_metrics(read_curves(self.spans, since), self.metrics(steps))

    def curve(self, name: str) -> Curve:
        if name not in self.curves:
            raise NotLoggedError(f"There is no curve {name!r}. Curves: {listing([*self.curves])}.")
        return self.curves[name]

    @cached_property
    def starts(self) -> Mapping[int, Start]:
        """By ascending step: each time that training began under new conditions."""
        return documents_by_step(self.spans, format.START, Start.from_json)

    @property
    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """Those of the last start, with its `trial`."""
        last = self.starts[max(self.starts)] if self.starts else Start(())
        return last.hyperparameters | ({} if last.trial is None else {"trial": last.trial})

    @cached_property
    def data_facts(self) -> Mapping[int, DataFacts]:
        """By ascending step. Each pools the logged steps from the start before it up to its own."""
        return documents_by_step(self.spans, format.DATA, DataFacts.from_json)

    @cached_property
    def validations(self) -> Mapping[int, Validation]:
        """By ascending step: the last one trained before each."""
        return documents_by_step(self.spans, format.VALIDATION, Validation.from_json)

    def internals(self, steps: Iterable[int] | None = None) -> dict[int, Internals]:
        """By ascending step, for those of `steps` that have any."""
        wanted = None if steps is None else set(steps)
        return documents_by_step(self.spans, format.INTERNALS, Internals.from_json, wanted)

    def loops(self, steps: Iterable[int]) -> dict[int, Loop]:
        """By ascending step, for those of `steps` that showed a mistake of the loop."""
        return documents_by_step(self.spans, format.LOOP, Loop.from_json, set(steps))

    def non_finite_steps(self) -> list[int]:
        """The steps at which any tensor or metric holds a NaN or an infinity."""
        return sorted(self._non_finite)

    def is_finite_at(self, steps: Iterable[int]) -> bool:
        return self._non_finite.isdisjoint(steps)

    @cached_property
    def snapshots(self) -> Mapping[int, Snapshot]:
        """By ascending step. The one at the end of training lies after the last logged step."""
        parts: dict[int, tuple[Place, dict[Key, SnapshotTensor]]] = {}
        superseded = {name for stream in self.all_streams for name in stream.superseded}
        by_stem = Counter(".".join(name.split(".", 2)[:2]) for name in superseded)
        with Query() as query:
            for (stream, *_), stop in self.spans:
                for place in stream.places[format.SNAPSHOT]:
                    step = place.record.step
                    # A loop of fits leaves thousands of superseded ones, which are not even read.
                    gone = by_stem[format.snapshot_file_stem(step, stream.token)]
                    if step > stop or gone == len(stream.by_step(format.SNAPSHOT)[step]):
                        continue
                    listed = query.document(place, snapshot_from_json) or {}
                    tensors = {k: t for k, t in listed.items() if t.file not in superseded}
                    if tensors and step == stop:  # The weights that the next attempt began with.
                        went_on = max(stream.by_step(format.SCALARS), default=-1) >= step
                        tensors = {k: t for k, t in tensors.items() if k.kind == WEIGHT}
                        tensors = {} if went_on else tensors
                    if tensors:
                        parts[step] = (place, parts.get(step, (None, {}))[1] | tensors)
        snapshots = {}
        for step, (place, tensors) in sorted(parts.items()):
            folder = snapshot_folder(place.file.location)
            needed = (storage.join(folder, file) for file in {t.file for t in tensors.values()})
            available = all(location in self.snapshot_files for location in needed)
            snapshots[step] = Snapshot(step, tensors, place.file.location, available)
        return snapshots

    def open_tensor(self, name: str, kind: str, step: int) -> StoredTensor:
        return self.snapshot_with(Key(name, kind), step).open(Key(name, kind))

    def snapshot_with(self, key: Key, step: int) -> Snapshot:
        if step in self.snapshots and key in self.snapshots[step].tensors:
            return self.snapshots[step]
        steps = [at for at, snapshot in self.snapshots.items() if key in snapshot.tensors]
        if not steps and key not in self.series:
            raise self.not_logged(key, step)
        raise NotLoggedError(
            f"No snapshot holds the {key.kind} {key.name!r} at step {step}. "
            f"Steps with a snapshot of it: {listing(steps)}."
        )

    def documents(self, topic: str) -> list[LoggedDocument]:
        """Those of a topic that tells what happened (traces, notes, origins), oldest first."""
        with Query() as query:
            return [
                LoggedDocument(place.record.step, body, place)
                for place in self._places(topic)
                if (body := query.document(place, dict)) is not None
            ]

    @property
    def problems(self) -> list[str]:
        """Sentences on what is damaged or missing. Some damage shows once a query has met it."""
        notes = [str(note.body.get("message")) for note in self.documents(format.NOTE)]
        with Query() as query:
            for workers, stop in self.spans:
                lost = (part for stream in workers for part in stream.unwritten(query))
                notes += [message for step, message in lost if step < stop]
            notes += [message for stream in self.empty for _, message in stream.unwritten(query)]
        if missing := [step for step, snapshot in self.snapshots.items() if not snapshot.available]:
            notes.append(
                f"The snapshots of steps {listing(missing)} are missing: whole tensors need the "
                f"folder {format.SNAPSHOT_FOLDER} beside the event files."
            )
        if damaged := [step for step, snapshot in self.snapshots.items() if snapshot.damaged]:
            notes.append(
                f"Tensors in the snapshots of steps {listing(damaged)} are damaged or cut."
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
        has_hint = step in self.steps and self.documents(format.NOTE)
        return NotLoggedError(
            f"The {kind} {name!r} is not logged at step {step!r}. Steps: {listing(steps)}."
            + (" The run's `problems` may say why that step lacks it." if has_hint else "")
        )

    @cached_property
    def _non_finite(self) -> set[int]:
        return {place.record.step for place in self._places(format.SCALARS) if place.has_non_finite}

    @cached_property
    def _absences(self) -> Mapping[Key, tuple[Absence, int]]:
        with Query() as query:
            return self.spans[-1].streams[0].absences(query) if self.spans else {}

    def _streams_newest_first(self) -> list[Stream]:
        return [stream for span in reversed(self.spans) for stream in span.streams]

    def _places(self, topic: str) -> Iterator[Place]:
        for streams, stop in self.spans:
            for stream in streams:
                yield from (place for place in stream.places[topic] if place.record.step < stop)

    def _scalars(self, steps: Iterable[int]) -> Iterator[Parts]:
        return parts_at(self.spans, format.SCALARS, steps)

    def _by_worker(
        self,
        key: Key,
        steps: Iterable[int],
        topic: str,
        read: Callable[[Readable, Record, int], B | None],
    ) -> list[list[B]]:
        found = []
        with Query() as query:
            for parts in parts_at(self.spans, topic, steps):
                by_worker: dict[int, B] = {}
                for stream, place in parts:
                    number = stream.ids(query).get(key)
                    if number is not None and (value := query.series(place, number, read)):
                        by_worker[stream.worker] = value
                values = list(by_worker.values())
                found.append(
                    values if parts and parts[0][0].holds_part_of(key.kind) else values[:1]
                )
        return found
