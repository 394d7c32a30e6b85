"""Finds the runs under a folder."""

import os
from collections import deque

from tb_layerlens import storage
from tb_layerlens.records import format

_MAX_FOLDERS = 100_000


def find_runs(root: storage.PathLike) -> dict[str, str]:
    """Each run's name and the location of its `layerlens` folder. `root` itself is named `.`."""
    runs: dict[str, str] = {}
    seen: set[str] = set()
    queue = deque([(".", storage.locate(root))])
    while queue and len(seen) < _MAX_FOLDERS:
        name, location = queue.popleft()
        identity = location if storage.is_remote(location) else os.path.realpath(location)
        if identity in seen:  # A link that loops, or a second way to the same run.
            continue
        seen.add(identity)
        try:
            entries = storage.list_folder(location)
        except PermissionError:
            continue
        is_ours = _holds_our_events(location, entries)
        if is_ours:
            parent, _, last = name.rpartition("/")
            run = (parent or ".") if last == format.FOLDER else name
            runs[name if run in runs else run] = location
        for entry in entries:
            if entry.is_folder and not (is_ours and _is_part_of_run(entry.name)):
                child = entry.name if name == "." else f"{name}/{entry.name}"
                queue.append((child, storage.join(location, entry.name)))
    return dict(sorted(runs.items()))


def worker_of(folder_name: str) -> int | None:
    number = folder_name.removeprefix(format.WORKER_PREFIX)
    return int(number) if number != folder_name and number.isdecimal() else None


def _is_part_of_run(folder_name: str) -> bool:
    return folder_name == "plugins" or worker_of(folder_name) is not None


def _holds_our_events(location: str, entries: list[storage.Entry]) -> bool:
    if any(format.EVENT_FILE.match(entry.name) for entry in entries):
        return True
    return any(
        format.EVENT_FILE.match(inner.name)
        for entry in entries
        if entry.is_folder and worker_of(entry.name) is not None
        for inner in storage.list_folder(storage.join(location, entry.name))
    )
