"""Writes snapshots within the run's byte budget."""

from collections.abc import Mapping

from tb_layerlens import storage
from tb_layerlens.records import format
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import WEIGHT, Key
from tb_layerlens.records.snapshots import SnapshotLayout
from tb_layerlens.records.step import Document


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
        weights = {key: array for key, array in tensors.items() if key.kind == WEIGHT}
        others = {key: array for key, array in tensors.items() if key.kind != WEIGHT}
        room = self._budget - self._used
        if keep_room and (final := SnapshotLayout(weights).size) <= room:
            room -= final
        layouts = (SnapshotLayout(part) for part in (tensors, weights, others) if part)
        fitting = next((layout for layout in layouts if layout.size <= room), None)

        documents = []
        if fitting:
            name = f"step-{step:08d}.{self._token}.{self._files}{format.SNAPSHOT_SUFFIX}"
            self._files += 1
            storage.write_whole(storage.join(self._folder, name), fitting.pieces())
            self._used += fitting.size
            documents.append(Document(format.SNAPSHOT, fitting.to_json(name)))
        if not self._noted and (fitting is None or len(fitting.tensors) < len(tensors)):
            self._noted = True
            message = (
                f"From step {step:,} on, snapshots were cut or left out to stay within "
                f"max_snapshot_bytes={self._budget:,}, which all attempts of a run share. "
                "The statistics are complete."
            )
            documents.append(Document(format.NOTE, {"message": message}))
        return documents
