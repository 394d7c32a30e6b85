"""Measures an array with NumPy. `capture/device_measuring.py` does the same with device ops."""

import math
from dataclasses import replace

import numpy as np

from tb_layerlens.records import binning
from tb_layerlens.records.measurement import (
    EMPTY_HISTOGRAMS,
    NEAR_ONE,
    NEAR_ZERO,
    NO_FLAGS,
    Array,
    Flag,
    Histograms,
    Measurement,
    Stats,
    Units,
)
from tb_layerlens.records.moments import constant, moments, moments_of_change, pool

MOST_UNITS = 16_384
SPREAD_EXAMPLES = 32
SPREAD_POSITIONS = 256


def is_real(dtype: np.dtype[np.generic]) -> bool:
    """Whether the type holds real numbers; bfloat16 and the other types of ml_dtypes do."""
    return dtype.kind in "biuf" or (dtype.names is None and np.can_cast(dtype, np.float64))


def measure(
    array: Array,
    *,
    unit_axis: int | None = None,
    mask: Array | None = None,
    more_zeros: int = 0,
    flags: Flag = NO_FLAGS,
) -> Measurement:
    """Statistics and histograms of `array`.

    Args:
        unit_axis: Given for a batch of activations, whose units and examples are measured too.
        mask: Booleans over the leading axes; false positions are left out.
        more_zeros: Zeros that belong to the tensor but are not stored.
    """
    values = _as_float(array)
    kept = values if mask is None else values[mask]
    flat = kept.reshape(-1)
    stats = moments(flat)
    if more_zeros:
        stats = pool([stats, constant(0.0, more_zeros)])
    if len(flat) > binning.BIN_ALL_UP_TO and stats.min < stats.max:
        flags |= Flag.SAMPLED
    if mask is not None:
        flags |= Flag.MASKED

    units, spread = None, math.nan
    if unit_axis is not None and values.ndim >= 2 and stats.finite:
        spread = _example_spread(values, mask)
        if mask is None:
            units = _units(values, unit_axis, stats)
        elif kept.ndim >= 2:
            units = _units(kept, -1, stats)
    if flags or unit_axis is not None:
        stats = replace(stats, flags=flags, example_spread=spread)
    return Measurement(stats, _histograms(flat, stats, more_zeros), units)


def measure_change(old: Array, new: Array) -> Measurement:
    """The same as `measure(new - old)`."""
    old, new = _as_float(old).reshape(-1), _as_float(new).reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        if len(old) > binning.BIN_ALL_UP_TO:
            stats = moments_of_change(old, new)
            if stats.finite == stats.count:
                at = binning.sample_indices(len(old), binning.SAMPLE_SIZE)
                histograms = _histograms(new.take(at) - old.take(at), stats, 0)
                flags = Flag.SAMPLED if stats.min < stats.max else NO_FLAGS
                return Measurement(replace(stats, flags=flags), histograms)
        return measure(new - old)


def _as_float(array: Array) -> Array:
    if array.dtype in (np.float32, np.float64):
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float32 if array.dtype.itemsize <= 2 else np.float64)


def _histograms(flat: Array, stats: Stats, more_zeros: int) -> Histograms:
    if not stats.finite:
        return EMPTY_HISTOGRAMS
    if stats.min == stats.max:
        return binning.bin_constant(stats.min, stats.finite)
    if stats.nan or stats.inf:
        flat = flat[np.isfinite(flat)]
    if len(flat) > binning.BIN_ALL_UP_TO:
        more_zeros = round(more_zeros * binning.SAMPLE_SIZE / len(flat))
        flat = flat.take(binning.sample_indices(len(flat), binning.SAMPLE_SIZE))
    ordered = np.sort(flat).astype(np.float64, copy=False)
    return binning.bin_sorted(ordered, stats.min, stats.max, more_zeros)


def _units(values: Array, axis: int, stats: Stats) -> Units | None:
    size = values.shape[axis]
    if size > MOST_UNITS:
        return None
    if axis not in (-1, values.ndim - 1):
        values = np.moveaxis(values, axis, -1)
    rows = values.reshape(-1, size)
    none = np.zeros(size, np.int64)
    bounded = stats.min >= -1 and stats.max <= 1
    saturates = bounded and max(-stats.min, stats.max) > NEAR_ONE
    return Units.from_counts(
        _count_by_column(rows != 0) if stats.zero else none + len(rows),
        _count_by_column(np.abs(rows) > NEAR_ONE) if saturates else none,
        _count_by_column(rows < NEAR_ZERO) if bounded and stats.min >= 0 else none,
        len(rows),
    )


def _count_by_column(hits: Array) -> Array:
    """Adds bytes to bytes first, which is several times faster than widening each one."""
    rows = hits.view(np.uint8)
    whole = len(rows) - len(rows) % 255
    counts: Array = rows[whole:].sum(axis=0, dtype=np.uint8).astype(np.int64)
    if whole:
        folded = rows[:whole].reshape(255, -1).sum(axis=0, dtype=np.uint8)
        counts += folded.reshape(-1, rows.shape[1]).sum(axis=0, dtype=np.int64)
    return counts


def _example_spread(values: Array, mask: Array | None) -> float:
    if len(values) < 2:
        return math.nan
    rows = values[:SPREAD_EXAMPLES].reshape(min(len(values), SPREAD_EXAMPLES), -1)
    width = rows.shape[1]
    positions = np.arange(min(width, SPREAD_POSITIONS))
    if width > SPREAD_POSITIONS:
        positions = binning.sample_indices(width, SPREAD_POSITIONS)
    sample = rows.take(positions, axis=1).astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        if mask is None:
            sample -= sample.mean(axis=0)
            return math.sqrt(np.square(sample, out=sample).mean())
        valid = mask[:SPREAD_EXAMPLES].reshape(len(rows), -1)
        valid = valid[:, positions // (width // valid.shape[1])]
        valid &= valid.sum(axis=0) > 1
        means = np.where(valid, sample, 0).sum(axis=0) / valid.sum(axis=0)
        return math.sqrt(np.square(np.where(valid, sample - means, 0)).sum() / valid.sum())
