"""Rows of numbers over steps: the heatmap, a tensor's statistics and the training curves.

A cell that stands for several steps or names keeps their lowest and highest value and all their
marks, so no spike and no NaN is lost.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.fingerprints import fingerprints
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import Key
from tb_layerlens.views.matching import match
from tb_layerlens.views.metrics import NON_FINITE, PRESENT, evaluate, metrics_of
from tb_layerlens.views.timeline import Fill, Timeline, Window, timeline

MAX_TRAINING_METRICS = 64
_FLOAT32 = np.finfo(np.float32)

Cells = Callable[[Sequence[int]], tuple[Array, Array]]
"""From steps to values and marks, each steps × names."""


def heatmap(
    data: RunData, kind: str, metric: str, window: Window, rows: int, other: RunData | None = None
) -> Timeline:
    """One metric of every tensor of a kind; with `other`, its size over that run's."""
    names = data.names(kind)
    partners = {} if other is None else match(data, other)
    if other is not None:
        names = [name for name in names if Key(name, kind) in partners]

    def cells(steps: Sequence[int]) -> tuple[Array, Array]:
        (values,), marks = evaluate(data, kind, [metric], names, steps)
        if other is None:
            return values, marks
        theirs = [partners[Key(name, kind)] for name in names]
        (their_values,), their_marks = evaluate(other, kind, [metric], theirs, steps)
        with np.errstate(all="ignore"):
            ratio = np.where(values == their_values, 1.0, abs(values / their_values))
        return ratio, (marks | their_marks) * (marks & their_marks & PRESENT)

    head = {
        "kind": kind,
        "metric": metric,
        "ratio": other is not None,
        "layers": [data.series[Key(name, kind)].layer for name in names],
    }
    theirs = None if other is None else _fingerprints_at(other, data.steps)
    return _grid(data, window, head, names, cells, rows, theirs)


def statistics(data: RunData, key: Key, window: Window) -> Timeline:
    """Every metric of one tensor."""
    metrics = metrics_of(key.kind)

    def cells(steps: Sequence[int]) -> tuple[Array, Array]:
        values, marks = evaluate(data, key.kind, metrics, [key.name], steps)
        return np.hstack(values), np.repeat(marks, len(metrics), axis=1)

    return _grid(data, window, key._asdict(), metrics, cells, len(metrics))


def training(data: RunData, window: Window) -> Timeline:
    """The loss, and whatever else training reported."""
    some_steps = data.steps[:: 1 + len(data.steps) // 32] + data.steps[-1:]
    names = sorted(data.metrics(some_steps), key=lambda name: (name != "loss", name))
    names = names[:MAX_TRAINING_METRICS]

    def cells(steps: Sequence[int]) -> tuple[Array, Array]:
        values = np.full((len(steps), len(names)), np.nan)
        marks = np.zeros(values.shape, np.uint8)
        for name, (logged_at, logged) in data.metrics(steps).items():
            if name in names:
                at = np.searchsorted(steps, logged_at), names.index(name)
                values[at] = np.where(np.isfinite(logged), logged, np.nan)
                marks[at] = np.where(np.isfinite(logged), PRESENT, PRESENT | NON_FINITE)
        return values, marks

    return _grid(data, window, {}, names, cells, MAX_TRAINING_METRICS)


def _grid(
    data: RunData,
    window: Window,
    head: Mapping[str, Any],
    names: Sequence[str],
    cells: Cells,
    rows: int,
    depends_on: Array | None = None,
) -> Timeline:
    per_row = max(1, -(-len(names) // rows))
    head = {**head, "names": names, "names_per_row": per_row}
    fill = _enveloping(cells, per_row)
    return timeline(data, window, head, fill, rows=len(names), depends_on=depends_on)


def _enveloping(cells: Cells, per_row: int) -> Fill:
    def fill(steps: Sequence[int], stride: int) -> dict[str, Array]:
        values, marks = cells(steps)
        values = _narrowed(values)
        if stride == per_row == 1:
            return {"low": values, "marks": marks}
        return {
            "low": _merged(np.fmin, _merged(np.fmin, values, stride).T, per_row).T,
            "high": _merged(np.fmax, _merged(np.fmax, values, stride).T, per_row).T,
            "marks": _merged(np.bitwise_or, _merged(np.bitwise_or, marks, stride).T, per_row).T,
        }

    return fill


def _merged(merge: np.ufunc, array: Array, count: int) -> Array:
    """Every `count` rows as one. Several times faster than `reduceat` along the first axis."""
    if count == 1:
        return array
    merged = array[::count].copy()
    for offset in range(1, min(count, len(array))):
        rows = array[offset::count]
        merge(merged[: len(rows)], rows, out=merged[: len(rows)])
    return merged


def _narrowed(values: Array) -> Array:
    """As float32, unless that would turn a value into zero or infinity."""
    sizes = abs(values)
    beyond = (sizes > _FLOAT32.max) | ((sizes < _FLOAT32.tiny) & (sizes > 0))
    return values if beyond.any() else values.astype(np.float32)


def _fingerprints_at(data: RunData, steps: Sequence[int]) -> Array:
    known = dict(zip(data.steps, fingerprints(data).tolist(), strict=True))
    return np.array([known.get(step, 0) for step in steps], np.int64)
