"""Statistics of many tensors at many steps, as dense arrays."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tb_layerlens.reading.attempts import Parts
from tb_layerlens.reading.query import Query
from tb_layerlens.records.measurement import Array, Stats
from tb_layerlens.records.merging import merge_columns, merge_stats
from tb_layerlens.records.names import PER_EXAMPLE_KINDS, Key
from tb_layerlens.records.scalars import COLUMNS

_NORM_NEEDS = ("count", "nan", "inf", "mean", "std")
_LOSS = re.compile(r"loss(_\d+)?")


@dataclass(frozen=True)
class Table:
    """`table["std"]` is a float64 array of names × steps, NaN where nothing was logged."""

    names: Sequence[str]
    steps: Array
    present: Array
    columns: Mapping[str, Array]

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]


def build_table(
    kind: str,
    columns: Iterable[str],
    names: Sequence[str],
    steps: Sequence[int],
    scalars: Iterable[Parts],
) -> Table:
    """`scalars` has the records of each of `steps`."""
    if len(distinct := list(dict.fromkeys(names))) < len(names):
        table = build_table(kind, columns, distinct, steps, scalars)
        row_of = {name: row for row, name in enumerate(distinct)}
        again = [row_of[name] for name in names]
        repeated = {column: array[again] for column, array in table.columns.items()}
        return Table(names, table.steps, table.present[again], repeated)
    wanted = set(columns)
    stored = sorted(wanted - {"norm"} | set(_NORM_NEEDS if "norm" in wanted else ()))
    with Query() as query:
        size = len(steps) * len(names) * (8 * len({*stored, *wanted}) + 1)
        query.spend(size, f"{len(names):,} tensors at {len(steps):,} steps")
        # Filled step by step, so each step's values lie together; handed out transposed.
        values = {column: np.full((len(steps), len(names)), np.nan) for column in stored}
        present = np.zeros((len(steps), len(names)), bool)
        rows = _Rows(query, [Key(name, kind) for name in names])
        for at, parts in enumerate(scalars):
            if kind in PER_EXAMPLE_KINDS and parts and parts[0][0] is not parts[-1][0]:
                merged, present[at] = rows.merged(parts)
                for column in stored:
                    values[column][at] = merged[column]
            else:
                rows.fill(parts, values, present, at)
    if "norm" in wanted:
        finite = values["count"] - values["nan"]
        finite -= values["inf"]
        with np.errstate(all="ignore"):  # In place: these can be large.
            norm = np.hypot(values["mean"], values["std"])
            norm *= np.sqrt(finite, out=finite)
        norm[finite == 0] = 0.0
        values["norm"] = norm
    columns_by_name = {column: values[column].T for column in wanted}
    return Table(names, np.asarray(steps, np.int64), present.T, columns_by_name)


def stats_at(query: Query, key: Key, parts: Parts) -> Stats | None:
    """Workers hold different examples but the same weights, so only per-example kinds merge."""
    by_worker: dict[int, Stats] = {}
    for stream, place in parts:
        number = stream.ids(query).get(key)
        if number is None or (record := query.scalars(place)) is None:
            continue
        if stats := record.stats(number):
            by_worker[stream.worker] = stats
    found = list(by_worker.values())
    if len(found) > 1 and key.kind in PER_EXAMPLE_KINDS:
        return merge_stats(found)
    return found[0] if found else None


def metrics_at(query: Query, parts: Parts) -> dict[str, float]:
    """Each worker logs its share of a loss, so those add up. The rest are the lowest worker's."""
    by_worker: dict[int, dict[str, float]] = {}
    for stream, place in parts:
        if record := query.scalars(place):
            by_worker.setdefault(stream.worker, {}).update(record.metrics)
    metrics, *others = by_worker.values() or [{}]
    for own in others:
        for name, value in own.items():
            if name not in metrics:
                metrics[name] = value
            elif _LOSS.fullmatch(name):
                metrics[name] += value
    return metrics


class _Rows:
    """Copies the statistics of `keys` out of records."""

    def __init__(self, query: Query, keys: Sequence[Key]) -> None:
        self._query = query
        self._keys = keys
        self._placements: dict[object, _Placement] = {}

    def fill(self, parts: Parts, values: Mapping[str, Array], present: Array, at: int) -> None:
        if len(parts) > 1:  # The lowest worker and the latest record are written last, and so win.
            parts = sorted(parts, key=lambda part: -part[0].worker)
        for stream, place in parts:
            if (record := self._query.scalars(place)) is None:
                continue
            if stream not in self._placements:
                ids = stream.ids(self._query)
                self._placements[stream] = _Placement([ids.get(key, -1) for key in self._keys])
                self._query.spend(self._placements[stream].memory, "so many attempts")
            source, target = self._placements[stream].of(record.columns["id"])
            if len(source):
                present[at][target] = True
                for column, array in values.items():
                    array[at][target] = record.columns[column].take(source)

    def merged(self, parts: Parts) -> tuple[Mapping[str, Array], Array]:
        """All workers' statistics together, and which keys have any."""
        streams = list(dict.fromkeys(stream for stream, _ in parts))
        shape = (len(streams), len(self._keys))
        values = {column: np.full(shape, np.nan) for column in COLUMNS}
        present = np.zeros(shape, bool)
        for at, stream in enumerate(streams):
            self.fill([part for part in parts if part[0] is stream], values, present, at)
        return merge_columns(values), np.logical_or.reduce(present)


class _Placement:
    """Which rows of a stream's records go to which rows of a table. Most steps agree on that."""

    def __init__(self, wanted_ids: Sequence[int]) -> None:
        # The last entry stays -1, for all higher ids.
        self._rows = np.full(max(wanted_ids, default=0) + 2, -1, np.int32)
        self._rows[wanted_ids] = np.arange(len(wanted_ids))
        self._rows[-1] = -1
        self.memory = self._rows.nbytes + 16 * len(wanted_ids)
        self._last_ids: tuple[str, bytes] | None = None

    def of(self, ids: Array) -> tuple[Array, Array]:
        if (seen := (ids.dtype.char, ids.tobytes())) != self._last_ids:
            self._last_ids = seen
            rows = self._rows.take(ids, mode="clip")
            self._source = (rows >= 0).nonzero()[0]
            self._target = rows.take(self._source).astype(np.intp)
        return self._source, self._target
