"""Follows one run's files as they grow."""

import hashlib
import threading
from collections import defaultdict

from tb_layerlens import storage
from tb_layerlens.errors import LayerLensError, NotLoggedError, listing
from tb_layerlens.reading.attempts import describe, launches, lineage
from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.discovery import worker_of
from tb_layerlens.reading.event_file import EventFile
from tb_layerlens.reading.stream import Stream
from tb_layerlens.records import format


class RunIndex:
    """`location` is a run's `layerlens` folder. Threads may share an index."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._lock = threading.Lock()
        self._files: dict[str, EventFile] = {}
        self._streams: dict[tuple[str, str], Stream] = {}
        self._views: dict[int, RunData] = {}
        self._snapshot_files: frozenset[str] = frozenset()
        self._revision = ""

    def refresh(self) -> bool:
        """Indexes what is new; returns whether anything changed."""
        with self._lock:
            return self._refresh()

    def view(self, attempt: int | None = None) -> RunData:
        """The run as of the last refresh; by default its newest attempt."""
        with self._lock:
            if not self._revision:
                self._refresh()
            if newer := [file.newer_version for file in self._files.values() if file.newer_version]:
                raise LayerLensError(
                    f"This run was written in log format {max(newer)}, and this LayerLens reads up "
                    f"to format {format.VERSION}. Upgrade tb-layerlens to open it."
                )
            groups = launches(self._streams.values())
            if attempt is not None and not -len(groups) <= attempt < len(groups):
                known = listing(range(len(groups)))
                raise NotLoggedError(f"There is no attempt {attempt}. Attempts: {known}.")
            index = len(groups) - 1 if attempt is None else attempt % len(groups)
            if index not in self._views:
                self._views[index] = RunData(
                    revision=f"{self._revision}.{index}",
                    attempt=max(index, 0),
                    attempts=[describe(*numbered) for numbered in enumerate(groups)],
                    spans=lineage(groups, index),
                    empty=[s for s in self._streams.values() if s.start_step is None],
                    snapshot_files=self._snapshot_files,
                )
            return self._views[index]

    def _refresh(self) -> bool:
        top = storage.list_folder(self.location)
        folders = {self.location: (0, top)}
        for entry in top:
            if entry.is_folder and (worker := worker_of(entry.name)) is not None:
                folder = storage.join(self.location, entry.name)
                folders[folder] = (worker, storage.list_folder(folder))

        files: dict[str, EventFile] = {}
        streams: dict[tuple[str, str], Stream] = {}
        snapshot_files = set()
        digest = hashlib.blake2b(digest_size=8)
        for folder, (worker, entries) in folders.items():
            by_stem: dict[str, list[EventFile]] = defaultdict(list)
            changed = set()
            for entry in entries:
                if not entry.is_folder and (name := format.EVENT_FILE.match(entry.name)):
                    location = storage.join(folder, entry.name)
                    file = self._files.get(location) or EventFile(location, entry.name)
                    files[location] = file
                    by_stem[name["stem"]].append(file)
                    if file.refresh(entry):
                        changed.add(name["stem"])
                    digest.update(repr((entry, len(file.records), file.unreadable)).encode())
            for stem, own in by_stem.items():
                stream = self._streams.get((folder, stem))
                if stream is None or stem in changed or stream.files != own:
                    stream = Stream(folder, worker, own)
                streams[folder, stem] = stream
            snapshots = storage.join(folder, format.SNAPSHOT_FOLDER)
            for entry in storage.list_folder(snapshots):
                if entry.name.endswith(format.SNAPSHOT_SUFFIX):
                    snapshot_files.add(storage.join(snapshots, entry.name))
                    digest.update(repr(entry).encode())

        if digest.hexdigest() == self._revision and streams == self._streams:
            return False
        self._files, self._streams, self._views = files, streams, {}
        self._snapshot_files, self._revision = frozenset(snapshot_files), digest.hexdigest()
        return True
