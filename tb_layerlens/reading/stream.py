"""What one writer wrote: one event file, or a bucket's segments of one."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from tb_layerlens import storage
from tb_layerlens.reading.cache import Cache
from tb_layerlens.reading.event_file import EventFile
from tb_layerlens.records import format
from tb_layerlens.records.catalog import Series, catalog_from_json
from tb_layerlens.records.documents import unpack_document
from tb_layerlens.records.framing import Source
from tb_layerlens.records.header import Record
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.names import Key
from tb_layerlens.records.scalars import Scalars, unpack_scalars
from tb_layerlens.records.structure import Structure

T = TypeVar("T")

# Shared by all runs of the process, so that memory does not grow with their number.
_DECODED = Cache(128 * 2**20)
_DECODED_OVERHEAD = 3_000
_DOCUMENT_EXPANSION = 60
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Place(NamedTuple):
    file: EventFile
    identity: object
    record: Record


class Manifest(NamedTuple):
    attempt: int
    started: float
    start_step: int | None


class Files(contextlib.ExitStack):
    """Keeps the last file open during one query. Damage is noted and read as None."""

    _location = ""

    def read(self, place: Place, parse: Callable[[Source, Record], T]) -> T | None:
        try:
            if self._location != place.file.location:
                self.close()
                self._location = ""
                self._source = self.enter_context(storage.reading(place.file.location))
                self._location = place.file.location
            return parse(self._source, place.record)
        except OSError:  # Deleted meanwhile: the next refresh tells.
            return None
        except (format.DamagedError, *_MALFORMED):
            if place.identity is place.file.identity:
                place.file.damaged.add(place.record)
            return None

    def cached(self, place: Place, parse: Callable[[bytes], T], expansion: int = 1) -> T | None:
        key = (place.identity, place.record.offset)
        value: T | None = _DECODED.get(key)
        if value is None and place.record not in place.file.damaged:
            value = self.read(place, lambda source, record: parse(record.read(source)))
            if value is not None:
                _DECODED.put(key, value, expansion * place.record.size + _DECODED_OVERHEAD)
        return value

    def scalars(self, place: Place) -> Scalars | None:
        return self.cached(place, unpack_scalars)

    def document(self, place: Place, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Each topic has one `parse`, since the result is cached by place."""
        return self.cached(place, lambda data: parse(unpack_document(data)[0]), _DOCUMENT_EXPANSION)


class Stream:
    """An unchanging view of a writer's records at the last refresh."""

    def __init__(self, folder: str, worker: int, files: Sequence[EventFile]) -> None:
        self.folder = folder
        self.worker = worker
        self.files = files
        self.places: dict[str, list[Place]] = defaultdict(list)
        numbers: set[int] = set()
        for file in files:
            for record in file.records:
                if record.number not in numbers:
                    numbers.add(record.number)
                    self.places[record.topic].append(Place(file, file.identity, record))
        self._lost = max(numbers, default=-1) + 1 - len(numbers)

    @cached_property
    def manifest(self) -> Manifest:
        name = format.EVENT_FILE.match(self.files[0].name)
        assert name
        from_name = Manifest(int(name["attempt"]), float(name["started"]), None)
        return self._state(format.MANIFEST, _manifest) or from_name

    @cached_property
    def start_step(self) -> int | None:
        """None while nothing is logged, so that an empty attempt hides no earlier one."""
        steps = (p.record.step for t in (format.SCALARS, format.SNAPSHOT) for p in self.places[t])
        lowest, stated = min(steps, default=None), self.manifest.start_step
        return lowest if lowest is None or stated is None else min(lowest, stated)

    @cached_property
    def catalog(self) -> Sequence[tuple[int, Series]]:
        return self._state(format.CATALOG, catalog_from_json) or ()

    @cached_property
    def ids(self) -> Mapping[Key, int]:
        return {series.key: number for number, series in self.catalog}

    @cached_property
    def structure(self) -> Structure | None:
        return self._state(format.STRUCTURE, Structure.from_json)

    @cached_property
    def absences(self) -> Mapping[Key, tuple[Absence, int]]:
        return self._state(format.ABSENCES, _absences) or {}

    def problems(self) -> Iterator[str]:
        lost = self._lost + sum(len(file.damaged) for file in self.files)
        if lost:
            records = "1 damaged record was" if lost == 1 else f"{lost:,} damaged records were"
            yield f"{records} skipped in {self.files[0].name}."
        for file in self.files:
            if file.unreadable:
                yield f"{file.name} cannot be read: {file.unreadable}."
            elif file.has_loose_end:
                yield f"{file.name} ends within a record: it was cut, or is still being written."

    def _state(self, topic: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
        with Files() as files:
            found = (files.document(place, parse) for place in reversed(self.places[topic]))
            return next((state for state in found if state is not None), None)


def _manifest(body: Mapping[str, Any]) -> Manifest:
    start = body["start_step"]
    return Manifest(
        int(body["attempt"]), float(body["started"]), None if start is None else int(start)
    )


def _absences(body: Mapping[str, Any]) -> dict[Key, tuple[Absence, int]]:
    return {
        Key(str(a["name"]), str(a["kind"])): (
            Absence(str(a["code"]), str(a["message"])),
            int(a["step"]),
        )
        for a in body["absences"]
    }
