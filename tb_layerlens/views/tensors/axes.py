"""Names for a tensor's axes, by which the tab labels them and cuts it into pictures."""

import re
from dataclasses import replace
from functools import lru_cache

from tb_layerlens.checkpoints.entries import Checkpoint, Entry, layer_of
from tb_layerlens.checkpoints.formats import pytorch
from tb_layerlens.checkpoints.tensors import Transposed
from tb_layerlens.reading.guesses import guess_weight
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.facts import INPUT_AXIS, OUTPUT_AXIS, SPATIAL_AXES
from tb_layerlens.views.tensors.sources import SnapshotTensor

_PYTORCH_WEIGHT = re.compile(r"weight(_[ih]h(_l\d+)?(_reverse)?)?$")
_EMBEDDING = re.compile(r"(emb[^.]*|wte|wpe)$", re.IGNORECASE)


def axis_names(checkpoint: Checkpoint, entry: Entry) -> tuple[str, ...]:
    """One for each axis, empty where it is not known."""
    rank = len(entry.shape)
    if logged := _logged(entry):
        names = logged
    elif checkpoint.format == pytorch.FORMAT and (found := _PYTORCH_WEIGHT.search(entry.name)):
        bias = entry.name[: found.start()] + found[0].replace("weight", "bias")
        names = _of_pytorch(entry, _size_of(checkpoint, bias))
    else:
        bias = re.sub(r"[^/.]*$", "bias", entry.name, count=1)
        outputs = _size_of(checkpoint, bias) if rank == 4 else None
        names = guess_weight(entry.name, entry.shape, f"{entry.key} {entry.name}", outputs).axes
    return names if len(names) == rank else ("",) * rank


@lru_cache(maxsize=64)
def in_layout_of(own: Entry, reference: Entry) -> Entry:
    """The reference with its axes in the order of `own`, if the logs name all of both."""
    wanted, given = _logged(own), _logged(reference)
    if wanted == given or not sorted(wanted) == sorted(given) == sorted({*given} - {""}):
        return reference
    return replace(reference, tensor=Transposed(reference.tensor, [*map(given.index, wanted)]))


def _logged(entry: Entry) -> tuple[str, ...]:
    if not (isinstance(entry.tensor, SnapshotTensor) and (series := entry.tensor.series)):
        return ()
    names = series.weight.axes if series.weight else _of_batch(series)
    return names if len(names) == len(entry.shape) else ("",) * len(entry.shape)


def _size_of(checkpoint: Checkpoint, name: str) -> int | None:
    return checkpoint.entry(name).size if name in checkpoint else None


def _of_pytorch(entry: Entry, outputs: int | None) -> tuple[str, ...]:
    """Outputs come first, but not in an embedding or a transposed convolution."""
    shape = entry.shape
    if not 2 <= len(shape) <= 2 + len(SPATIAL_AXES) or outputs not in (None, *shape[:2]):
        return ()
    if outputs is None:
        is_turned = len(shape) == 2 and bool(_EMBEDDING.search(layer_of(entry.name)))
    else:
        is_turned = outputs != shape[0]
    ends = (INPUT_AXIS, OUTPUT_AXIS) if is_turned else (OUTPUT_AXIS, INPUT_AXIS)
    return (*ends, *SPATIAL_AXES[5 - len(shape) :])


def _of_batch(series: Series) -> tuple[str, ...]:
    names = [""] * len(series.shape)
    if series.axes and series.axes.batch is not None:
        names[series.axes.batch] = "example"
    if series.axes and series.axes.unit is not None:
        is_image = len(series.example_shape) > 2
        names[series.axes.unit] = "channel" if is_image else "unit"
        free = [axis for axis, name in enumerate(names) if not name]
        for axis, name in zip(free[-2:] if is_image else (), SPATIAL_AXES[1:], strict=False):
            names[axis] = name
    return tuple(names)
