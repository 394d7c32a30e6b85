"""The incremental index of one event file: where each record lies."""

from tb_layerlens import storage
from tb_layerlens.records import format
from tb_layerlens.records.header import HEADER_BYTES, Record, scan

# What follows a payload within its event is shorter than this.
_TRAILER_BYTES = 64


class EventFile:
    def __init__(self, location: str, name: str) -> None:
        self.location = location
        self.name = name
        self.records: tuple[Record, ...] = ()
        self.newer_version: int | None = None
        self.has_loose_end = False
        self.unreadable: str | None = None
        self.damaged: set[Record] = set()
        """Records that turned out bad when they were read."""
        self.identity = object()
        """Changes when the file was replaced, so that nothing cached of it is used again."""
        self._seen: tuple[int, object] | None = None
        self._has_gaps = False

    def refresh(self, entry: storage.Entry) -> bool:
        """Indexes what is new; returns whether the file changed."""
        if self._seen == (entry.size, entry.stamp):
            return False
        grew = self._seen is not None and entry.size > self._seen[0]
        try:
            with storage.reading(self.location) as file:
                # What looked like damage may have been a hole in a copy that was under way.
                if not grew or self.damaged or self._has_gaps or not self._still_ends_alike(file):
                    self.records, self.damaged, self.identity = (), set(), object()
                    self.newer_version, self._has_gaps = None, False
                self._extend(file)
        except OSError as error:
            was, self.unreadable = self.unreadable, error.strerror or type(error).__name__
            return was != self.unreadable
        self._seen, self.unreadable = (entry.size, entry.stamp), None
        return True

    def _still_ends_alike(self, file: storage.Reader) -> bool:
        if not self.records:
            return True
        last = self.records[-1]
        return next(scan(file, last.offset - HEADER_BYTES, last.offset), None) == last

    def _extend(self, file: storage.Reader) -> None:
        records = list(self.records)
        end = records[-1].end if records else 0
        for record in scan(file, end, file.size):
            if record.version > format.VERSION:
                self.newer_version = record.version
                return
            if record.end <= file.size:
                self._has_gaps |= bool(records) and record.number != records[-1].number + 1
                records.append(record)
                end = record.end
        self.records = tuple(records)
        self.has_loose_end = file.size - end > _TRAILER_BYTES
