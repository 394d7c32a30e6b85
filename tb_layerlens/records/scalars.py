"""The `scalars` record: every tensor's statistics at one step, and the step's metrics."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tb_layerlens.records.columns import Columns, layout, pack_columns
from tb_layerlens.records.format import MAX_SERIES, DamagedError
from tb_layerlens.records.measurement import Array, Flag, Stats
from tb_layerlens.records.packed import COUNT_COLUMNS, VALUE_COLUMNS

COLUMNS = COUNT_COLUMNS + VALUE_COLUMNS

_METRIC_COLUMNS = ("metric_names", "metrics")
_MAX_METRIC_ENTRIES = 2**20
_BYTES_PER_ENTRY = 200


@dataclass(frozen=True)
class Scalars:
    columns: Columns
    """`id` and `COLUMNS` have a row for each tensor."""
    metrics: Mapping[str, float]
    memory: int
    """About how many bytes all this takes."""

    def has_non_finite(self) -> bool:
        in_tensors = np.count_nonzero(self.columns["nan"]) + np.count_nonzero(self.columns["inf"])
        return bool(in_tensors) or not all(map(math.isfinite, self.metrics.values()))

    def stats(self, series: int) -> Stats | None:
        rows = np.flatnonzero(self.columns["id"] == np.int64(series))
        if not len(rows):
            return None
        count, nan, inf, zero, flags = (int(self.columns[c][rows[0]]) for c in COUNT_COLUMNS)
        low, high, mean, std, spread = (float(self.columns[c][rows[0]]) for c in VALUE_COLUMNS)
        return Stats(count, nan, inf, zero, low, high, mean, std, Flag(flags), spread)


def pack_scalars(ids: Array, rows: Array, metrics: Mapping[str, float]) -> bytes:
    """`ids` are the catalog's, one for each of the `rows` of packed measurements."""
    columns = {"id": ids} | {name: rows[name] for name in COLUMNS}
    with np.errstate(over="ignore"):  # An estimate has no use for more digits.
        columns["example_spread"] = columns["example_spread"].astype(np.float32)
    columns["metric_names"] = np.frombuffer(json.dumps(list(metrics)).encode(), np.uint8)
    columns["metrics"] = np.array(list(metrics.values()), np.float64)
    return pack_columns(columns)


def unpack_scalars(payload: bytes) -> Scalars:
    columns = Columns(payload)
    if not _is_scalars(columns.directory):
        raise DamagedError("its columns do not match")
    ids = columns["id"]
    is_narrow = ids.dtype.char in "BH"
    if len(ids) and not is_narrow and not 0 <= ids.min() <= ids.max() < MAX_SERIES:
        raise DamagedError("it has an impossible id")
    try:
        names = _metric_names(columns["metric_names"].tobytes())
        metrics = dict(zip(names, columns["metrics"].tolist(), strict=True))
    except (TypeError, ValueError, RecursionError) as error:
        raise DamagedError("its metrics do not match their names") from error
    return Scalars(columns, metrics, len(payload) + _BYTES_PER_ENTRY * (len(columns) + len(names)))


@functools.lru_cache(maxsize=256)
def _is_scalars(directory: bytes) -> bool:
    places = layout(directory)
    return (
        places.keys() >= {"id", *COLUMNS, *_METRIC_COLUMNS}
        and all(places[name][1] == places["id"][1] <= MAX_SERIES for name in COLUMNS)
        and all(places[name][0].kind in "ui" for name in ("id", *COUNT_COLUMNS))
        and all(places[name][1] <= _MAX_METRIC_ENTRIES for name in _METRIC_COLUMNS)
    )


@functools.lru_cache(maxsize=4)
def _metric_names(text: bytes) -> tuple[str, ...]:
    return tuple(map(str, json.loads(text)))
