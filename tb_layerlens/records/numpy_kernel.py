"""Measures any array with NumPy. `kernel/` and `capture/device/` follow it."""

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
    Digest,
    Flag,
    Histograms,
    Measurement,
    Stats,
    Task,
    Units,
)
from tb_layerlens.records.moments import constant, moments, moments_of_change, pool

MOST_UNITS = 16_384
SPREAD_EXAMPLES = 32
SPREAD_POSITIONS = 256


def measure(task: Task) -> Measurement:
    values = as_float(task.array)
    if task.minus is not None:
        return _measure_change(as_float(task.minus).reshape(-1), values.reshape(-1), task.flags)
    kept = values if task.mask is None else values[task.mask]
    flat = kept.reshape(-1)
    stats, flags = moments(flat), task.flags
    if task.more_zeros:
        stats = pool([stats, constant(0.0, task.more_zeros)])
    if len(flat) > binning.BIN_ALL_UP_TO and stats.min < stats.max:
        flags |= Flag.SAMPLED
    if task.mask is not None:
        flags |= Flag.MASKED

    by_unit, spread = None, math.nan
    if task.unit_axis is not None and values.ndim >= 2 and stats.finite:
        by_unit, spread = units(task, kept, stats), example_spread(task)
    stats = replace(stats, flags=flags, example_spread=spread)
    return Measurement(stats, _histograms(flat, stats, task.more_zeros), by_unit)


def finish(digest: Digest) -> Measurement:
    """What `measure` gives for the whole tensor."""
    stats = own = Stats(*digest.counts, *digest.moments)  # type: ignore[arg-type]
    if digest.more_zeros:
        stats = pool([own, constant(0.0, digest.more_zeros)])
    flags, by_unit, spread = digest.flags, None, math.nan
    if own.count > binning.BIN_ALL_UP_TO and stats.min < stats.max:
        flags |= Flag.SAMPLED
    if digest.examples is not None and stats.finite:
        spread = example_spread(Task(digest.examples, mask=digest.mask))
    if digest.unit_counts is not None and stats.finite:
        active, high, low = digest.unit_counts
        saturates, is_share = _has_ends(stats)
        by_unit = Units.from_counts(
            active, high * saturates, low * is_share, own.count // len(active)
        )
    # Where a device takes subnormal numbers for zero, they may lie beyond its extremes.
    sample = digest.array[np.isfinite(digest.array)].clip(own.min, own.max)
    histograms = _bin_sample(sample, stats, digest.more_zeros)
    return Measurement(replace(stats, flags=flags, example_spread=spread), histograms, by_unit)


def is_single(array: Array) -> bool:
    """Whether `as_float` gives float32 for it, and not float64."""
    return array.dtype == np.float32 or array.dtype.itemsize <= 2


def as_float(array: Array) -> Array:
    wanted = np.float32 if is_single(array) else np.float64
    if array.dtype == wanted:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(wanted)


def _measure_change(old: Array, new: Array, flags: Flag) -> Measurement:
    with np.errstate(over="ignore", invalid="ignore"):
        if len(old) > binning.BIN_ALL_UP_TO:
            stats = moments_of_change(old, new)
            if stats.finite == stats.count:
                at = binning.sample_indices(len(old), binning.SAMPLE_SIZE)
                histograms = _histograms(new.take(at) - old.take(at), stats, 0)
                flags |= Flag.SAMPLED if stats.min < stats.max else NO_FLAGS
                return Measurement(replace(stats, flags=flags), histograms)
        return measure(Task(new - old, flags=flags))


def _histograms(flat: Array, stats: Stats, more_zeros: int) -> Histograms:
    if len(flat) > binning.BIN_ALL_UP_TO:
        flat = flat.take(binning.sample_indices(len(flat), binning.SAMPLE_SIZE))
    return _bin_sample(flat, stats, more_zeros)


def _bin_sample(sample: Array, stats: Stats, more_zeros: int) -> Histograms:
    """Bins its finite values. It is drawn without regard to them, as a device must draw it."""
    if not stats.finite:
        return EMPTY_HISTOGRAMS
    if stats.min == stats.max:
        return binning.bin_constant(stats.min, stats.finite)
    if stats.nan or stats.inf:
        sample = sample[np.isfinite(sample)]
    if not len(sample):  # The few finite values lie between its places.
        sample, more_zeros = np.array([stats.min, stats.max]), 0
    more_zeros = round(more_zeros * len(sample) / (stats.finite - more_zeros))
    ordered = np.sort(sample).astype(np.float64, copy=False)
    return binning.bin_sorted(ordered, stats.min, stats.max, more_zeros)


def units(task: Task, values: Array, stats: Stats) -> Units | None:
    """`values` are those that the task's mask keeps."""
    axis = task.unit_axis if task.mask is None else -1
    if axis is None or values.ndim < 2 or (size := values.shape[axis]) > MOST_UNITS:
        return None
    if axis not in (-1, values.ndim - 1):
        values = np.moveaxis(values, axis, -1)
    rows = values.reshape(-1, size)
    none = np.zeros(size, np.int64)
    saturates, is_share = _has_ends(stats)
    return Units.from_counts(
        _count_by_column(rows != 0) if stats.zero else none + len(rows),
        _count_by_column(np.abs(rows) > NEAR_ONE) if saturates else none,
        _count_by_column(rows < NEAR_ZERO) if is_share else none,
        len(rows),
    )


def _has_ends(stats: Stats) -> tuple[bool, bool]:
    """Whether the units' `high` and `low` shares mean anything."""
    is_bounded = stats.min >= -1 and stats.max <= 1
    return is_bounded and max(-stats.min, stats.max) > NEAR_ONE, is_bounded and stats.min >= 0


def _count_by_column(hits: Array) -> Array:
    """Adds bytes to bytes first, which is several times faster than widening each one."""
    rows = hits.view(np.uint8)
    whole = len(rows) - len(rows) % 255
    counts: Array = rows[whole:].sum(axis=0, dtype=np.uint8).astype(np.int64)
    if whole:
        folded = rows[:whole].reshape(255, -1).sum(axis=0, dtype=np.uint8)
        counts += folded.reshape(-1, rows.shape[1]).sum(axis=0, dtype=np.int64)
    return counts


def example_spread(task: Task) -> float:
    values, mask = task.array, task.mask
    if len(values) < 2:
        return math.nan
    rows = values[:SPREAD_EXAMPLES].reshape(min(len(values), SPREAD_EXAMPLES), -1)
    width = rows.shape[1]
    positions = np.arange(min(width, SPREAD_POSITIONS))
    if width > SPREAD_POSITIONS:
        positions = binning.sample_indices(width, SPREAD_POSITIONS)
    with np.errstate(all="ignore"):
        sample = rows.take(positions, axis=1).astype(np.float64, copy=False)
        if mask is None:
            sample -= sample.mean(axis=0)
            return math.sqrt(np.square(sample, out=sample).mean())
        valid = mask[:SPREAD_EXAMPLES].reshape(len(rows), -1)
        valid = valid[:, positions // (width // valid.shape[1])]
        valid &= valid.sum(axis=0) > 1
        means = np.where(valid, sample, 0).sum(axis=0) / valid.sum(axis=0)
        return math.sqrt(np.square(np.where(valid, sample - means, 0)).sum() / valid.sum())
