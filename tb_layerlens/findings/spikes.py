"""Finds the leaps in a loss curve, and how long each lasted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tb_layerlens.findings.arrays import largest, median
from tb_layerlens.records.curves import Curve
from tb_layerlens.records.measurement import Array

_BLOCK = 8
_BLOCKS_BEFORE = 8
_BEYOND_NOISE = 2
"""Times the largest rise of the steps before."""
_BACK = 0.25
"""The share of the least rise that may be left when the loss counts as recovered."""
_MOST_SPIKES = 32
_MOMENTUM_STEPS = 32
_FAR_HIGHER = 10
_AFTER_A_START = 10


@dataclass(frozen=True)
class Spike:
    step: int
    """The first whose loss was high."""
    before: float
    peak: float
    recovered_at: int | None

    @property
    def length(self) -> float:
        return np.inf if self.recovered_at is None else self.recovered_at - self.step


def spikes(loss: Curve, ratio: float, least_rise: float) -> Iterator[Spike]:
    """In order. A spike is `ratio` times the level before it, and far outside its noise."""
    steps, values = loss
    blocks = np.append(values, np.full(-len(values) % _BLOCK, np.nan)).reshape(-1, _BLOCK)
    if len(blocks) < 4:
        return
    # The block just before is left out, since a spike may have begun in it.
    level = median(_earlier(median(blocks), 3))
    noise = largest(_earlier(largest(blocks), _BLOCKS_BEFORE)) - level
    rise = np.maximum(np.maximum(_BEYOND_NOISE * noise, (ratio - 1) * np.abs(level)), least_rise)
    rise[:3] = np.nan
    leaps = np.flatnonzero(blocks > (level + rise)[:, None])
    # A curve of logged steps alone does not tell when a leap began.
    is_dated = steps[leaps] - steps[leaps - 2 * _BLOCK] == 2 * _BLOCK
    leaps, undated = leaps[is_dated], leaps[~is_dated]
    # Nor does the rest of such a leap, which stands out until the level has followed it.
    leaps = leaps[undated.searchsorted(leaps) == undated.searchsorted(leaps - 4 * _BLOCK)]
    for _ in range(_MOST_SPIKES):
        if not len(leaps):
            return
        at, block = int(leaps[0]), int(leaps[0]) // _BLOCK
        high = level[block] + max(noise[block], _BACK * rise[block])
        first = at
        while first > at - _BLOCK and values[first - 1] > high:
            first -= 1
        spike = _followed(loss, first, at, float(level[block]), _BACK * float(rise[block]))
        yield spike
        if spike.recovered_at is None:
            return
        leaps = leaps[steps[leaps] > spike.recovered_at]


def spike_after_start(loss: Curve, before: float, ratio: float, least_rise: float) -> Spike | None:
    """For a loss that began at the level `before`, and left it with the first updates."""
    rise = max((ratio - 1) * abs(before), least_rise)
    values = loss.values[: 2 * _AFTER_A_START]
    # If it was high before any update, the task or the loss is another one.
    if len(values) < 4 or not values[0] < before + rise:
        return None
    lasting = largest(median(sliding_window_view(values[1:], min(5, len(values) - 1))))
    if not lasting > before + rise:
        return None
    at = int(np.argmax(values > before + rise))
    first = 1 + int(np.flatnonzero(values[:at] <= max(before + _BACK * rise, values[0]))[-1])
    return _followed(loss, first, at, before, _BACK * rise)


def _earlier(of_blocks: Array, count: int) -> Array:
    """For each block, the `count` that end two before it."""
    return sliding_window_view(np.append(np.full(count + 1, np.nan), of_blocks), count)[:-2]


def _followed(loss: Curve, first: int, at: int, before: float, margin: float) -> Spike:
    steps, values = loss
    is_back = values[at:] <= before + margin
    # Most of the next steps must be back, or one easy batch would count as a recovery.
    counts = np.append(0, is_back.cumsum())
    ends = np.minimum(np.arange(len(is_back)) + _BLOCK, len(is_back))
    stays = is_back & (2 * (counts[ends] - counts[:-1]) > ends - np.arange(len(is_back)))
    stays[: _steps_to_relapse(values[at:] - before, 2 * margin)] = False
    end = at + int(stays.argmax()) if stays.any() else None
    peak = float(values[first:end][: 8 * _BLOCK].max())
    return Spike(int(steps[first]), before, peak, None if end is None else int(steps[end]))


def _steps_to_relapse(rises: Array, least: float) -> int:
    """A huge gradient stays in the optimizer's momentum, and may do its harm only steps later."""
    rises = rises[: _MOMENTUM_STEPS + 2 * _BLOCK]
    if len(rises) <= 2 * _BLOCK:
        return 0
    levels = median(sliding_window_view(rises[1:], 2 * _BLOCK))
    is_relapse = least < levels.max() < rises[0] / _FAR_HIGHER
    return 1 + _BLOCK + int(levels.argmax()) if is_relapse else 0
