"""Exact counts, extremes, mean and spread, in float64 and in cache-sized blocks."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from tb_layerlens.records.measurement import Array, Stats

_BLOCK = 65_536
# Short enough that BLAS starts no threads of its own, which would fight TensorFlow's.
_ROW = 4_096
_ONES = np.ones((_ROW, 1))
# Between these, squares and their sums neither overflow nor underflow.
_SAFE_PEAKS = (1e-120, 1e120)
# With less of the sum of squares left as variance, one pass has lost too many digits.
_LEAST_VARIANCE_SHARE = 1e-3

_per_thread = threading.local()


def moments(flat: Array) -> Stats:
    """The statistics of a one-dimensional float32 or float64 array."""
    return pool([_block(flat[start : start + _BLOCK]) for start in range(0, len(flat), _BLOCK)])


def moments_of_change(old: Array, new: Array) -> Stats:
    """Those of `new - old`, which is never held whole."""
    starts = range(0, len(old), _BLOCK)
    change = np.empty(min(len(old), _BLOCK), old.dtype)
    pairs = ((new[at : at + _BLOCK], old[at : at + _BLOCK]) for at in starts)
    return pool([_block(np.subtract(a, b, out=change[: len(a)])) for a, b in pairs])


def constant(value: float, count: int) -> Stats:
    return Stats(count, 0, 0, 0 if value else count, value, value, value, 0.0)


def pool(parts: Sequence[Stats]) -> Stats:
    """The statistics of all parts together."""
    if len(parts) == 1:
        return parts[0]
    count, nan = sum(p.count for p in parts), sum(p.nan for p in parts)
    inf, zero = sum(p.inf for p in parts), sum(p.zero for p in parts)
    finite = count - nan - inf
    if not finite:
        return Stats(count, nan, inf, 0, math.nan, math.nan, math.nan, math.nan)
    shares = [(size / finite, p) for p in parts if (size := p.finite)]
    low, high = min(p.min for _, p in shares), max(p.max for _, p in shares)
    if low == high:
        return Stats(count, nan, inf, zero, low, high, low, 0.0)
    mean = min(max(sum(share * p.mean for share, p in shares), low), high)
    roots = [(math.sqrt(share), p) for share, p in shares]
    std = math.hypot(
        *(root * p.std for root, p in roots), *(root * p.mean - root * mean for root, p in roots)
    )
    return Stats(count, nan, inf, zero, low, high, mean, std)


def _block(values: Array) -> Stats:
    count = len(values)
    low, high = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = values[np.isfinite(values)]
        nan = int(np.count_nonzero(np.isnan(values)))
        bad = count - len(finite)
        rest = Stats(bad, nan, bad - nan, 0, math.nan, math.nan, math.nan, math.nan)
        return pool([_block(finite), rest]) if len(finite) else rest
    if low == high:
        return constant(low, count)

    zero = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    if not hasattr(_per_thread, "buffer"):
        _per_thread.buffer = np.empty(_BLOCK)
    wide = _per_thread.buffer[:count]
    wide[:] = values
    shift = 0
    peak = max(-low, high)
    if not _SAFE_PEAKS[0] < peak < _SAFE_PEAKS[1]:
        shift = math.frexp(peak)[1]
        np.ldexp(wide, -shift, out=wide)

    total, squares = _sums(wide)
    mean = total / count
    deviations = squares - total * mean
    if deviations < _LEAST_VARIANCE_SHARE * squares:
        wide -= mean
        total, squares = _sums(wide)
        mean += total / count
        deviations = max(squares - total * total / count, 0.0)
    mean = min(max(mean, math.ldexp(low, -shift)), math.ldexp(high, -shift))
    std = min(math.sqrt(deviations / count), math.ldexp(peak, -shift))
    return Stats(count, 0, 0, zero, low, high, math.ldexp(mean, shift), math.ldexp(std, shift))


def _sums(values: Array) -> tuple[float, float]:
    whole = len(values) - len(values) % _ROW
    total = squares = 0.0
    if whole:
        rows = values[:whole].reshape(-1, 1, _ROW)
        total = sum((rows @ _ONES).ravel().tolist())
        squares = sum((rows @ rows.transpose(0, 2, 1)).ravel().tolist())
    if whole < len(values):
        rest = values[whole:]
        total += float(rest.dot(_ONES[: len(rest), 0]))
        squares += float(rest.dot(rest))
    return total, squares
