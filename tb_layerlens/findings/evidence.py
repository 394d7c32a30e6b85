"""The numbers that the rules judge, read once and of bounded size."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from tb_layerlens.findings.architecture import Architecture
from tb_layerlens.findings.arrays import first, flagged, largest, median, where
from tb_layerlens.findings.progress import Progress
from tb_layerlens.findings.thresholds import Thresholds
from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.curves import LEARNING_RATE, Curve
from tb_layerlens.records.facts import WeightRole
from tb_layerlens.records.internals import Internals
from tb_layerlens.records.loop import Loop
from tb_layerlens.records.measurement import STATE, Array, Flag
from tb_layerlens.records.names import (
    ACTIVATION,
    ACTIVATION_GRADIENT,
    INPUT,
    TARGET,
    UPDATE,
    WEIGHT,
    WEIGHT_GRADIENT,
    Key,
)

_MOST_CELLS = 200_000
_MOST_STEPS = 2_000
_FEWEST_STEPS = 96
_KEPT_AT_EACH_END = 16
_RECENT_SHARE = 0.2
_FEWEST_RECENT = 5
_MOST_INTERNALS = 200
_MOST_CURVE_STEPS = 2**18
_PATIENCE_WHILE_RUNNING = 10
_TRAINED_SHARE = 0.7
_OF_FINE_TUNING = 0.05

_MOMENTS = ("count", "mean", "std")
_COLUMNS = {
    ACTIVATION: (*_MOMENTS, "zero", "min", "max", "example_spread"),
    ACTIVATION_GRADIENT: (*_MOMENTS, "zero", "min", "max", "flags"),
    WEIGHT: (*_MOMENTS, "min", "max"),
    WEIGHT_GRADIENT: (*_MOMENTS, "zero", "min", "max", "flags"),
    UPDATE: (*_MOMENTS, "zero", "flags"),
    INPUT: (*_MOMENTS, "min", "max"),
    TARGET: (*_MOMENTS, "zero"),
}


class Tensors:
    """Those of one kind. Each array is tensors × steps, with NaN where nothing was logged."""

    def __init__(self, data: RunData, kind: str, steps: Sequence[int]) -> None:
        self.series: Sequence[Series] = [s for s in data.series.values() if s.kind == kind]
        self.row = {series.name: at for at, series in enumerate(self.series)}
        self._table = data.table(kind, _COLUMNS[kind], list(self.row), steps)

    def __getitem__(self, column: str) -> Array:
        return self._table[column]

    @cached_property
    def rms(self) -> Array:
        """The typical size of a value."""
        rms: Array = np.hypot(self["mean"], self["std"])
        return rms

    @cached_property
    def norm(self) -> Array:
        norm: Array = self.rms * np.sqrt(self["count"])
        return norm

    @cached_property
    def zero_share(self) -> Array:
        share: Array = self["zero"] / self["count"]
        return share

    def aligned(self, values: Array, names: Sequence[str]) -> Array:
        """The rows of `values` for `names`, with NaN for names that are not here."""
        padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
        rows: Array = padded[np.array([self.row.get(name, -1) for name in names], np.int64)]
        return rows


class Evidence:
    """A run at those of its steps that are finite; of a large run, at a selection of them."""

    def __init__(
        self,
        data: RunData,
        limits: Thresholds,
        steps: Sequence[int],
        *,
        ends_badly: bool,
        nan_is_overflow: bool,
        nan_is_in_data: bool,
        is_running: bool,
    ) -> None:
        self.data = data
        self.limits = limits
        self.ends_badly = ends_badly
        """Whether a NaN followed, so that the end of `steps` is not the end of the run."""
        self.nan_is_overflow = nan_is_overflow
        self.nan_is_in_data = nan_is_in_data
        self.is_running = is_running
        """Whether training goes on, so that the model may yet outgrow a slow start."""
        start = bisect.bisect_left(steps, max(data.starts, default=0))
        kept = _thinned(steps, _MOST_CELLS // max(1, len(data.series)))
        self._steps = sorted({*kept, *steps[max(start - 2, 0) : start + _KEPT_AT_EACH_END]})
        self.steps: Array = np.array(self._steps, np.int64)
        self.span = self._steps[-1] - self._steps[0] + 1
        late = int(np.searchsorted(self.steps, self._steps[-1] - _RECENT_SHARE * self.span))
        self.recent = slice(
            min(late, max(len(self.steps) - _FEWEST_RECENT, len(self.steps) // 2)), None
        )
        """The end of the run: a fault counts if it is still there."""
        self._tensors: dict[str, Tensors] = {}

    def __getitem__(self, kind: str) -> Tensors:
        if kind not in self._tensors:
            self._tensors[kind] = Tensors(self.data, kind, self._steps)
        return self._tensors[kind]

    def step(self, at: int) -> int:
        return self._steps[at]

    def lately(self, values: Array) -> Array:
        """The typical value of each row at the end of the run."""
        return median(values[..., self.recent])

    def may_be_activation(self, series: Series) -> bool:
        """For an output of an unknown function: not a mask or a code, nor a whole block's."""
        if not self.model.traced:
            return True
        graded = series.name in self[ACTIVATION_GRADIENT].row
        return (
            graded and series.layer not in self.model.holders and self.model.is_learned(series.name)
        )

    @cached_property
    def model(self) -> Architecture:
        return Architecture(self.data)

    @cached_property
    def metrics(self) -> Mapping[str, Array]:
        """At `steps`."""
        aligned = {}
        for name, (steps, values) in self.data.metrics(self._steps).items():
            aligned[name] = np.full(len(self.steps), np.nan)
            aligned[name][np.searchsorted(self.steps, steps)] = values
        return aligned

    @cached_property
    def curves(self) -> Mapping[str, Curve]:
        """Of a very long run, only the last stretch has every step."""
        return self.data.some_curves(self._steps, self._steps[-1] - _MOST_CURVE_STEPS)

    @cached_property
    def internals(self) -> Mapping[int, Internals]:
        return self.data.internals(_thinned(self._steps, _MOST_INTERNALS))

    @cached_property
    def is_pytorch(self) -> bool:
        """Without Keras."""
        return self.data.structure.framework == "torch"

    @cached_property
    def loops(self) -> Mapping[int, Loop]:
        return self.data.loops(self._steps)

    def last_steps_with(self, mistake: Callable[[Loop], bool]) -> list[int]:
        """The unbroken stretch of `steps`, up to the end, in which the loop made it."""
        lacking = (
            at for at, step in enumerate(self._steps) if not mistake(self.loops.get(step, Loop()))
        )
        return self._steps[max(lacking, default=-1) + 1 :]

    @cached_property
    def learning_rate(self) -> Array:
        """At `steps`. An optimizer that only holds others states a rate of 0, which is left out."""
        rates = self.metrics.get(LEARNING_RATE, np.full(len(self.steps), np.nan))
        is_dummy = not largest(rates) > 0 and largest(largest(self[UPDATE].rms)) > 0
        return np.full(len(self.steps), np.nan) if is_dummy else rates

    @cached_property
    def updates_follow_gradients(self) -> bool:
        """Whether the first update was the rate times the gradient, as with SGD and unlike Adam."""
        at = bisect.bisect_left(self._steps[:-1], max(self.data.starts, default=0))
        factors = self.updates[:, at] / self.weight_gradients[:, at]
        is_clipped = largest(factors) < self.learning_rate[at] / 2
        return bool(largest(factors) < 1.2 * median(factors) and not is_clipped)

    @cached_property
    def progress(self) -> Progress:
        patience = self.limits.patience * (_PATIENCE_WHILE_RUNNING if self.is_running else 1)
        start = self.data.starts.get(self._steps[0])
        earlier = start.earlier_loss if start else None
        return Progress.of(self.steps, self.metrics, self.recent, patience, earlier)

    @cached_property
    def weight_names(self) -> list[str]:
        return list(self[WEIGHT].row)

    @cached_property
    def weight_gradients(self) -> Array:
        """The typical size of each weight's gradient."""
        gradients = self[WEIGHT_GRADIENT]
        return gradients.aligned(gradients.rms, self.weight_names)

    @cached_property
    def updates(self) -> Array:
        """The typical size of each weight's update, at the steps that were meant to apply one."""
        updates, weights = self[UPDATE], self[WEIGHT]
        sizes = updates.aligned(updates.rms, self.weight_names)
        idle = Flag.STEP_SKIPPED | Flag.ACCUMULATING
        sizes[
            :, flagged(updates["flags"], idle) | flagged(self[WEIGHT_GRADIENT]["flags"], idle)
        ] = np.nan
        # A weight that moved between logged steps, but not in them, is updated every nth step.
        still = sizes == 0
        moved = np.abs(np.diff(weights["mean"])) + np.abs(np.diff(weights["std"])) > 0
        sizes[still & (still[:, :-1] & moved).any(axis=1, keepdims=True)] = np.nan
        return sizes

    @cached_property
    def update_ratios(self) -> Array:
        """Each kernel's update over its own size; NaN for other weights."""
        ratios: Array = self.updates / self[WEIGHT].rms
        ratios[~self.is_kernel] = np.nan
        ratios[np.isinf(ratios)] = np.nan
        return ratios

    def update_of(self, weight: int) -> Series:
        updates = self[UPDATE]
        return updates.series[updates.row[self.weight_names[weight]]]

    @cached_property
    def is_kernel(self) -> Array:
        """For each weight, whether it is a kernel or an embedding: others move by other laws."""
        return np.array([series.is_matrix for series in self[WEIGHT].series], bool)

    @cached_property
    def starts_untrained(self) -> bool:
        """Whether a trained bias or scale begins at one constant; true if there is none."""
        weights = self[WEIGHT]
        trained = ~np.isnan(largest(self.weight_gradients))
        constant = (first(weights["std"]) == 0) & (first(weights["count"]) > 1)
        # A bias that has no gradient by construction stays constant in a trained model too.
        moves = largest(weights["std"]) > 0
        vectors = trained & ~self.is_kernel
        is_fresh = constant | (first(weights.rms) == 0) | self._has_pytorchs_first_values
        return bool((vectors & constant & moves).any() or is_fresh[vectors].all())

    @cached_property
    def has_trained_base(self) -> bool:
        """Whether most of the model came trained, be it frozen or under a new head."""
        known = [one for own in self._came_trained.values() for one in own]
        return not self.starts_untrained or sum(known) > _TRAINED_SHARE * len(known)

    @property
    def gentleness(self) -> float:
        """The size of a usual update, next to that in a model that is trained from scratch."""
        return _OF_FINE_TUNING if self.has_trained_base else 1.0

    def came_trained(self, output: str) -> bool:
        """Whether the layer behind it did, or for one without weights those that feed it."""
        layer_of, known = self.model.layer_of, self._came_trained
        names = (
            [output] if layer_of.get(output, output) in known else self.model.before.get(output, ())
        )
        own = [one for name in names for one in known.get(layer_of.get(name, name), ())]
        return not self.starts_untrained or (self.has_trained_base and all(own))

    @cached_property
    def _came_trained(self) -> Mapping[str, Sequence[bool]]:
        """By layer, for each bias and scale: whether it began as no initializer leaves it."""
        weights, absences = self[WEIGHT], self.data.absences
        low, high = first(weights["min"]), first(weights["max"])
        # The bias of an LSTM starts with ones for its forget gate.
        is_fresh = (low == high) | ((low == 0) & (high == 1)) | self._has_pytorchs_first_values
        found = defaultdict(list)
        for row in where(~self.is_kernel & (first(weights["count"]) > 1)):
            series = weights.series[row]
            why = absences.get(Key(series.name, WEIGHT_GRADIENT))
            if not (why and why.code == STATE.code):
                found[series.layer].append(not is_fresh[row])
        return dict(found)

    @cached_property
    def _has_pytorchs_first_values(self) -> Array:
        """For each weight: PyTorch draws a bias from within ±1/√n, for n inputs or hidden units."""
        weights = self[WEIGHT]
        inputs: dict[str, float] = {}
        for one in weights.series if self.is_pytorch else ():
            if one.weight and one.weight.fan_in:
                inputs[one.layer] = min(one.weight.fan_in, inputs.get(one.layer, math.inf))
        bounds = np.array([inputs.get(one.layer, math.nan) ** -0.5 for one in weights.series])
        is_within: Array = np.maximum(first(weights["max"]), -first(weights["min"])) <= bounds
        return is_within

    @cached_property
    def opening_gates(self) -> frozenset[str]:
        """Layers that began with a weight of (nearly) zero on purpose, and are leaving it."""
        weights = self[WEIGHT]
        start, peak = first(weights.rms), largest(weights.rms)
        # It is on purpose if the rest of the model lets a gradient reach that weight.
        opening = (start < 1e-3) & ((peak > 2 * start) | (start == 0))
        opening &= first(self.weight_gradients) > 1e-9
        return frozenset(
            series.layer
            for series, gate in zip(weights.series, opening, strict=True)
            if gate and not (series.weight and series.weight.role is WeightRole.BIAS)
        )

    def is_behind_a_gate(self, layer: str) -> bool:
        """Whether its gradient has to pass one of `opening_gates`."""
        return not self.opening_gates.isdisjoint(self.model.layers_around(layer, forward=True))


def _thinned(steps: Sequence[int], most: int) -> list[int]:
    most = min(max(most, _FEWEST_STEPS), _MOST_STEPS)
    if len(steps) <= most:
        return list(steps)
    ends = _KEPT_AT_EACH_END
    # A power of two, so that a growing run is judged at mostly the same steps, which are cached.
    stride = 2 ** math.ceil(math.log2((len(steps) - 2 * ends) / (most - 2 * ends)))
    return [*steps[:ends], *steps[ends:-ends:stride], *steps[-ends:]]
