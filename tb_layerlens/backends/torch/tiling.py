"""The short way to a large tensor's summary on CUDA: how it is cut into tiles for `triton_kernel`.

Op by op, the device kernel takes hundreds of launches for a tensor, and reads it dozens of times.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tb_layerlens.backends.torch import private
from tb_layerlens.capture.device import reducing, sampling
from tb_layerlens.capture.device.ops import Source
from tb_layerlens.errors import LayerLensWarning
from tb_layerlens.failures import cause_of
from tb_layerlens.records.binning import BIN_ALL_UP_TO, SAMPLE_SIZE
from tb_layerlens.records.numpy_kernel import MOST_UNITS

_IS_NVIDIA = bool(torch.version.cuda)
"""AMD's GPUs go by the name of CUDA too, but the kernel has never run on one."""
_ALIGNMENT = 16
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_TILE, _COLUMNS = 4_096, 128
_LAUNCH: dict[str, Any] = {"num_warps": 4, "maxnreg": 96}
_SHORTEST_SEGMENT = 32
_MOST_COUNTED = 2**31 - 1

_has_failed = _is_interpreted = False
_by_mask = WeakTensorKeyDictionary()


class Tiling(NamedTuple):
    """The `count` values, as they lie in memory, make up rows of `width`. The last may be short.

    Each row consists of segments, and a tile of `rows` × `columns` stays within one of them.
    """

    count: int  # type: ignore[assignment]
    width: int
    segment: int
    inner: int
    """How many values of a unit follow each other."""
    rows: int
    columns: int
    is_one_unit: bool
    """Whether each segment belongs to one unit. If not, there is only one in a row."""

    @property
    def tiles(self) -> int:
        in_row = -(-self.segment // self.columns) * (self.width // self.segment)
        return in_row * -(-self.count // (self.width * self.rows))


class _Plan(NamedTuple):
    """For the tensors that lie alike in memory."""

    tiling: Tiling
    tiles: int
    units: int
    places: Any
    """In memory, of the values that are drawn. Under a mask, the sample's are not among them."""
    spread: tuple[int, int]
    """How many examples and positions they include."""
    launchers: dict[Hashable, Any]
    """Left to itself, Triton takes longer to look up a kernel than to launch it."""


def summarize(source: Source, unit_axis: int | None, sample_places: Callable[[Source], Any]) -> Any:
    """As the device kernel's. None where only that one will do.

    `sample_places` gives those of a masked tensor, with -1 for each that is not used.
    """
    global _has_failed
    tensor, mask, minus = source
    if _has_failed or not _suits(tensor) or not (minus is None or _suits(minus)):
        return None
    if mask is not None and (type(mask) is not torch.Tensor or not private.has_storage(mask)):
        return None
    how = unit_axis, None if mask is None else mask.ndim, tensor.device
    plan = _plan(tensor.shape, tensor.stride(), *how)
    if not plan or (minus is not None and minus.stride() != tensor.stride()):
        if tensor.nbytes * (1 + (minus is not None)) > reducing.LEAST_BUDGET * 0.9:
            return None
        tensor, minus = tensor.contiguous(), None if minus is None else minus.contiguous()
        plan = _plan(tensor.shape, tensor.stride(), *how)
    if plan and mask is not None:
        known = _known_under(mask)
        if (key := (tensor.shape, unit_axis)) not in known:
            known[key] = torch.cat([sample_places(source), plan.places])
        plan, mask = plan._replace(places=known[key]), mask.contiguous()
    try:
        return plan and _launch(tensor, minus, mask, plan)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # There may be no C compiler, or the GPU is too old.
        _has_failed = True
        if getattr(error, "name", None) != "triton":  # PyTorch for Windows comes without it.
            message = f"LayerLens could not use Triton: {cause_of(error)}. Logging will be slower."
            warnings.warn(message, LayerLensWarning, stacklevel=1)
        return None


def _known_under(mask: Any) -> dict[Hashable, Any]:
    """The places that are drawn, for as long as the mask stays as it is. Many layers share one."""
    if mask.is_inference():  # Its changes are not counted.
        return {}
    version, known = _by_mask.get(mask) or (None, {})
    if version != private.version_of(mask):
        _, known = _by_mask[mask] = private.version_of(mask), {}
    return known


def _suits(tensor: Any) -> bool:
    """Whether it is large, and its memory holds its values."""
    if type(tensor) is not torch.Tensor or tensor.numel() <= BIN_ALL_UP_TO:
        return False
    if tensor.dtype not in _TYPES or not ((tensor.is_cuda and _IS_NVIDIA) or _is_interpreted):
        return False
    return bool(private.has_storage(tensor) and tensor.data_ptr() and not tensor.is_neg())


def _launch(tensor: Any, minus: Any, mask: Any, plan: _Plan) -> Any:
    tiling, tiles, units, places, spread, launchers = plan
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        with torch.cuda.device(tensor.device):
            return _launch(tensor, minus, mask, plan)
    kernels, drawn = _kernels(), places.shape[0]
    new = tensor.new_zeros if units else tensor.new_empty
    scratch = new(kernels.scratch_size(tiles, units), dtype=torch.float32)
    under_one, kept = (
        (None, 0) if mask is None else (tiling.count // mask.numel(), math.prod(spread))
    )
    summary = scratch.new_empty(kernels.summary_size(units, drawn + kept))
    both = tensor, minus, mask, under_one, scratch, units
    first, second = (*both, *tiling), (*both, summary, places, tiles, drawn, *spread)
    key = _as_compiled_for(tensor), minus is None or _as_compiled_for(minus)
    if known := launchers.get(key):
        known[0](*first)
        known[1](*second)
    else:
        grids = (tiles, 1, 1), (kernels.finishing_programs(units, drawn), 1, 1)
        reduce = kernels.reduce_tiles[grids[0]](*first, **_LAUNCH)
        finish = kernels.finish[grids[1]](*second, num_warps=8)
        launchers[key] = reduce and (reduce[grids[0]], finish[grids[1]])
    return summary


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("tb_layerlens.backends.torch.triton_kernel")


def _as_compiled_for(tensor: Any) -> Hashable:
    return tensor.dtype, not tensor.data_ptr() % _ALIGNMENT


@functools.lru_cache(maxsize=128)  # The places stay on the device, since sending them waits for it.
def _plan(
    shape: Sequence[int],
    strides: Sequence[int],
    unit_axis: int | None,
    mask_rank: int | None,
    device: Any,
) -> _Plan | None:
    """None if the values have gaps in memory, share a place, or lie otherwise than their mask."""
    count, axes = 1, list(zip(strides, shape, strict=True))
    for stride, size in sorted(axes) if mask_rank is None else reversed(axes):
        if size > 1 and stride != count:
            return None
        count *= size
    units, inner, has_units = 0, 1, unit_axis is not None and len(shape) > 1
    if mask_rank is not None:
        unit_axis = -1 if mask_rank < len(shape) else None
    if unit_axis is not None and has_units and shape[unit_axis] <= MOST_UNITS:
        units = shape[unit_axis]
        inner = strides[unit_axis] if units > 1 else 1
        if count // units > _MOST_COUNTED:
            return None
    examples, positions, places = sampling.known_places(shape, has_units)
    places = places if mask_rank is None else places[SAMPLE_SIZE:]
    offsets = sum(map(math.prod, zip(reducing.unravel(places, shape), strides, strict=True)))
    tiling = _tiling(count, max(units, 1) * inner, inner)
    places = torch.tensor(offsets, device=device)
    return _Plan(tiling, tiling.tiles, units, places, (examples, positions), {})


def _tiling(count: int, period: int, inner: int) -> Tiling:
    """The units begin anew after each `period` of values."""
    if inner < _SHORTEST_SEGMENT:
        width = math.lcm(period, _COLUMNS) if period < 8 * _COLUMNS else period
        return Tiling(count, width, width, inner, _TILE // _COLUMNS, _COLUMNS, False)
    shapes = ((_TILE // columns, columns) for columns in (64, 256, 1_024, _TILE))
    tilings = (Tiling(count, period, inner, inner, *shape, True) for shape in shapes)
    return min(tilings, key=lambda one: one.tiles)
