"""The host's part of the device kernel: from a summary to a measurement."""

import math
from dataclasses import replace

import numpy as np

from tb_layerlens.capture.device import layout
from tb_layerlens.records import binning, numpy_kernel, packed
from tb_layerlens.records.measurement import (
    NEAR_ONE,
    NO_FLAGS,
    Array,
    Flag,
    Measurement,
    Stats,
    Task,
    Units,
)
from tb_layerlens.records.measuring import measure_all
from tb_layerlens.records.moments import constant, pool


def unpack(summary: Array, flags: Flag = NO_FLAGS, more_zeros: int = 0) -> Measurement:
    """What the host kernel gives for the tensor. The arguments mean what they do in a `Task`."""
    found = opened(summary, flags, more_zeros)
    return packed.unpack(measure_all([found])[0]) if isinstance(found, Task) else found


def opened(
    summary: Array, flags: Flag = NO_FLAGS, more_zeros: int = 0, divisor: float = 1.0
) -> Measurement | Task:
    """A small tensor is left as a task, so that many can be measured together."""
    rest = _Reader(summary, divisor)
    if summary[0] == layout.LARGE:
        return _large(rest, flags, more_zeros)
    head = layout.Small(*rest.integers(len(layout.Small._fields)))
    shape = rest.integers(head.rank)
    values = rest.values(*shape)
    mask = rest.take(*shape[: head.mask_rank]) != 0 if head.mask_rank else None
    unit_axis = None if head.unit_axis == layout.NO_AXIS else head.unit_axis
    return Task(values, -1 if unit_axis == head.rank - 1 else unit_axis, mask, more_zeros, flags)


def count_in(summary: Array) -> int:
    """How many values the tensor has."""
    if summary[0] == layout.LARGE:
        return stats_in(summary).count
    rest = _Reader(summary)
    return math.prod(rest.integers(layout.Small(*rest.integers(len(layout.Small._fields))).rank))


def stats_in(summary: Array) -> Stats:
    """Of a large tensor."""
    return _parts_of_large(_Reader(summary))[1]


def sample_in(summary: Array) -> Array:
    """Of a large tensor."""
    return _parts_of_large(_Reader(summary))[3]


class _Reader:
    def __init__(self, vector: Array, divisor: float = 1.0) -> None:
        self._rest = vector
        self.divisor = divisor

    def values(self, *shape: int) -> Array:
        with np.errstate(all="ignore"):
            return self.take(*shape) if self.divisor == 1 else self.take(*shape) / self.divisor

    def take(self, *shape: int) -> Array:
        size = math.prod(shape)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.reshape(shape)

    def integers(self, count: int) -> list[int]:
        return list(map(int, self.take(count).tolist()))

    def counts(self, *shape: int) -> Array:
        return self.take(*shape).astype(np.int64)


def _parts_of_large(rest: _Reader) -> tuple[layout.Large, Stats, Array, Array]:
    """The head, the statistics, the units' counts and the sample."""
    head = layout.Large(*rest.integers(len(layout.Large._fields)))
    stats = _stats(rest, head.parts)
    parts, units = rest.integers(len(layout.UnitCounts._fields))
    return head, stats, rest.counts(parts, 3, units).sum(axis=0), rest.values(head.sample)


def _large(rest: _Reader, flags: Flag, more_zeros: int) -> Measurement:
    head, own, by_unit, sample = _parts_of_large(rest)
    stats = pool([own, constant(0.0, more_zeros)]) if more_zeros else own
    if own.count > binning.BIN_ALL_UP_TO and stats.min < stats.max:
        flags |= Flag.SAMPLED
    if head.is_masked:
        flags |= Flag.MASKED

    units, spread = None, math.nan
    if head.examples and stats.finite:
        values = rest.values(head.examples, head.positions)
        mask = rest.take(*values.shape) != 0 if head.is_masked else None
        spread = numpy_kernel.example_spread(Task(values, mask=mask))
        units = _units(by_unit, stats, own.count) if by_unit.size else None
    # Where a device takes subnormal numbers for zero, they may lie beyond its extremes.
    sample = sample[np.isfinite(sample)].clip(own.min, own.max)
    histograms = numpy_kernel.bin_sample(sample, stats, more_zeros)
    return Measurement(replace(stats, flags=flags, example_spread=spread), histograms, units)


def _stats(rest: _Reader, parts: int) -> Stats:
    low, high = rest.values(2).tolist()
    half_center, scale, total, squares = rest.take(4).tolist()
    finite, nan, inf, zero = rest.counts(layout.COUNTS, parts).sum(axis=1).tolist()
    count = finite + nan + inf
    if not finite:
        return Stats(count, nan, inf, 0, math.nan, math.nan, math.nan, math.nan)
    if low == high:
        return Stats(count, nan, inf, zero, low, high, low, 0.0)
    offset = total / finite
    mean = (half_center + offset / scale) / rest.divisor * 2
    std = math.sqrt(max(squares / finite - offset**2, 0.0)) / scale / rest.divisor * 2
    std = min(std, high / 2 - low / 2)
    return Stats(count, nan, inf, zero, low, high, min(max(mean, low), high), std)


def _units(counts: Array, stats: Stats, values: int) -> Units:
    active, high, low = counts
    is_bounded = stats.min >= -1 and stats.max <= 1
    saturates = is_bounded and max(-stats.min, stats.max) > NEAR_ONE
    is_share = is_bounded and stats.min >= 0
    return Units.from_counts(active, high * saturates, low * is_share, values // len(active))
