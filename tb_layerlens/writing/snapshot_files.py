"""Writes snapshots within the run's byte budget, and makes room for the newest final weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tb_layerlens import storage
from tb_layerlens.errors import listing
from tb_layerlens.records import format
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import WEIGHT, Key
from tb_layerlens.records.snapshots import SnapshotLayout
from tb_layerlens.records.step import Document


class _OwnFile(NamedTuple):
    """A snapshot that this attempt wrote."""

    name: str
    step: int
    is_scheduled: bool = False


class SnapshotFiles:
    """One attempt's share of a snapshot folder, whose budget all attempts have in common.

    A file that gives way is deleted only by `delete_superseded`, once the records that say so are
    written. So a failure or a kill never leaves the run without final weights.
    """

    def __init__(self, folder: str, token: str, budget: int) -> None:
        self._folder = storage.join(folder, format.SNAPSHOT_FOLDER)
        self._token = token
        self._budget = budget
        self._written = 0
        self._during_training: list[_OwnFile] = []
        self._final: _OwnFile | None = None
        self._endings = 0
        self._superseded: set[str] = set()
        self._sizes: dict[str, int] = {}
        """Of every attempt's files, but for the superseded ones."""
        self._finals: list[str] = []
        """Those among them that hold final weights, lowest step first."""
        self._used = 0
        self._noted: set[str] = set()
        self.look_again()

    @property
    def has_superseded(self) -> bool:
        """Whether files wait to be deleted, so that the folder may be over its budget."""
        return bool(self._superseded)

    def look_again(self) -> None:
        self._sizes = {
            file.name: file.size
            for file in storage.list_folder(self._folder)
            if file.name.endswith(format.SNAPSHOT_SUFFIX) and file.name not in self._superseded
        }
        self._finals = list(filter(format.FINAL_WEIGHTS_FILE.fullmatch, self._sizes))
        self._used = sum(self._sizes.values())

    def write(self, step: int, tensors: Mapping[Key, Array], keep_room: bool) -> list[Document]:
        """Writes what fits; with `keep_room`, as much as leaves room for the final weights."""
        weights = {key: array for key, array in tensors.items() if key.kind == WEIGHT}
        others = {key: array for key, array in tensors.items() if key.kind != WEIGHT}
        # This attempt's earlier endings are a bonus, and never push out a snapshot that is due.
        newest = self._final and self._final.name
        spare = [name for name in self._finals if self._token in name and name != newest]
        free = self._budget - self._used
        room = free + self._size_of(spare)
        if keep_room:
            to_be_freed = self._size_of(self._finals) - self._size_of(spare)
            if 0 < (kept := SnapshotLayout(weights).size - to_be_freed) <= room:
                free, room = free - kept, room - kept
        layouts = (SnapshotLayout(part) for part in (tensors, weights, others) if part)
        fitting = next((layout for layout in layouts if layout.size <= room), None)

        documents: list[Document] = []
        if fitting:
            name, documents = self._write(step, fitting, self._freeing(fitting.size - free, spare))
            self._during_training.append(_OwnFile(name, step, keep_room))
        if fitting is None or len(fitting.tensors) < len(tensors):
            cut = f"From step {step:,} on, snapshots were cut or left out"
            documents += self._note("cut", cut)
        return documents

    def write_final(self, step: int, weights: Mapping[Key, Array]) -> list[Document]:
        """Writes the weights at the end of a fit, in place of earlier ones where need be."""
        self.look_again()  # Another process may have written meanwhile.
        layout, previous = SnapshotLayout(weights), self._final
        is_repeat = previous is not None and previous.step == step
        # Of a loop of fits, the 1st, 2nd, 4th, 8th, … stay beside the newest.
        stays = not is_repeat and self._endings.bit_count() == 1
        yielding = [previous.name] if previous and not stays else []
        own = sorted(self._during_training, key=lambda file: (not file.is_scheduled, -file.step))
        others = [name for name in (*self._finals, *(f.name for f in own)) if name not in yielding]
        excess = self._used + layout.size - self._budget
        yielding += self._freeing(excess - self._size_of(yielding), others)
        if self._size_of(yielding) < excess:
            left_out = f"The final weights of step {step:,} ({layout.size:,} bytes) were left out"
            return self._note("no final weights", left_out)

        name, documents = self._write(step, layout, yielding, is_final=True)
        self._finals.append(name)
        self._final, self._endings = _OwnFile(name, step), self._endings + (not is_repeat)
        if steps := sorted(file.step for file in own if file.name in yielding):
            gave_way = f"The snapshots of steps {listing(steps)} gave way to the final weights"
            documents += self._note(gave_way, gave_way)
        return documents

    def delete_superseded(self) -> None:
        for name in list(self._superseded):
            storage.remove(storage.join(self._folder, name))
            self._superseded.remove(name)

    def _write(
        self, step: int, layout: SnapshotLayout, yielding: Sequence[str], is_final: bool = False
    ) -> tuple[str, list[Document]]:
        name = format.snapshot_file_name(step, self._token, self._written, is_final)
        self._written += 1
        documents = [Document(format.SNAPSHOT, layout.to_json(name))]
        storage.write_whole(storage.join(self._folder, name), layout.pieces())
        self._sizes[name] = layout.size
        self._used += layout.size - sum(self._sizes.pop(old, 0) for old in yielding)
        if yielding:
            self._superseded.update(yielding)
            documents.append(Document(format.SUPERSEDED, {"files": list(yielding)}))
        return name, documents

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in names)

    def _freeing(self, size: int, candidates: Iterable[str]) -> list[str]:
        """The first of `candidates` that take `size` bytes together, or else all."""
        chosen = []
        for name in candidates:
            if size > 0 and name in self._sizes:
                chosen.append(name)
                size -= self._sizes[name]
        return chosen

    def _note(self, subject: str, what_happened: str) -> list[Document]:
        """Once for each subject."""
        if subject in self._noted or not self._budget:
            return []
        self._noted.add(subject)
        return [budget_note(what_happened, self._budget)]


def budget_note(what_happened: str, budget: int) -> Document:
    message = (
        f"{what_happened} to stay within max_snapshot_bytes={budget:,}, which all "
        "attempts of a run share. The statistics are complete."
    )
    return Document(format.NOTE, {"message": message})
