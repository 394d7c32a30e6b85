"""Measurements as bytes, so that a step's thousands reach the file without an object for each."""

from collections.abc import Iterable
from operator import attrgetter, itemgetter

import numpy as np

from tb_layerlens.records.measurement import Array, Flag, Histograms, Measurement, Stats, Units

COUNT_COLUMNS = ("count", "nan", "inf", "zero", "flags")
VALUE_COLUMNS = ("min", "max", "mean", "std", "example_spread")
GRID_COLUMNS = ("exponent", "first_cut", "zeros", "first_octave")

ROW = np.dtype(
    [(name, np.int64) for name in COUNT_COLUMNS]
    + [(name, np.float64) for name in VALUE_COLUMNS]
    + [(name, np.int64) for name in (*GRID_COLUMNS, "bins", "octaves", "units")]
)

Packed = tuple[bytes, bytes, bytes]
"""One `ROW`; the bins by value and then the octaves, as int64; the three shares of `Units`."""

_STATS, _GRID = attrgetter(*COUNT_COLUMNS, *VALUE_COLUMNS), attrgetter(*GRID_COLUMNS)


def pack(measurement: Measurement) -> Packed:
    histograms, units = measurement.histograms, measurement.units
    counts = (histograms.value_counts, histograms.octave_counts)
    shares = b"".join(map(bytes, (units.active, units.high, units.low))) if units else b""
    row = (*_STATS(measurement.stats), *_GRID(histograms), *map(len, counts), len(shares) // 3)
    return np.array(row, ROW).tobytes(), np.concatenate(counts, dtype=np.int64).tobytes(), shares


def unpack(packed: Packed) -> Measurement:
    row = np.frombuffer(packed[0], ROW).item()
    count, nan, inf, zero, flags, low, high, mean, std, spread = row[:10]
    exponent, cut, zeros, octave, bins, _, units = row[10:]
    counts = np.frombuffer(packed[1], np.int64)
    return Measurement(
        Stats(count, nan, inf, zero, low, high, mean, std, Flag(flags), spread),
        Histograms(low, high, exponent, cut, counts[:bins], zeros, octave, counts[bins:]),
        Units(*np.frombuffer(packed[2], np.uint8).reshape(3, -1)) if units else None,
    )


def flagged(packed: Packed, flags: Flag) -> Packed:
    row = np.frombuffer(packed[0], ROW).copy()
    row["flags"] |= int(flags)
    return row.tobytes(), packed[1], packed[2]


def rows_of(many: Iterable[Packed]) -> Array:
    return np.frombuffer(b"".join(map(itemgetter(0), many)), ROW)


def counts_of(many: Iterable[Packed]) -> Array:
    return np.frombuffer(b"".join(map(itemgetter(1), many)), np.int64)
