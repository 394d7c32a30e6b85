"""The measuring of one logged step, which gives its record."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from tb_layerlens.capture.data import DataPool
from tb_layerlens.capture.device.keeping import Summarized, estimated_update
from tb_layerlens.capture.device.placement import is_small, sampled_examples, size_of
from tb_layerlens.capture.device.shortage import MeasuredOnHostError
from tb_layerlens.capture.device.transfer import Transfer
from tb_layerlens.capture.internals import batch_statistics, heads_of
from tb_layerlens.capture.observed import Measured, ObservedStep, Port, Slot, Tensor, loss_name
from tb_layerlens.capture.protocols import Arrays, Wanted
from tb_layerlens.capture.series import Location, Pooled, SeriesList, Summed, Whole
from tb_layerlens.records import curves, names
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.device import unpacking
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.internals import Internals
from tb_layerlens.records.measurement import NO_FLAGS, Array, Flag, Measurement, Summary, Task, Work
from tb_layerlens.records.measuring import measure_all
from tb_layerlens.records.merging import merge
from tb_layerlens.records.names import Key
from tb_layerlens.records.packed import Packed, flagged, pack, rows_of, unpack
from tb_layerlens.records.step import Measurements, StepRecord
from tb_layerlens.records.structure import Shape

_Part = Measurement | Measured | Work
"""One replica's tensor: measured already, or still to be measured on the host."""
_Job = Task | list[_Part]
"""A list holds the parts that are merged into one measurement."""


