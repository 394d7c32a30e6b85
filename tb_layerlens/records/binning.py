"""Chooses which values are binned and where the bins are cut."""

import functools
import math

import numpy as np

from tb_layerlens.records.measurement import Array, Histograms

BIN_ALL_UP_TO = 65_536
SAMPLE_SIZE = 16_384

# The value bins cover the nonzero values without TRIM of them at either end, widened by MARGIN.
TRIM = 0.02
MARGIN = 0.5
FEWEST_TO_TRIM = 8
# From this share on, zeros are part of the picture and not outliers.
NOTABLE_ZEROS = 0.02
MOST_CELLS = 63
# A range that reaches zero is cut to so many bits, which the compiled kernel finds in one pass.
COARSE_BITS = 6

LOWEST_OCTAVE = -1074
OCTAVE_EDGES = np.append(np.ldexp(1.0, np.arange(LOWEST_OCTAVE, 1024)), np.inf)
_CUT_STEPS = np.arange(MOST_CELLS + 3, dtype=np.float64)


@functools.cache
def sample_points(size: int) -> Array:
    """One point of [0, 1) in each of `size` equal strata, placed at random within it.

    A fixed stride could lock onto one channel. The generator is ours; the user's is untouched.
    """
    return (np.arange(size) + np.random.RandomState(size).random_sample(size)) / size


@functools.lru_cache(maxsize=128)
def sample_indices(count: int, size: int) -> Array:
    return (sample_points(size) * count).astype(np.intp)


def bin_constant(value: float, count: int) -> Histograms:
    counts = np.array([count], np.int64)
    if not value:
        return Histograms(value, value, 0, 0, counts, count, 0, counts[:0])
    return Histograms(value, value, 0, 0, counts, 0, _octave(abs(value)), counts)


def bin_sorted(values: Array, low: float, high: float, more_zeros: int = 0) -> Histograms:
    """Bins sorted, finite float64 `values`, drawn from a tensor that spans `low` to `high`."""
    negatives = int(values.searchsorted(0.0))
    stored_zeros = int(values.searchsorted(0.0, "right")) - negatives
    zeros = stored_zeros + more_zeros
    nonzero = len(values) - stored_zeros

    inner_low = inner_high = 0.0
    if nonzero:
        trimmed = math.ceil(TRIM * (nonzero - 1)) if nonzero >= FEWEST_TO_TRIM else 0
        inner_low, inner_high = (
            float(values[rank if rank < negatives else rank + stored_zeros])
            for rank in (trimmed, nonzero - 1 - trimmed)
        )
    if zeros >= NOTABLE_ZEROS * (nonzero + zeros) or inner_low < 0 < inner_high:
        inner_low, inner_high = max(min(_coarse(inner_low), 0), low), max(_coarse(inner_high), 0)

    exponent, first, last = _grid(inner_low, inner_high, low, high)
    cuts = (_CUT_STEPS[: last - first + 1] + first) * math.ldexp(1.0, exponent)
    below = np.empty(len(cuts) + 2, np.int64)
    below[0], below[1:-1], below[-1] = 0, values.searchsorted(cuts), len(values)
    value_counts = below[1:] - below[:-1]
    if more_zeros:
        value_counts[cuts.searchsorted(0.0, "right")] += more_zeros

    first_octave, octave_counts = 0, np.zeros(0, np.int64)
    if nonzero:
        nearest = (negatives - 1, negatives + stored_zeros)
        first_octave = _octave(min(abs(values[i]) for i in nearest if 0 <= i < len(values)))
        last_octave = _octave(max(-values[0], values[-1]))
        edges = OCTAVE_EDGES[first_octave - LOWEST_OCTAVE : last_octave - LOWEST_OCTAVE + 2]
        within = values.searchsorted(edges) - values.searchsorted(-edges, "right")
        octave_counts = within[1:] - within[:-1]
    return Histograms(low, high, exponent, first, value_counts, zeros, first_octave, octave_counts)


def _coarse(value: float) -> float:
    unit = math.ldexp(1.0, max(_octave(value) + 1 - COARSE_BITS, LOWEST_OCTAVE))
    return math.floor(value / unit) * unit


def _grid(inner_low: float, inner_high: float, low: float, high: float) -> tuple[int, int, int]:
    """The bins' width as a power of two, and the first and last cut in units of that width."""
    start, stop = low, high
    if inner_low < inner_high:
        margin = MARGIN * inner_high - MARGIN * inner_low  # Their difference could overflow.
        start, stop = max(low, inner_low - margin), min(high, inner_high + margin)
    exponent = width_exponent(start, stop, MOST_CELLS)
    width = math.ldexp(1.0, exponent)
    first, last = math.floor(start / width), math.floor(stop / width) + 1
    return exponent, *cuts_inside(first, last, width, low, high)


def width_exponent(start: float, stop: float, cells: int) -> int:
    """The power of two at which `cells` bins cover `start` to `stop`."""
    # No narrower than the spacing of float64, so that every cut is exact.
    finest = max(_octave(max(abs(start), abs(stop))) - 51, LOWEST_OCTAVE + 8)
    cell = stop / cells - start / cells
    return max(_octave(cell) + 1, finest) if cell else finest


def cuts_inside(first: int, last: int, width: float, low: float, high: float) -> tuple[int, int]:
    """Narrows the cuts `first` to `last` to those strictly between `low` and `high`."""
    while first <= last and first * width <= low:
        first += 1
    while first <= last and last * width >= high:
        last -= 1
    return first, last


def _octave(magnitude: float) -> int:
    return math.frexp(magnitude)[1] - 1
