"""Joins measurements of a tensor's parts (replicas, workers, blocks) into one of the whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from tb_layerlens.records import binning
from tb_layerlens.records.measurement import (
    ALL_VALUES,
    EMPTY_HISTOGRAMS,
    NO_FLAGS,
    Array,
    Flag,
    Histograms,
    Measurement,
    Stats,
    Units,
)
from tb_layerlens.records.moments import pool


def merge(parts: Sequence[Measurement]) -> Measurement:
    if len(parts) == 1:
        return parts[0]
    stats = [part.stats for part in parts]
    whole = merge_stats(stats)
    histograms = [part.histograms for part in parts]
    if whole.flags & Flag.SAMPLED:
        histograms = _at_one_sampling_rate(histograms, stats)
    units = [(part.units, part.stats.count) for part in parts if part.units]
    return Measurement(whole, merge_histograms(histograms), merge_units(units))


def merge_stats(parts: Sequence[Stats]) -> Stats:
    flags = NO_FLAGS
    for part in parts:
        flags |= part.flags
    spreads = [part.example_spread for part in parts if not math.isnan(part.example_spread)]
    spread = math.hypot(*spreads) / math.sqrt(len(spreads)) if spreads else math.nan
    return replace(pool(parts), flags=flags, example_spread=spread)


def merge_columns(parts: Mapping[str, Array]) -> dict[str, Array]:
    """`merge_stats` for many tensors: columns of parts × tensors, NaN where a part is absent."""
    absent = np.isnan(parts["count"]).all(axis=0)
    whole = {name: np.nansum(parts[name], axis=0) for name in ("count", "nan", "inf", "zero")}
    whole["flags"] = np.bitwise_or.reduce(np.nan_to_num(parts["flags"]).astype(np.int64))
    low, high = np.fmin.reduce(parts["min"]), np.fmax.reduce(parts["max"])
    finite = np.nan_to_num(parts["count"] - parts["nan"] - parts["inf"])
    means, stds = (np.where(finite > 0, parts[name], 0.0) for name in ("mean", "std"))
    has_spread = ~np.isnan(parts["example_spread"])
    with np.errstate(all="ignore"):
        shares = finite / finite.sum(axis=0)
        mean, roots = np.clip((shares * means).sum(axis=0), low, high), np.sqrt(shares)
        std = np.hypot.reduce(np.concatenate([roots * stds, roots * means - roots * mean]))
        spread = np.hypot.reduce(np.where(has_spread, parts["example_spread"], 0.0))
        whole["example_spread"] = spread / np.sqrt(has_spread.sum(axis=0))
    whole |= {"min": low, "max": high, "mean": mean, "std": std}
    return {name: np.where(absent, np.nan, column) for name, column in whole.items()}


def merge_units(parts: Sequence[tuple[Units, int]]) -> Units | None:
    """Each part comes with its number of values."""
    if len({len(units.active) for units, _ in parts}) != 1:
        return None
    total = sum(
        np.stack([units.active, units.high, units.low]).astype(np.int64) * count
        for units, count in parts
    )
    active, high, low = np.asarray(total)
    return Units.from_counts(active, high, low, ALL_VALUES * sum(count for _, count in parts))


def merge_histograms(parts: Sequence[Histograms]) -> Histograms:
    """Keeps only cuts at which every part's count is known, so no value changes bins."""
    parts = [part for part in parts if len(part.value_counts)]
    if len(parts) <= 1:
        return parts[0] if parts else EMPTY_HISTOGRAMS
    low, high = min(part.min for part in parts), max(part.max for part in parts)
    exponent, first, below = _shared_cuts(parts, low, high)
    total = sum(int(part.value_counts.sum()) for part in parts)

    nonzero = [part for part in parts if len(part.octave_counts)]
    first_octave = min((part.first_octave for part in nonzero), default=0)
    stop = max((part.first_octave + len(part.octave_counts) for part in nonzero), default=0)
    octave_counts = np.zeros(stop - first_octave, np.int64)
    for part in nonzero:
        start = part.first_octave - first_octave
        octave_counts[start : start + len(part.octave_counts)] += part.octave_counts
    zeros = sum(part.zeros for part in parts)
    value_counts = np.diff(np.concatenate([[0], below, [total]])).astype(np.int64)
    return Histograms(low, high, exponent, first, value_counts, zeros, first_octave, octave_counts)


def _shared_cuts(parts: Sequence[Histograms], low: float, high: float) -> tuple[int, int, Array]:
    """The grid's exponent, its first cut, and how many values lie below each cut."""
    edges = [part.by_value()[1] for part in parts]
    spans = [e[1:-1] if len(e) > 2 else e for e in edges]
    start, stop = min(float(s[0]) for s in spans), max(float(s[-1]) for s in spans)
    if start == stop:
        start, stop = low, high
    if start == stop:
        return 0, 0, np.zeros(0)
    exponent = max(
        binning.width_exponent(start, stop, binning.MOST_CELLS + 2),
        *(part.exponent if len(part.value_counts) > 1 else binning.LOWEST_OCTAVE for part in parts),
    )
    width = math.ldexp(1.0, exponent)
    first, last = binning.cuts_inside(
        math.floor(start / width), math.ceil(stop / width), width, low, high
    )
    cuts = np.arange(first, last + 1) * width
    below = np.zeros(len(cuts), np.int64)
    known = np.ones(len(cuts), bool)
    for part, own in zip(parts, edges, strict=True):
        known &= (cuts <= part.min) | (cuts > part.max) | np.isin(cuts, own[1:-1])
        bins_below = np.where(cuts > part.max, len(own) - 1, own[1:-1].searchsorted(cuts, "right"))
        below += np.append(0, part.value_counts.cumsum())[bins_below]
    stretches = [list(run) for ok, run in groupby(range(len(cuts)), known.__getitem__) if ok]
    best = max(stretches, key=lambda run: (below[run[-1]] - below[run[0]], len(run)), default=[])
    return exponent, first + (best[0] if best else 0), below[best]


def _at_one_sampling_rate(parts: Sequence[Histograms], stats: Sequence[Stats]) -> list[Histograms]:
    """Thins the parts that were sampled more densely, which would otherwise weigh too much."""
    rates = [
        int(part.value_counts.sum()) / own.finite if own.finite else 1.0
        for part, own in zip(parts, stats, strict=True)
    ]

    def thin(counts: Array, rate: float) -> Array:
        below = np.rint(counts.cumsum() * min(rates) / rate)
        return np.asarray(np.diff(below, prepend=0), np.int64)

    thinned = []
    for part, rate in zip(parts, rates, strict=True):
        magnitudes = thin(np.append(part.zeros, part.octave_counts), rate)
        thinned.append(
            replace(
                part,
                value_counts=thin(part.value_counts, rate),
                zeros=int(magnitudes[0]),
                octave_counts=magnitudes[1:],
            )
        )
    return thinned
