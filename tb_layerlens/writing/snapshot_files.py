"""Writes snapshots within the run's byte budget."""

from collections.abc import Mapping

from tb_layerlens import storage
from tb_layerlens.records import format
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import WEIGHT, Key
from tb_layerlens.records.snapshots import array_checksum, pack_snapshot, storable, stored_name
from tb_layerlens.records.step import Document

# Upper bounds of what safetensors adds to the data.
_FILE_OVERHEAD = 96
_TENSOR_OVERHEAD = 96


class SnapshotFiles:
    def __init__(self, folder: str, token: str, budget: int) -> None:
        self._folder = storage.join(folder, format.SNAPSHOT_FOLDER)
        self._token = token
        self._budget = budget
        # Earlier attempts count too: the budget is the run's.
        self._used = sum(entry.size for entry in storage.list_folder(self._folder))
        self._files = 0
        self._noted = budget == 0

    def write(self, step: int, tensors: Mapping[Key, Array], keep_room: bool) -> list[Document]:
        """Writes what fits; with `keep_room`, as much as leaves room for the weights once more."""
        tensors = {key: storable(array) for key, array in tensors.items()}
        weights = {key: array for key, array in tensors.items() if key.kind == WEIGHT}
        others = {key: array for key, array in tensors.items() if key.kind != WEIGHT}
        room = self._budget - self._used
        if keep_room and _size(weights) <= room:
            room -= _size(weights)
        fitting = next((part for part in (tensors, weights, others) if 0 < _size(part) <= room), {})

        documents = []
        if len(fitting) < len(tensors) and not self._noted:
            self._noted = True
            message = (
                f"From step {step:,} on, snapshots were cut or left out to stay within "
                f"max_snapshot_bytes={self._budget:,}. The statistics are complete."
            )
            documents.append(Document(format.NOTE, {"message": message}))
        if fitting:
            name = f"step-{step:08d}.{self._token}.{self._files}{format.SNAPSHOT_SUFFIX}"
            data = pack_snapshot(fitting, step)
            storage.write_whole(storage.join(self._folder, name), data)
            self._files += 1
            self._used += len(data)
            listed = [
                {
                    **key._asdict(),
                    "shape": array.shape,
                    "dtype": array.dtype.name,
                    "crc": array_checksum(array),
                }
                for key, array in fitting.items()
            ]
            documents.append(Document(format.SNAPSHOT, {"file": name, "tensors": listed}))
        return documents


def _size(tensors: Mapping[Key, Array]) -> int:
    return sum(
        array.nbytes + len(repr(stored_name(key).encode())) + 8 * array.ndim + _TENSOR_OVERHEAD
        for key, array in tensors.items()
    ) + (_FILE_OVERHEAD if tensors else 0)
