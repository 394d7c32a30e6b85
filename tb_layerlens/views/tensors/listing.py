"""The list of a source's tensors: their names at once, then their statistics and changes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tb_layerlens.checkpoints.compare.difference import Difference
from tb_layerlens.checkpoints.compare.pairing import compare_entries
from tb_layerlens.checkpoints.entries import ROLES, WEIGHT, Checkpoint, Entry, derived, layer_of
from tb_layerlens.checkpoints.statistics import statistics
from tb_layerlens.errors import LayerLensError
from tb_layerlens.records.measurement import Stats
from tb_layerlens.records.names import Key, owner
from tb_layerlens.records.snapshots import stored_name
from tb_layerlens.views.matching import match
from tb_layerlens.views.tensors.axes import axis_names, in_layout_of
from tb_layerlens.views.tensors.sources import SNAPSHOT, Source, entry_name

_BATCH_SECONDS = 0.25


@dataclass(frozen=True)
class Row:
    key: str
    name: str
    layer: str
    kind: str
    """In a snapshot the tensor's kind; in a checkpoint its role."""
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Change:
    status: str
    key: str | None
    """Of the tensor in the list; None if only the reference has it."""
    reference: Row | None
    difference: Difference | None
    note: str


def row(checkpoint: Checkpoint, entry: Entry) -> Row:
    kind, name, layer = entry.role, entry.name, layer_of(entry.name)
    if checkpoint.format == SNAPSHOT:
        kind, _, name = entry.key.partition("/")
        layer = owner(Key(name, kind))
    size, axes = entry.size * entry.dtype.itemsize, axis_names(checkpoint, entry)
    return Row(entry.key, name, layer, kind, entry.shape, entry.type_name, size, axes)


def stats_of(entry: Entry) -> Stats | None:
    return derived(entry, statistics)


def measure_from(checkpoint: Checkpoint, start: int) -> list[dict[str, object]]:
    """As many rows' statistics as a moment allows, so that a large list fills in as one watches."""
    found: list[dict[str, object]] = []
    deadline = time.monotonic() + _BATCH_SECONDS
    for entry in checkpoint.entries[start:]:
        try:
            found.append({"key": entry.key, "stats": stats_of(entry), "error": None})
        except LayerLensError as error:  # One damaged tensor leaves the others readable.
            found.append({"key": entry.key, "stats": None, "error": str(error)})
        if time.monotonic() > deadline:
            break
    return found


def changes(reference: Source, reference_step: int, source: Source, step: int) -> list[Change]:
    # Within one training the names hold, and pairing by value would only take time.
    is_other = reference.id != source.id
    renamed: frozenset[tuple[str, Key]] = frozenset()
    if reference.run and source.run and reference.run is not source.run:
        renamed = frozenset(
            (stored_name(Key(theirs, own.kind)), own)
            for own, theirs in match(source.run, reference.run).items()
            if theirs != own.name
        )
    return _changes(reference.open(reference_step), source.open(step), is_other, renamed)


def _under_our_names(entries: Sequence[Entry], renamed: Mapping[str, Key]) -> list[Entry]:
    """Another run's `dense_3` may be this run's `dense`, and its `dense` something else."""
    names = {key: entry_name(own) for key, own in renamed.items()}
    taken = set(names.values())
    names |= {e.key: f"{e.name} there" for e in entries if e.name in taken and e.key not in names}
    return [replace(e, name=names[e.key]) if e.key in names else e for e in entries]


@lru_cache(maxsize=4)
def _changes(
    reference: Checkpoint,
    checkpoint: Checkpoint,
    by_value: bool,
    renamed: frozenset[tuple[str, Key]],
) -> list[Change]:
    """Beside the weights, only what both sides hold: an export has no optimizer state to miss."""
    found, theirs = [], _under_our_names(reference.entries, dict(renamed))
    own = {entry.name: entry for entry in checkpoint.entries}
    theirs = [in_layout_of(own[e.name], e) if e.name in own else e for e in theirs]
    for role in ROLES:
        a, b = ([e for e in side if e.role == role] for side in (theirs, checkpoint.entries))
        if role != WEIGHT:
            a, b = ([e for e in side if e.dtype != object] for side in (a, b))
        found += [
            Change(
                m.status,
                m.b.key if m.b else None,
                row(reference, m.a) if m.a else None,
                m.difference,
                m.note,
            )
            for m in compare_entries(a, b, by_value=by_value and role == WEIGHT)
            if role == WEIGHT or (m.a and m.b)
        ]
    return found
