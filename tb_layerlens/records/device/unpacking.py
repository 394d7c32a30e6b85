"""The host's part of the device kernel: from a summary to what the host's kernel finishes."""

import math
from collections.abc import Sequence

import numpy as np

from tb_layerlens.records.device import layout
from tb_layerlens.records.measurement import NO_FLAGS, Array, Digest, Flag, Summary, Task, Work

_MOST_NUMBERS = 32
"""That a summary begins with, before its first array."""


def opened(
    summary: Array, flags: Flag = NO_FLAGS, more_zeros: int = 0, divisor: float = 1.0
) -> Work:
    """It does little, since a step has hundreds and the device is idle meanwhile."""
    if summary[0] == layout.LARGE:
        return Summary(summary, more_zeros, flags, divisor)
    rest = _Reader(summary, divisor)
    head = layout.Small(*rest.integers(len(layout.Small._fields)))
    shape = rest.integers(head.rank)
    values = rest.values(*shape)
    mask = rest.take(*shape[: head.mask_rank]) != 0 if head.mask_rank else None
    unit_axis = None if head.unit_axis == layout.NO_AXIS else head.unit_axis
    return Task(values, -1 if unit_axis == head.rank - 1 else unit_axis, mask, more_zeros, flags)


def count_in(summary: Array) -> int:
    """How many values the tensor has."""
    found = opened(summary)
    return digest_in(found).counts[0] if isinstance(found, Summary) else found.array.size


def digest_in(summary: Summary) -> Digest:
    vector, more_zeros, flags, divisor = summary
    rest = _Reader(vector, divisor)
    head = layout.Large(*rest.integers(len(layout.Large._fields)))
    (parts,) = rest.integers(1)
    extremes = rest.numbers(2) if divisor == 1 else rest.values(2).tolist()
    sums, counts = rest.numbers(4), rest.integers(layout.COUNTS * parts)
    finite, nan, inf, zero = map(sum, zip(*[iter(counts)] * parts, strict=True))
    parts, units = rest.integers(len(layout.UnitCounts._fields))
    by_unit = rest.take(parts, 3, units).sum(axis=0, dtype=np.int64) if units else None
    sample = rest.values(head.sample)
    examples = rest.values(head.examples, head.positions) if head.examples else None
    has_mask = head.examples and head.is_masked
    return Digest(
        (finite + nan + inf, nan, inf, zero),
        _moments(finite, extremes, sums, divisor),
        sample,
        by_unit,
        examples,
        rest.take(head.examples, head.positions) != 0 if has_mask else None,
        more_zeros,
        flags | Flag.MASKED if head.is_masked else flags,
    )


class _Reader:
    def __init__(self, vector: Array, divisor: float) -> None:
        self._vector, self._divisor, self._at = vector, divisor, 0
        self._numbers: list[float] = vector[:_MOST_NUMBERS].tolist()

    def values(self, *shape: int) -> Array:
        if self._divisor == 1:
            return self.take(*shape)
        with np.errstate(all="ignore"):
            return self.take(*shape) / self._divisor

    def take(self, *shape: int) -> Array:
        start, self._at = self._at, self._at + math.prod(shape)
        return self._vector[start : self._at].reshape(shape)

    def numbers(self, count: int) -> list[float]:
        self._at += count
        return self._numbers[self._at - count : self._at]

    def integers(self, count: int) -> list[int]:
        return list(map(int, self.numbers(count)))


def _moments(
    finite: int, extremes: Sequence[float], sums: Sequence[float], divisor: float
) -> Sequence[float]:
    (low, high), (half_center, scale, total, squares) = extremes, sums
    if not finite:
        return [math.nan] * 4
    if low == high:
        return low, high, low, 0.0
    offset = total / finite
    mean = (half_center + offset / scale) / divisor * 2
    std = math.sqrt(max(squares / finite - offset**2, 0.0)) / scale / divisor * 2
    return low, high, min(max(mean, low), high), min(std, high / 2 - low / 2)
