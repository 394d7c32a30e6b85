"""Finds where, within one fully captured step, a NaN or infinity was made."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import private_tf
from tb_layerlens.capture.layout import Layout, NamedCall
from tb_layerlens.records import names, origin
from tb_layerlens.records.measurement import Flag, Stats
from tb_layerlens.records.names import Key
from tb_layerlens.records.origin import Origin
from tb_layerlens.records.step import StepRecord
from tb_layerlens.records.structure import Structure

_MOST_EXAMPLES = 100

Harmless = tuple[Key, str]
"""A tensor that held `NaN` or `Inf` while training was well, such as an attention mask."""


class BadInput(NamedTuple):
    name: str
    value: str
    examples: tuple[int, ...]


def bad_inputs(batch: Sequence[tuple[str, Any]]) -> list[BadInput]:
    found = []
    for name, tensor in batch:
        if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
            tensor = private_tf.view(tensor)
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fV" and tensor.size:
            bad = ~np.isfinite(tensor)
            if bad.any():
                rows = np.flatnonzero(bad.reshape(len(bad), -1).any(1)) if bad.ndim else ()
                value = "NaN" if np.isnan(tensor).any() else "Inf"
                found.append(BadInput(name, value, tuple(map(int, rows[:_MOST_EXAMPLES]))))
    return found


def non_finite(stats: Stats) -> list[str]:
    return [value for value, count in (("NaN", stats.nan), ("Inf", stats.inf)) if count]


class Locator:
    def __init__(
        self,
        record: StepRecord,
        layout: Layout,
        structure: Structure,
        harmless: Container[Harmless],
    ) -> None:
        self._step = record.step
        self._layout = layout
        self._losses = [record.metrics[name] for name in layout.losses]
        self._series = {series.key: series for series in record.measurements.series}
        self._bad = {
            series.key: values[0]
            for series, stats in record.measurements.non_finite
            if not stats.flags & Flag.STEP_SKIPPED
            and (values := [v for v in non_finite(stats) if (series.key, v) not in harmless])
        }
        self._harmless = harmless
        self._calls = {call.name: call for call in layout.calls}
        self._sources, self._targets = defaultdict(list), defaultdict(list)
        for edge in structure.edges:
            self._sources[edge.target].append(edge.source)
            self._targets[edge.source].append(edge.target)
        self._loss_nodes = [node.name for node in structure.nodes if node.role == "loss"]
        self._input_nodes = [node.name for node in structure.nodes if node.role == "input"]

    @property
    def did_harm(self) -> bool:
        return bool(self._bad_keys(names.UPDATE)) or not all(map(math.isfinite, self._losses))

    def old_damage(self) -> Origin | None:
        """A weight that was not finite when the step began."""
        keys = self._bad_keys(names.WEIGHT)
        return self._at(origin.WEIGHTS, keys[0]) if keys else None

    def find(self, inputs: Sequence[BadInput]) -> Origin:
        if inputs:
            name, value, examples = inputs[0]
            layer = name if name in self._input_nodes else None
            return Origin(origin.INPUT, self._step, self._step, value, layer, name, None, examples)
        return self._forward() or self._backward() or self._update()

    def _forward(self) -> Origin | None:
        shown = {call: key for call in self._layout.calls if (key := self._shows(call))}
        culprit = next((call for call, key in shown.items() if self._bad[key] == "NaN"), None)
        loss = next((loss for loss in self._losses if not math.isfinite(loss)), None)
        if culprit is None and loss is None:
            return None
        # An infinity that was not absorbed on the way is the earlier fault.
        upstream = [culprit.name] if culprit else self._loss_nodes
        while feeding := [
            call
            for name in upstream
            for source in self._sources[name]
            if (call := self._calls.get(source)) in shown and self._precedes(call, culprit)
        ]:
            culprit = min(feeding, key=self._layout.calls.index)
            upstream = [culprit.name]
        if culprit is None:
            value = "NaN" if math.isnan(loss or 0) else "Inf"
            return Origin(origin.LOSS, self._step, self._step, value)
        is_fed_infinities = any(
            (Key(output, names.ACTIVATION), "Inf") in self._harmless
            for source in self._sources[culprit.name]
            for output in (self._calls[source].output_names if source in self._calls else ())
        )
        if self._check(culprit, "inputs_finite") is False and not is_fed_infinities:
            return self._next_to(origin.FORWARD, culprit, shown[culprit])
        return self._at(origin.FORWARD, shown[culprit], culprit.name)

    def _backward(self) -> Origin | None:
        weights = self._bad_keys(names.WEIGHT_GRADIENT)
        if not weights:
            return None
        calls = [call for call in self._layout.calls if call.first.is_leaf]
        for call in reversed(calls):
            key = self._shows(call, names.ACTIVATION_GRADIENT)
            if key is not None:
                return self._after(call, key)
            if own := [one for one in weights if self._is_within(one, call)]:
                return self._at(origin.BACKWARD, own[0], call.name)
        return self._at(origin.BACKWARD, weights[-1])

    def _after(self, call: NamedCall, key: Key) -> Origin:
        """The gradient reached `call` spoilt, from one of the calls that use its output."""
        targets = self._targets[call.name]
        users = [self._calls[name] for name in targets if name in self._calls]
        checks = {user: self._check(user, "backward_finite") for user in users}
        if guilty := [user for user, is_finite in checks.items() if is_finite is False]:
            return self._at(origin.BACKWARD, key, guilty[-1].name)
        unchecked = [user for user, is_finite in checks.items() if is_finite is None]
        if not unchecked:
            if len(users) < len(targets) and not call.within:
                return Origin(origin.BACKWARD, self._step, self._step, self._bad[key], None, *key)
            return self._next_to(origin.BACKWARD, call, key)
        if len(targets) == 1:
            return self._at(origin.BACKWARD, key, unchecked[0].name)
        why = f"it came back to {call.name} from one of {', '.join(targets)}"
        return Origin(origin.UNKNOWN, self._step, self._step, self._bad[key], why_unknown=why)

    def _update(self) -> Origin:
        key = self._bad_keys(names.UPDATE)[0]
        is_state = any(w.name == key.name and w.is_state for w in self._layout.weights)
        return self._at(origin.FORWARD if is_state else origin.UPDATE, key)

    def _at(self, stage: str, key: Key, layer: str | None = None, between: bool = False) -> Origin:
        layer = layer or self._series[key].layer
        return Origin(
            stage, self._step, self._step, self._bad[key], layer, *key, is_between=between
        )

    def _next_to(self, stage: str, call: NamedCall, key: Key) -> Origin:
        """Plain ops made it: they are the enclosing layer's, if there is one."""
        around = [self._layout.call_at[at] for at in call.within if at in self._layout.call_at]
        if stage == origin.FORWARD:  # Not a layer that was itself handed the bad values.
            around = [one for one in around if self._check(one, "inputs_finite")]
        else:
            around = [one for one in around if not self._shows(one, names.ACTIVATION_GRADIENT)]
        return self._at(stage, key, around[-1].name if around else call.name, not around)

    def _precedes(self, call: NamedCall, other: NamedCall | None) -> bool:
        return other is None or self._layout.calls.index(call) < self._layout.calls.index(other)

    def _is_within(self, weight: Key, call: NamedCall) -> bool:
        layer = self._series[weight].layer
        return layer == call.layer.name or layer.startswith(f"{call.layer.name}/")

    def _bad_keys(self, kind: str) -> list[Key]:
        return [key for key in self._bad if key.kind == kind]

    def _shows(self, call: NamedCall, kind: str = names.ACTIVATION) -> Key | None:
        return next(
            (key for name in call.output_names if (key := Key(name, kind)) in self._bad), None
        )

    @staticmethod
    def _check(call: NamedCall, name: str) -> bool | None:
        places = [(getattr(part.call, name), part.values) for part in call.parts]
        if places[0][0] is None:
            return None
        return all(values.array(index) for index, values in places)
