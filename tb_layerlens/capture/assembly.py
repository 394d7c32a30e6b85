"""Measures a captured step, and makes its record."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import private_keras, private_tf
from tb_layerlens.capture.before import read_all
from tb_layerlens.capture.layout import Layout, LossPart, NamedCall
from tb_layerlens.capture.naming import NamedWeight
from tb_layerlens.capture.observer import Capture
from tb_layerlens.capture.plan import Reading, WeightGradient
from tb_layerlens.capture.readings import Part, is_real, tensor_part, update_part
from tb_layerlens.options import Selection, selects
from tb_layerlens.records import measurement, names
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import NO_FLAGS, Absence, Array, Flag, Measurement, Task
from tb_layerlens.records.measuring import measure_all
from tb_layerlens.records.merging import merge
from tb_layerlens.records.names import Key
from tb_layerlens.records.step import StepRecord
from tb_layerlens.records.structure import Shape


class _Job(NamedTuple):
    series: Series
    parts: Sequence[Part]


@dataclass
class Assembly:
    """`examples` is None unless a snapshot is wanted."""

    capture: Capture
    layout: Layout
    layers: Selection
    on_device: bool
    examples: int | None
    helpers: Executor

    def __post_init__(self) -> None:
        self._absences: dict[Key, Absence] = {}
        self._snapshot: dict[Key, Array] = {}
        parts = [part for parts in self.layout.losses.values() for part in parts]
        checks = (p.values.array(p.loss.all_finite) for p in parts if p.loss.all_finite is not None)
        self._skipped = NO_FLAGS if all(checks) else Flag.STEP_SKIPPED

    def record(self, step: int, returned: object) -> StepRecord:
        jobs = [*self._activation_jobs(), *self._weight_jobs()]
        found = self._flagged(_run(jobs, self.helpers))
        return StepRecord(
            step, found, self._metrics(returned), absences=self._absences, snapshot=self._snapshot
        )

    def _activation_jobs(self) -> Iterator[_Job]:
        for call in self.layout.calls:
            if selects(self.layers, call.layer.name):
                for position, name in enumerate(call.output_names):
                    outputs = [part.call.outputs[position] for part in call.parts]
                    for kind, readings in (
                        (names.ACTIVATION, [output.activation for output in outputs]),
                        (names.ACTIVATION_GRADIENT, [output.gradient for output in outputs]),
                    ):
                        yield from self._reading_jobs(call, position, Key(name, kind), readings)
        called = {call.layer for call in self.layout.calls}
        for layer in self.layout.layers:
            if layer not in called and selects(self.layers, layer.name):
                why = measurement.NOT_CALLED
                around = layer.parent
                while around and not private_keras.loops_over_time(around.layer):
                    around = around.parent
                for kind in names.PER_EXAMPLE_KINDS:
                    self._absences[Key(layer.name, kind)] = (
                        measurement.INNER_GRAPH if around else why
                    )

    def _reading_jobs(
        self, call: NamedCall, position: int, key: Key, readings: Sequence[Reading | Absence | None]
    ) -> Iterator[_Job]:
        parts = [
            (p.values, r)
            for p, r in zip(call.parts, readings, strict=True)
            if isinstance(r, Reading)
        ]
        if not parts:
            if isinstance(readings[0], Absence):
                self._absences[key] = readings[0]
            return
        dtype = parts[0][1].dtype
        series = Series(*key, call.layer.name, call.output_shape(position), dtype)
        yield _Job(series, [values.part(one) for values, one in parts])
        if self.examples:
            arrays = [array for values, one in parts if (array := values.whole(one)) is not None]
            if arrays and arrays[0].ndim:
                rows = [array[: self.examples] for array in arrays]
                rows = [part for part in rows if part.shape[1:] == rows[0].shape[1:]]
                self._snapshot[key] = np.concatenate(rows)[: self.examples]
            elif arrays:
                self._snapshot[key] = arrays[0]

    def _weight_jobs(self) -> Iterator[_Job]:
        gradients: dict[int, list[list[tuple[WeightGradient, LossPart]]]] = defaultdict(list)
        for parts in self.layout.losses.values():
            for shares in zip(*(part.loss.gradients for part in parts), strict=True):
                found = gradients[id(shares[0].variable)]
                if shares[0].values is not None:
                    found.append(list(zip(shares, parts, strict=True)))
        befores = self.capture.before.values
        weights = [
            weight
            for weight in self.layout.weights
            if id(weight.variable) in befores and selects(self.layers, weight.layer_name)
        ]
        afters = read_all([weight.variable for weight in weights])
        for weight, after in zip(weights, afters, strict=True):
            before = befores[id(weight.variable)]
            if not is_real(before):
                self._absences[Key(weight.name, names.WEIGHT)] = measurement.NOT_NUMERIC
                continue
            shape, dtype = private_tf.eager_shape(before), before.dtype.name
            series = Series(weight.name, names.WEIGHT, weight.layer_name, shape, dtype)
            yield _Job(series, [tensor_part(before, self.on_device)])
            if self.examples is not None:
                self._snapshot[series.key] = private_tf.view(before)
            yield from self._gradient_jobs(weight, series, gradients.get(id(weight.variable)))
            update = update_part(before, after, self.on_device)
            yield _Job(Series(weight.name, names.UPDATE, series.layer, shape, dtype), [update])

    def _gradient_jobs(
        self,
        weight: NamedWeight,
        series: Series,
        losses: Sequence[Sequence[tuple[WeightGradient, LossPart]]] | None,
    ) -> Iterator[_Job]:
        if not losses:
            why = weight.why_no_gradient
            if losses is not None and why == measurement.NOT_REQUESTED:
                why = measurement.DISCONNECTED
            self._absences[Key(weight.name, names.WEIGHT_GRADIENT)] = why
        for count, shares in enumerate(losses or (), 1):
            tensor, flags, zeros = self._whole_gradient(shares, series.shape)
            name = names.call_name(weight.name, count)
            yield _Job(
                Series(name, names.WEIGHT_GRADIENT, series.layer, series.shape, series.dtype),
                [tensor_part(tensor, self.on_device, flags, zeros)],
            )

    def _whole_gradient(
        self, shares: Sequence[tuple[WeightGradient, LossPart]], shape: Shape
    ) -> tuple[Any, Flag, int]:
        """The sum over replicas, unscaled. Of a sparse one: its rows, and the zeros left out."""
        first, (loss, values) = shares[0]
        strategy, flags, zeros = self.capture.plan.strategy, NO_FLAGS, 0
        if first.is_summed:
            shares = shares[:1]
        elif strategy and private_tf.worker_of(strategy)[1] > 1:
            flags = Flag.PARTIAL
        tensors = [p.values.tensor(g.values) for g, p in shares if g.values is not None]
        if first.rows is None:
            whole = tensors[0] if len(tensors) == 1 else tf.add_n(tensors)
        else:
            rows = [p.values.tensor(g.rows) for g, p in shares if g.rows is not None]
            distinct, places = tf.unique(tf.concat(rows, 0))
            whole = tf.math.unsorted_segment_sum(tf.concat(tensors, 0), places, tf.size(distinct))
            flags |= Flag.SPARSE
            zeros = math.prod(size or 0 for size in shape) - math.prod(whole.shape)
        if loss.scale is not None:
            whole = whole if whole.dtype == tf.float64 else tf.cast(whole, tf.float32)
            whole /= tf.cast(values.tensor(loss.scale), whole.dtype)
        return whole, flags, zeros

    def _flagged(self, found: list[tuple[Series, Measurement]]) -> list[tuple[Series, Measurement]]:
        flags = dict.fromkeys(names.KINDS, self._skipped)
        flags[names.ACTIVATION] = flags[names.WEIGHT] = NO_FLAGS
        if not self._skipped and any(map(private_keras.accumulates, self.capture.plan.optimizers)):
            trained = {s.name for s, _ in found if s.kind == names.WEIGHT_GRADIENT}
            updates = (m.stats for s, m in found if s.kind == names.UPDATE and s.name in trained)
            if all(stats.zero == stats.count for stats in updates):
                flags[names.UPDATE] = Flag.ACCUMULATING
        return [
            (s, replace(m, stats=replace(m.stats, flags=m.stats.flags | flags[s.kind])))
            if flags[s.kind]
            else (s, m)
            for s, m in found
        ]

    def _metrics(self, returned: object) -> dict[str, float]:
        metrics = {
            name: sum(float(part.values.array(part.loss.value)) for part in parts)
            for name, parts in self.layout.losses.items()
        }
        for name, value in scalars_in(returned).items():
            metrics[f"returned_{name}" if name in metrics else name] = value
        if (rate := self.capture.before.learning_rate) is not None:
            metrics.setdefault("learning_rate", rate)
        for (loss, values), *_ in self.layout.losses.values():
            if loss.scale is not None:
                metrics.setdefault("loss_scale", float(values.array(loss.scale)))
        return metrics


def scalars_in(returned: object) -> dict[str, float]:
    """The single numbers in a dict that a step returned."""
    if not isinstance(returned, Mapping):
        return {}
    found: dict[str, float] = {}
    for name, value in returned.items():
        value = private_tf.view(value) if isinstance(value, tf.Tensor) else value
        if isinstance(value, Mapping):
            found |= scalars_in(value)
        elif isinstance(value, float | int) or (
            isinstance(value, np.ndarray | np.generic)
            and value.shape == ()
            and value.dtype.kind in "fiuV"
        ):
            found[str(name)] = float(value)
    return found


def _run(jobs: Sequence[_Job], helpers: Executor) -> list[tuple[Series, Measurement]]:
    tasks = [one for job in jobs for one in job.parts if isinstance(one, Task)]
    on_host = iter(measure_all(tasks, helpers))
    return [
        (series, merge([next(on_host) if isinstance(one, Task) else one for one in parts]))
        for series, parts in jobs
    ]
