"""Measures a captured step, and makes its record."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import private_keras, private_tf
from tb_layerlens.capture.agenda import Agenda, Gradient, Readings, Source, Tensor
from tb_layerlens.capture.before import read_all
from tb_layerlens.capture.observer import Capture
from tb_layerlens.capture.readings import Part, Values, tensor_part, update_part
from tb_layerlens.records import names
from tb_layerlens.records.measurement import NO_FLAGS, Array, Flag, Task
from tb_layerlens.records.measuring import measure_all
from tb_layerlens.records.merging import merge
from tb_layerlens.records.names import Key
from tb_layerlens.records.packed import Packed, flagged, pack, rows_of, unpack
from tb_layerlens.records.step import Measurements, StepRecord

_Job = Task | list[Part]
"""A list holds the parts that are merged into one measurement."""


class Assembly:
    def __init__(self, capture: Capture, agenda: Agenda, on_device: bool) -> None:
        self._capture = capture
        self._agenda = agenda
        self._on_device = on_device
        variables = [weight.variable for weight in agenda.weights]
        self._befores = [capture.before.values[id(variable)] for variable in variables]
        self._tensors = [*capture.payload, *self._befores, *read_all(variables)]

    def record(
        self, step: int, returned: object, examples: int | None, helpers: Executor
    ) -> StepRecord:
        """`examples` is None unless a snapshot is wanted."""
        return StepRecord(
            step,
            Measurements(self._agenda.series, self._flagged(_run(self._jobs(), helpers))),
            self._metrics(returned),
            absences=self._agenda.absences,
            snapshot={} if examples is None else self._snapshot(examples),
        )

    def _values(self, offset: int) -> Values:
        return Values(self._capture.payload, offset)

    def _jobs(self) -> list[_Job]:
        if self._on_device:
            return list(map(self._parts, self._agenda.sources))
        arrays: dict[int | None, Array] = {
            place: private_tf.view(self._tensors[place]) for place in self._agenda.places
        }
        return [
            Task(arrays[one.place], one.unit_axis, None, 0, one.flags, arrays.get(one.minus))
            if type(one) is Tensor
            else self._parts(one)
            for one in self._agenda.sources
        ]

    def _parts(self, source: Source) -> list[Part]:
        if isinstance(source, Readings):
            return [self._values(offset).part(reading) for offset, reading in source.shares]
        if isinstance(source, Gradient):
            tensor, flags, zeros = self._whole_gradient(source)
            return [tensor_part(tensor, self._on_device, flags, zeros)]
        tensor = self._tensors[source.place]
        if source.minus is None:
            return [tensor_part(tensor, self._on_device)]
        return [update_part(self._tensors[source.minus], tensor, self._on_device)]

    def _whole_gradient(self, gradient: Gradient) -> tuple[Any, Flag, int]:
        """The sum over replicas, unscaled. Of a sparse one: its rows, and the zeros left out."""
        shares = [(one, self._values(part.offset)) for one, part in gradient.shares]
        (first, values), loss = shares[0], gradient.shares[0][1].loss
        strategy, flags, zeros = self._capture.plan.strategy, NO_FLAGS, 0
        if first.is_summed:
            shares = shares[:1]
        elif strategy and private_tf.worker_of(strategy)[1] > 1:
            flags = Flag.PARTIAL
        tensors = [own.tensor(one.values) for one, own in shares if one.values is not None]
        if first.rows is None:
            whole = tensors[0] if len(tensors) == 1 else tf.add_n(tensors)
        else:
            rows = [own.tensor(one.rows) for one, own in shares if one.rows is not None]
            distinct, places = tf.unique(tf.concat(rows, 0))
            whole = tf.math.unsorted_segment_sum(tf.concat(tensors, 0), places, tf.size(distinct))
            flags |= Flag.SPARSE
            zeros = gradient.size - math.prod(whole.shape)
        if loss.scale is not None:
            whole = whole if whole.dtype == tf.float64 else tf.cast(whole, tf.float32)
            whole /= tf.cast(values.tensor(loss.scale), whole.dtype)
        return whole, flags, zeros

    def _flagged(self, found: list[Packed]) -> list[Packed]:
        series = self._agenda.series
        parts = [part for parts in self._agenda.losses.values() for part in parts]
        checks = [(offset, loss.all_finite) for offset, loss in parts]
        if not all(self._values(offset).array(at) for offset, at in checks if at is not None):
            flag, kinds = Flag.STEP_SKIPPED, set(names.KINDS) - {names.ACTIVATION, names.WEIGHT}
        elif self._only_accumulated(found):
            flag, kinds = Flag.ACCUMULATING, {names.UPDATE}
        else:
            return found
        pairs = zip(series, found, strict=True)
        return [flagged(packed, flag) if one.kind in kinds else packed for one, packed in pairs]

    def _only_accumulated(self, found: Sequence[Packed]) -> bool:
        if not any(map(private_keras.accumulates, self._capture.plan.optimizers)):
            return False
        series, rows = self._agenda.series, rows_of(found)
        trained = {one.name for one in series if one.kind == names.WEIGHT_GRADIENT}
        updates = rows[[one.kind == names.UPDATE and one.name in trained for one in series]]
        return bool((updates["zero"] == updates["count"]).all())

    def _snapshot(self, examples: int) -> dict[Key, Array]:
        snapshot = {}
        for key, (shares,) in self._agenda.outputs if examples else ():
            wholes = (self._values(offset).whole(reading) for offset, reading in shares)
            arrays = [array for array in wholes if array is not None]
            if arrays and arrays[0].ndim:
                rows = [one[:examples] for one in arrays if one.shape[1:] == arrays[0].shape[1:]]
                snapshot[key] = np.concatenate(rows)[:examples]
            elif arrays:
                snapshot[key] = arrays[0]
        for weight, before in zip(self._agenda.weights, self._befores, strict=True):
            snapshot[Key(weight.name, names.WEIGHT)] = private_tf.view(before)
        return snapshot

    def _metrics(self, returned: object) -> dict[str, float]:
        metrics = {
            name: sum(float(self._values(offset).array(loss.value)) for offset, loss in parts)
            for name, parts in self._agenda.losses.items()
        }
        for name, value in scalars_in(returned).items():
            metrics[f"returned_{name}" if name in metrics else name] = value
        if (rate := self._capture.before.learning_rate) is not None:
            metrics.setdefault("learning_rate", rate)
        for (offset, loss), *_ in self._agenda.losses.values():
            if loss.scale is not None:
                metrics.setdefault("loss_scale", float(self._values(offset).array(loss.scale)))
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


def _run(jobs: Sequence[_Job], helpers: Executor) -> list[Packed]:
    tasks = [job for job in jobs if isinstance(job, Task)]
    lists = [job for job in jobs if isinstance(job, list)]
    found = measure_all(
        [*tasks, *(p for job in lists for p in job if isinstance(p, Task))], helpers
    )
    wholes, parts = iter(found), iter(found[len(tasks) :])

    def merged(job: list[Part]) -> Packed:
        if len(job) == 1 and isinstance(job[0], Task):
            return next(parts)
        return pack(merge([unpack(next(parts)) if isinstance(p, Task) else p for p in job]))

    return [next(wholes) if isinstance(job, Task) else merged(job) for job in jobs]
