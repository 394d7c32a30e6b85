"""The snapshots that a run's summaries name."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tb_layerlens import storage
from tb_layerlens.errors import NotLoggedError
from tb_layerlens.records import format
from tb_layerlens.records.names import Key
from tb_layerlens.records.snapshots import StoredTensor, open_safetensors, stored_name

_PLAIN_FILE_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)


class SnapshotTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    crc: int
    file: str
    """The name of a file in the snapshot folder."""


@dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: Mapping[Key, SnapshotTensor]
    folder: str
    available: bool
    """False where the event files were copied without the snapshots."""

    def open(self, key: Key) -> StoredTensor:
        """The tensor, checked against the checksum that the summary gives."""
        tensor = self.tensors[key]
        location = storage.join(self.folder, tensor.file)
        entry = next((e for e in storage.list_folder(self.folder) if e.name == tensor.file), None)
        if entry is None or _leads_outside(self.folder, location):
            raise NotLoggedError(
                f"The snapshot of step {self.step} is missing: {format.SNAPSHOT_FOLDER}/"
                f"{tensor.file} was not copied with the event files."
            )
        return _verified(location, entry, key, tensor)


def parse_snapshot(body: Mapping[str, Any]) -> dict[Key, SnapshotTensor]:
    file = str(body["file"])
    if not _PLAIN_FILE_NAME.fullmatch(file):
        raise ValueError("not a plain file name")
    return {
        Key(str(t["name"]), str(t["kind"])): SnapshotTensor(
            tuple(map(int, t["shape"])), str(t["dtype"]), int(t["crc"]), file
        )
        for t in body["tensors"]
    }


def _leads_outside(folder: str, location: str) -> bool:
    if storage.is_remote(folder):
        return False
    events_folder = os.path.realpath(os.path.dirname(os.path.dirname(folder)))
    expected = storage.join(events_folder, format.SNAPSHOT_FOLDER)
    return os.path.dirname(os.path.realpath(location)) != expected


@functools.lru_cache(maxsize=4)
def _header(location: str, version: storage.Entry) -> dict[str, StoredTensor]:
    return open_safetensors(location)[0]


@functools.lru_cache(maxsize=4_096)
def _verified(
    location: str, version: storage.Entry, key: Key, expected: SnapshotTensor
) -> StoredTensor:
    tensor = _header(location, version).get(stored_name(key))
    if tensor is None or (tensor.shape, tensor.dtype.name, tensor.checksum()) != expected[:3]:
        raise format.DamagedError(
            f"The {key.kind} {key.name!r} in the snapshot {expected.file} is damaged."
        )
    return tensor
