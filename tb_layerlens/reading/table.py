"""Statistics of many tensors at many steps, as dense arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tb_layerlens.reading.stream import Files, Place, Stream
from tb_layerlens.records.format import MAX_SERIES
from tb_layerlens.records.measurement import Array, Stats
from tb_layerlens.records.merging import merge_stats
from tb_layerlens.records.names import PER_EXAMPLE_KINDS, Key

Parts = Sequence[tuple[Stream, Place]]
"""The records of one topic at one step, in the order written."""

_NORM_NEEDS = ("count", "nan", "inf", "mean", "std")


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
    scalars: Mapping[int, Parts],
) -> Table:
    wanted = set(columns)
    stored = sorted(wanted - {"norm"} | set(_NORM_NEEDS if "norm" in wanted else ()))
    keys = [Key(name, kind) for name in names]
    # Filled step by step, so each step's values lie together; handed out transposed.
    values = {column: np.full((len(steps), len(names)), np.nan) for column in stored}
    present = np.zeros((len(steps), len(names)), bool)
    placements: dict[Stream, _Placement] = {}
    with Files() as files:
        for at, step in enumerate(steps):
            parts = scalars.get(step, ())
            if kind in PER_EXAMPLE_KINDS and len({stream for stream, _ in parts}) > 1:
                for row, key in enumerate(keys):
                    if stats := stats_at(files, key, parts):
                        present[at, row] = True
                        for column in stored:
                            values[column][at, row] = getattr(stats, column)
                continue
            # The lowest worker and the latest record are written last, and so win.
            for stream, place in sorted(parts, key=lambda part: -part[0].worker):
                if (record := files.scalars(place)) is None:
                    continue
                if stream not in placements:
                    placements[stream] = _Placement(stream, keys)
                source, target = placements[stream].of(record.columns["id"])
                present[at, target] = True
                for column in stored:
                    values[column][at, target] = record.columns[column].take(source)
    if "norm" in wanted:
        finite = values["count"] - values["nan"] - values["inf"]
        with np.errstate(all="ignore"):
            norm = np.sqrt(finite) * np.hypot(values["mean"], values["std"])
        values["norm"] = np.where(finite == 0, 0.0, norm)
    columns_by_name = {column: values[column].T for column in wanted}
    return Table(names, np.asarray(steps, np.int64), present.T, columns_by_name)


def stats_at(files: Files, key: Key, parts: Parts) -> Stats | None:
    """Workers hold different examples but the same weights, so only per-example kinds merge."""
    by_worker: dict[int, Stats] = {}
    for stream, place in parts:
        record = files.scalars(place) if key in stream.ids else None
        if record and (stats := record.stats(stream.ids[key])):
            by_worker[stream.worker] = stats
    found = list(by_worker.values())
    if len(found) > 1 and key.kind in PER_EXAMPLE_KINDS:
        return merge_stats(found)
    return found[0] if found else None


class _Placement:
    """Which rows of a stream's records go to which rows of a table."""

    def __init__(self, stream: Stream, keys: Sequence[Key]) -> None:
        self._rows = np.full(MAX_SERIES, -1, np.int32)
        for row, key in enumerate(keys):
            if key in stream.ids:
                self._rows[stream.ids[key]] = row
        self._last_ids: tuple[str, bytes] | None = None

    def of(self, ids: Array) -> tuple[Array, Array | slice]:
        if (seen := (ids.dtype.char, ids.tobytes())) != self._last_ids:
            self._last_ids = seen
            rows = self._rows[ids]
            self._source = np.flatnonzero(rows >= 0)
            target = rows[self._source]
            in_order = np.array_equal(target, np.arange(len(target)))
            self._target: Array | slice = slice(len(target)) if in_order else target
        return self._source, self._target
