"""The device kernel, run by PyTorch. Nothing here waits for the device."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tb_layerlens.backends.torch import private, tiling
from tb_layerlens.capture.device import kernel, reducing, sampling
from tb_layerlens.capture.device.ops import Fold, Kind, Source, Terms
from tb_layerlens.capture.device.placement import is_small
from tb_layerlens.capture.protocols import Wanted


def summarize(
    tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
) -> Any:
    """The summary, on the tensor's device. It shares no memory with the tensor."""
    tensor = private.with_memory(tensor)
    source = Source(tensor, None if mask is None else mask.to(tensor.device, torch.bool), minus)
    if (summary := tiling.summarize(source, unit_axis, _sample_places)) is not None:
        return summary
    with torch.no_grad():
        return kernel.summarize(_Ops(tensor, minus), source, unit_axis)


def _sample_places(source: Source) -> Any:
    ops = _Ops(source.tensor, None)
    places, is_used = sampling.masked_places(ops, source)
    return torch.where(is_used, ops.integers(places), -1)


def summarize_all(wanted: Sequence[Wanted]) -> list[Any]:
    """The summaries of small tensors, such as most of a model's biases, share one launch."""
    found: list[Any] = [None] * len(wanted)
    small: dict[Hashable, list[int]] = defaultdict(list)
    for at, (tensor, unit_axis, mask, minus) in enumerate(wanted):
        if unit_axis is mask is minus is None and is_small(tensor.shape):
            small[tensor.device, tensor.dtype].append(at)
        else:
            found[at] = summarize(tensor, unit_axis, mask, minus)
    for places in small.values():
        tensors = [private.with_memory(wanted[at].tensor) for at in places]
        with torch.no_grad():
            ops = _Ops(tensors[0], None)
            parts = [kernel.parts_of_small(ops, Source(one)) for one in tensors]
            joined = ops.join([part for own in parts for part in own])
        sizes = [sum(map(torch.numel, own)) for own in parts]
        for at, summary in zip(places, joined.split(sizes), strict=True):
            found[at] = summary
    return found


class _Ops:
    smaller = staticmethod(min)
    larger = staticmethod(torch.maximum)
    where = staticmethod(torch.where)
    reshape = staticmethod(torch.reshape)
    after: Any = contextlib.nullcontext

    def __init__(self, tensor: Any, minus: Any) -> None:
        self.is_double = tensor.dtype == torch.float64
        self.item_size = tensor.element_size()
        self._float = torch.float64 if self.is_double else torch.float32
        self._device = tensor.device
        # A change of narrower types holds both as floats, beside their difference.
        self.live_floats = 2.5 if minus is None or tensor.dtype == self._float else 3.25

    def shape(self, tensor: Any) -> Sequence[int]:
        return tuple(tensor.shape)

    def floats(self, tensor: Any) -> Any:
        return tensor if tensor.dtype == self._float else tensor.to(self._float)

    def integers(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return _places(values.astype(np.int64, copy=False).tobytes(), self._device)
        if isinstance(values, int):
            return torch.full((), values, device=self._device)
        return values.long()

    def numbers(self, sizes: Sequence[int]) -> Any:
        return _numbers(tuple(sizes), self._float, self._device)

    def arange(self, size: int) -> Any:
        return torch.arange(size, device=self._device)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def finite_or(self, values: Any, fill: float) -> Any:
        return torch.nan_to_num(values, fill, fill, fill)

    def join(self, tensors: Sequence[Any]) -> Any:
        return torch.cat([one if one.ndim == 1 else one.reshape(-1) for one in tensors])

    def take(self, tensor: Any, places: Any) -> Any:
        places = self.integers(places)
        if tensor.is_contiguous():
            return tensor.view(-1)[places]
        return tensor[tuple(reducing.unravel(places, tensor.shape))]

    def count_true(self, mask: Any) -> Any:
        return mask.sum()

    def true_first(self, mask: Any) -> Any:
        return torch.argsort((~mask).reshape(-1).to(torch.uint8), stable=True)

    def fold(self, step: Fold, count: int, first: Sequence[Any]) -> Sequence[Any]:
        return functools.reduce(lambda last, index: step(index, last), range(count), first)

    def reduce(self, terms: Terms, source: Source, keep: int | None = None) -> Sequence[Any]:
        return reducing.in_pieces(self, terms, source, keep)

    def slice(self, tensor: Any, starts: Sequence[int], sizes: Sequence[int]) -> Any:
        return tensor[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]

    def reduce_one(self, kind: Kind, operand: Any, axes: Sequence[int]) -> Any:
        if kind is Kind.COUNT:  # Left to itself, it would first copy them all to int64.
            return operand.sum(axes, dtype=self._float)
        return _REDUCTIONS[kind](operand, axes)

    def map(self, function: Callable[[int], Sequence[Any]], count: int) -> Sequence[Any]:
        return list(map(torch.stack, zip(*map(function, range(count)), strict=True)))


_REDUCTIONS: dict[Kind, Any] = {Kind.SUM: torch.sum, Kind.MIN: torch.amin, Kind.MAX: torch.amax}


# Constants stay on the device, since sending one there waits for it.
@functools.lru_cache(maxsize=64)
def _places(data: bytes, device: Any) -> Any:
    return torch.tensor(np.frombuffer(data, np.int64), device=device)


@functools.lru_cache(maxsize=1_024)
def _numbers(numbers: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return torch.tensor(numbers, dtype=dtype, device=device)
