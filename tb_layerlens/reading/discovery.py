"""Finds the runs under a folder."""

import os
from collections import deque
from pathlib import PurePath

from tb_layerlens import storage
from tb_layerlens.records import format

_MAX_FOLDERS = 100_000


def find_runs(root: storage.PathLike) -> dict[str, str]:
    """Each run's name and the location of its `layerlens` folder. `root` itself is named `.`.

    Links are followed, as TensorBoard does, except those that lead up: they would loop, and would
    open everything beside the root.
    """
    runs: dict[str, str] = {}
    root = storage.locate(root)
    # With each folder go the real folders from which links led to it.
    queue: deque[tuple[str, str, tuple[str, ...]]] = deque([(".", root, (root,))])
    for _ in range(_MAX_FOLDERS):
        if not queue:
            break
        name, location, trail = queue.popleft()
        entries = _entries(location, is_root=name == ".")
        is_ours = _holds_our_events(location, entries)
        if is_ours:
            parent, _slash, last = name.rpartition("/")
            run = (parent or ".") if last == format.FOLDER else name
            runs[name if run in runs else run] = location
        for entry in entries:
            if not entry.is_folder or (is_ours and _is_part_of_run(entry.name)):
                continue
            child, longer = storage.join(location, entry.name), trail
            if os.path.islink(child):
                longer, target = (*trail, os.path.realpath(location)), os.path.realpath(child)
                if any(PurePath(folder).is_relative_to(target) for folder in longer):
                    continue
            if len(queue) < _MAX_FOLDERS:
                queue.append((entry.name if name == "." else f"{name}/{entry.name}", child, longer))
    return dict(sorted(runs.items()))


def worker_of(folder_name: str) -> int | None:
    number = folder_name.removeprefix(format.WORKER_PREFIX)
    return int(number) if number != folder_name and number.isdecimal() else None


def _entries(location: str, is_root: bool = False) -> list[storage.Entry]:
    try:
        return storage.list_folder(location)
    except OSError:
        if is_root and storage.is_remote(location):  # Wrong keys must not look like no runs.
            raise
        return []  # One bad folder does not hide the others.


def _is_part_of_run(folder_name: str) -> bool:
    return folder_name == "plugins" or worker_of(folder_name) is not None


def _holds_our_events(location: str, entries: list[storage.Entry]) -> bool:
    if any(format.EVENT_FILE.match(entry.name) for entry in entries):
        return True
    return any(
        format.EVENT_FILE.match(inner.name)
        for entry in entries
        if entry.is_folder and worker_of(entry.name) is not None
        for inner in _entries(storage.join(location, entry.name))
    )