class StepValues:
    """The tensors of a logged step, with the weights before and after it."""

    def __init__(self, observed: ObservedStep, listed: SeriesList, arrays: Arrays) -> None:
        self._observed = observed
        self._listed = listed
        self._arrays = arrays
        variables = [weight.variable for weight in listed.weights]
        self._befores = [observed.weights_before[id(variable)] for variable in variables]
        self._tensors = [*observed.tensors, *self._befores, *arrays.read(variables, copy=False)]
        self._data = listed.data.found_in(observed)
        self._transfer = Transfer(arrays)
        self._queued: list[Any] = []
        """What is to cross from the device."""
        self._wanted: list[Wanted] = []
        self._summaries: list[Any] = []
        self._first_examples: dict[int, Any] = {}
        self._uses_device = arrays.has_devices
        self.fallback: MeasuredOnHostError | None = None
        """Why the host did the device's work."""

    def record(
        self, step: int, examples: int | None, helpers: Executor, with_weights: bool = False
    ) -> StepRecord:
        """`examples` is None unless a snapshot is wanted. `with_weights` is about that too."""
        try:
            data, jobs = self._jobs(bool(examples))
        except Exception as error:
            if not self._uses_device:
                raise
            self.fallback = MeasuredOnHostError(error, self._arrays)
        if self.fallback:  # Only here has the error let go of what was made so far.
            self._uses_device, self._queued, self._first_examples = False, [], {}
            self._wanted, self._summaries = [], []
            data, jobs = self._jobs(bool(examples))
        self._observed.read_numbers(self._transfer.array)
        found = _run([*data, *jobs], helpers)
        of_layers = self._flagged(found[len(data) :])
        return StepRecord(
            step,
            Measurements(self._series(), [*found[: len(data)], *of_layers]),
            self._metrics() | self._gradient_metrics(of_layers),
            absences=self._listed.absences,
            snapshot={} if examples is None else self._snapshot(examples, with_weights),
        )

    def add_data_to(self, pool: DataPool) -> None:
        firsts = {
            key: [self._transfer.array(self._first_examples.get(id(own[0]), own[0]))]
            for key, own in self._data.items()
        }
        pool.add(self._listed.data, firsts, self.array, self._observed.losses)

    def internals(self, with_normalization: bool) -> Internals:
        listed = self._listed

        def before_and_after(weight: str) -> tuple[Array, Array]:
            place = listed.weight_places[weight]
            return self.array(place), self.array(place + len(listed.weights))

        def is_whole(weight: str) -> bool:
            return not isinstance(self._tensors[listed.weight_places[weight]], Summarized)

        layers = listed.normalizations if with_normalization else []
        layers = [one for one in layers if all(map(is_whole, one.weights))]
        return Internals(
            {name: heads_of(self.array(slot)) for name, slot in listed.attention.items()},
            {n.layer: found for n in layers if (found := batch_statistics(n, before_and_after))},
        )

    def _series(self) -> list[Series]:
        known, keys = self._listed.with_data, tuple(self._data)
        if keys not in known:
            data = [
                Series(*key, key.name, shape, dtype, Axes(0 if shape else None, unit))
                for key, own in self._data.items()
                for first, dtype, _ in [self._arrays.describe(own[0])]
                for shape in [(sum(one.shape[0] for one in own), *first[1:]) if first else ()]
                for unit in [
                    self._listed.data.unit_axes.get(key.name, -1) if len(shape) > 1 else None
                ]
            ]
            known[keys] = [*data, *self._listed.series]
        return known[keys]

    def _gradient_metrics(self, found: Sequence[Packed]) -> dict[str, float]:
        rows = rows_of([found[at] for at in self._listed.gradient_places])
        if not len(rows):
            return {}
        with np.errstate(all="ignore"):
            norms = np.sqrt(rows["count"]) * np.hypot(rows["mean"], rows["std"])
        whole = math.inf if rows["inf"].any() else math.hypot(*norms)
        metrics = {curves.GRADIENT_NORM: math.nan if rows["nan"].any() else whole}
        if self._listed.clipping and not self._listed.accumulates:
            kind, limit = self._listed.clipping
            peak = np.maximum(rows["max"], -rows["min"]).max()
            size = {"global_norm": whole, "norm": norms.max(), "value": peak}[kind]
            metrics[curves.CLIPPED] = float(size > limit)
        return metrics

    def array(self, place: int) -> Array:
        return self._transfer.array(self._tensors[place])

    def whole_gradient(self, gradient: Summed) -> Any:
        """The sum over replicas, unscaled. Of a sparse one, only the rows that it has."""
        shares, scale = gradient.shares, gradient.loss.scale
        return self._arrays.add_up(
            [self._tensors[one.values] for one in shares if one.values is not None],
            [self._tensors[one.rows] for one in shares if one.rows is not None],
            None if scale is None else self._tensors[scale],
        )

    def _jobs(self, with_examples: bool) -> tuple[list[_Job], list[_Job]]:
        """Those of the data and of the layers. A device gets all its work before we wait for it."""
        data = [[self._batch(one) for one in own] for own in self._data.values()]
        if not self._arrays.has_devices:
            return [[part() for part in own] for own in data], self._host_jobs()
        later = list(map(self._parts, self._listed.locations))
        self._summarize()
        if self._uses_device:
            self._transfer.fetch(self._crossing(with_examples))
        jobs = [[part() for part in own] for own in (*data, *later)]
        return [*jobs[: len(data)]], [*jobs[len(data) :]]

    def _host_jobs(self) -> list[_Job]:
        to_numpy, tensors = self._arrays.to_numpy, self._tensors
        arrays: dict[int | None, Array] = {at: to_numpy(tensors[at]) for at in self._listed.places}
        return [
            Task(arrays[one.place], one.unit_axis, None, 0, one.flags, arrays.get(one.minus))
            if type(one) is Whole
            else [part() for part in self._parts(one)]
            for one in self._listed.locations
        ]

    def _crossing(self, with_examples: bool) -> Iterator[Any]:
        observed, shares = self._observed, (pooled.shares for _, pooled in self._listed.outputs)
        # Those that are measured as they are, or as a summary, have been queued.
        unwanted: set[int | None] = set(self._listed.places)
        unwanted |= set() if with_examples else {one.examples for own in shares for _, one in own}
        unwanted -= {term.predictions for term in self._listed.data.terms}
        for at, tensor in enumerate(observed.tensors):
            if at not in unwanted and id(tensor) not in self._first_examples:
                yield tensor
        yield from (*self._queued, *self._summaries)
        yield from observed.unread.tensors() if observed.unread else ()

    def _batch(self, tensor: Any) -> Callable[[], _Part]:
        if self._is_reduced(tensor):
            first = self._first_examples[id(tensor)] = tensor[: sampled_examples(tensor.shape)]
            self._queued.append(first)
        return self._whole(tensor)

    def _parts(self, location: Location) -> list[Callable[[], _Part]]:
        """Each is called once the transfer is done."""
        if isinstance(location, Pooled):
            return [self._share(*share, location.unit_axis) for share in location.shares]
        if isinstance(location, Whole):
            minus = None if location.minus is None else self._tensors[location.minus]
            tensor = self._tensors[location.place]
            return [self._whole(tensor, location.unit_axis, None, 0, location.flags, minus)]
        first, zeros = location.shares[0], 0
        if first.is_summary:
            return [lambda: self._opened(first.values or 0, first.flags, 0, location.loss.scale)]
        whole, flags = self.whole_gradient(location), first.flags
        if first.rows is not None:
            flags |= Flag.SPARSE
            zeros = location.size - size_of(self._arrays.describe(whole).shape)
        part = self._whole(whole, None, None, zeros, flags)
        if whole is not self._tensors[first.values or 0]:  # The sums must not pile up.
            self._summarize()
        return [part]

    def _whole(
        self,
        tensor: Any,
        unit_axis: int | None = None,
        mask: Any = None,
        zeros: int = 0,
        flags: Flag = NO_FLAGS,
        minus: Any = None,
    ) -> Callable[[], _Part]:
        """The arguments are those of a `Task`, as tensors."""
        array = self._transfer.array
        if isinstance(tensor, Summarized):
            summary = self._queue(tensor.summary)
            return lambda: unpacking.opened(array(summary), flags, zeros)
        if isinstance(minus, Summarized):
            before, at = self._queue(minus.summary), self._want(Wanted(tensor))
            return lambda: estimated_update(array(before), array(self._summaries[at]))
        if self._is_reduced(tensor) and (minus is None or self._arrays.device_of(minus)):
            at = self._want(Wanted(tensor, unit_axis, mask, minus))
            return lambda: unpacking.opened(array(self._summaries[at]), flags, zeros)
        self._queued += (one for one in (tensor, mask, minus) if one is not None)
        return lambda: Task(
            array(tensor),
            unit_axis,
            None if mask is None else array(mask).astype(bool, copy=False),
            zeros,
            flags,
            None if minus is None else array(minus),
        )

    def _want(self, wanted: Wanted) -> int:
        """The place that it will have among the summaries."""
        self._wanted.append(wanted)
        return len(self._summaries) + len(self._wanted) - 1

    def _summarize(self) -> None:
        wanted, self._wanted = self._wanted, []
        self._summaries += self._arrays.summarize_all(wanted) if wanted else []

    def _is_reduced(self, tensor: Any) -> bool:
        is_large = self._uses_device and not is_small(tensor.shape)
        return is_large and bool(self._arrays.device_of(tensor))

    def _queue(self, summary: Any) -> Any:
        self._queued.append(summary)
        return summary

    def _opened(self, summary: int, flags: Flag, zeros: int, scale: Slot | None) -> _Part:
        if isinstance(found := self._tensors[summary], Measured):
            return Measured(flagged(found.packed, flags)) if flags else found
        divisor = 1.0 if scale is None else float(self.array(scale))
        return unpacking.opened(self.array(summary), flags, zeros, divisor)

    def _share(self, port: Port, tensor: Tensor, unit_axis: int | None) -> Callable[[], _Part]:
        values, is_sparse = self._tensors[tensor.values], tensor.flags & Flag.SPARSE

        def summarized() -> _Part:
            stored = unpacking.count_in(self.array(tensor.values)) if is_sparse else 0
            zeros = size_of(self._shape(port)) - stored if is_sparse else 0
            return self._opened(tensor.values, tensor.flags, zeros, tensor.scale)

        if tensor.examples is not None:
            return summarized
        zeros = size_of(self._shape(port)) - size_of(values.shape) if is_sparse else 0
        mask = None if tensor.mask is None else self._tensors[tensor.mask]
        if mask is not None and tuple(mask.shape) != tuple(values.shape[: len(mask.shape)]):
            mask = None
        return self._whole(values, unit_axis, mask, zeros, tensor.flags)

    def _shape(self, port: Port) -> Shape:
        return (
            tuple(self.array(port.shape).tolist()) if isinstance(port.shape, Slot) else port.shape
        )

    def _flagged(self, found: list[Packed]) -> list[Packed]:
        checks = (loss.all_finite for own in self._listed.losses.values() for loss in own)
        if not all(self.array(check) for check in checks if check is not None):
            flag = Flag.STEP_SKIPPED
            kinds = {names.ACTIVATION_GRADIENT, names.WEIGHT_GRADIENT, names.UPDATE}
        elif self._listed.accumulates and self._left_weights_alone(found):
            flag, kinds = Flag.ACCUMULATING, {names.UPDATE}
        else:
            return found
        pairs = zip(self._listed.series, found, strict=True)
        return [flagged(packed, flag) if one.kind in kinds else packed for one, packed in pairs]

    def _left_weights_alone(self, found: Sequence[Packed]) -> bool:
        series, rows = self._listed.series, rows_of(found)
        trained = {one.name for one in series if one.kind == names.WEIGHT_GRADIENT}
        updates = rows[[one.kind == names.UPDATE and one.name in trained for one in series]]
        return bool((updates["zero"] == updates["count"]).all())

    def _snapshot(self, examples: int, with_weights: bool) -> dict[Key, Array]:
        snapshot = {}
        for key, pooled in self._listed.outputs if examples else ():
            arrays = [
                self._examples(tensor)
                for port, tensor in pooled.shares
                if not tensor.flags & Flag.SPARSE and None not in self._shape(port)
                if tensor.examples is None or _has_values(self._tensors[tensor.examples])
            ]
            axes = pooled.shares[0][0].axes
            if arrays and axes and axes.batch is not None and axes.fit(arrays[0].ndim):
                rows = [axes.first_examples(one, examples) for one in arrays]
                with contextlib.suppress(ValueError):  # Replicas may differ in length.
                    rows = [np.concatenate(rows, axes.batch)]
                snapshot[key] = rows[0]
            elif arrays:
                snapshot[key] = arrays[0]
        for weight, before in zip(self._listed.weights, self._befores, strict=True):
            if with_weights and not (isinstance(before, Summarized) or weight.own.is_sharded):
                snapshot[Key(weight.name, names.WEIGHT)] = self._transfer.array(before)
        return snapshot

    def _examples(self, tensor: Tensor) -> Array:
        array = self.array(tensor.values if tensor.examples is None else tensor.examples)
        if tensor.scale is None:
            return array
        with np.errstate(all="ignore"):
            return np.asarray(array.astype(tensor.dtype) / float(self.array(tensor.scale)))

    def _metrics(self) -> dict[str, float]:
        observed, losses = self._observed, self._listed.losses
        metrics = {loss_name(at): loss for at, loss in enumerate(observed.losses)}
        for name, value in observed.returned.items():
            metrics[f"returned_{name}" if name in metrics else name] = value
        if observed.learning_rate is not None:
            metrics.setdefault("learning_rate", observed.learning_rate)
        for loss, *_ in losses.values():
            if loss.scale is not None:
                metrics.setdefault("loss_scale", float(self.array(loss.scale)))
        return metrics


def _has_values(examples: Any) -> bool:
    return examples is not None and 0 not in tuple(examples.shape)


def _run(jobs: Sequence[_Job], helpers: Executor) -> list[Packed]:
    tasks = [job for job in jobs if isinstance(job, Task)]
    shares = (part for job in jobs if isinstance(job, list) for part in job)
    found = measure_all([*tasks, *(p for p in shares if isinstance(p, (Task, Summary)))], helpers)
    wholes, parts = iter(found), iter(found[len(tasks) :])

    def packed(part: Measured | Work) -> Packed:
        return part.packed if isinstance(part, Measured) else next(parts)

    def merged(job: list[_Part]) -> Packed:
        if len(job) == 1 and not isinstance(job[0], Measurement):
            return packed(job[0])
        return pack(merge([p if isinstance(p, Measurement) else unpack(packed(p)) for p in job]))

    return [next(wholes) if isinstance(job, Task) else merged(job) for job in jobs]
