"""The weights and the optimizers' counters as they were before a step."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tb_layerlens.capture import private_keras, private_tf
from tb_layerlens.capture.naming import layers_within, own_variables
from tb_layerlens.capture.plan import Call, Loss, Plan
from tb_layerlens.capture.readings import has_accelerator


def read(variable: Any) -> Any:
    """Shares the variable's buffer until it is next assigned. Enters no collective."""
    parts = getattr(variable, "values", None)
    if not parts:
        return private_tf.read_handle(variable.handle, variable.dtype)
    values = [private_tf.read_handle(part.handle, part.dtype) for part in parts]
    if variable.synchronization == tf.VariableSynchronization.ON_READ:
        if variable.aggregation == tf.VariableAggregation.MEAN:
            return tf.add_n(values) / len(values)
        if variable.aggregation == tf.VariableAggregation.SUM:
            return tf.add_n(values)
    return values[0]


def read_all(variables: Sequence[Any]) -> list[Any]:
    is_plain = not any(hasattr(variable, "values") for variable in variables)
    if len(variables) < 2 or not is_plain or has_accelerator():
        return list(map(read, variables))
    handles = [variable.handle for variable in variables]
    if len({handle.device for handle in handles}) > 1:
        return list(map(read, variables))
    return private_tf.read_handles(handles, [variable.dtype for variable in variables])


@dataclass
class Found:
    variables: list[Any] = field(default_factory=list)
    walked: dict[int, Any] = field(default_factory=dict)
    """By id, the layers and plans whose variables are all among them."""


class Before:
    """Walking a large model is slow, so a traced step begins with what its last run found."""

    def __init__(self, skipped: Container[int]) -> None:
        self.values: dict[int, Any] = {}
        """By the id of TensorFlow's variable."""
        self.batches_seen: dict[int, int] = {}
        """By the id of the optimizer's counter."""
        self.learning_rate: float | None = None
        self.found = Found()
        self._skipped = skipped
        self._optimizers: set[int] = set()

    def begin_with(self, found: Found) -> None:
        with tf.init_scope(), private_tf.off_the_tapes():
            self.values = dict(
                zip(map(id, found.variables), read_all(found.variables), strict=True)
            )
        self.found = found

    def note(self, thing: Any) -> None:
        """Takes a layer, a variable or an optimizer; only the first look at each counts."""
        if id(thing) in self.found.walked or isinstance(thing, str) or thing is None:
            return
        with tf.init_scope(), private_tf.off_the_tapes():
            self._note(thing)

    def note_plan(self, plan: Plan) -> None:
        with private_tf.off_the_tapes():
            for visit in () if id(plan) in self.found.walked else plan.walk():
                if isinstance(visit.entry, Call) and not isinstance(visit.entry.layer, str):
                    self._note(visit.entry.layer)
                elif isinstance(visit.entry, Loss):
                    self._note_variables(gradient.variable for gradient in visit.entry.gradients)
            self.found.walked[id(plan)] = plan
            for optimizer in plan.optimizers:
                self._note(optimizer)

    def _note(self, thing: Any) -> None:
        if id(thing) in self.found.walked or id(thing) in self._optimizers:
            return
        if isinstance(thing, tf.Variable):
            self._note_variables([thing])
        elif private_keras.is_layer(thing):
            layers = layers_within(thing)
            self._note_variables(own for layer in layers for _, own, _ in own_variables(layer))
            if all(layer.built for layer in layers):  # Else there may be weights to come.
                self.found.walked |= {id(layer): layer for layer in layers}
        elif (counter := private_keras.batches_seen(thing)) is not None:
            self._optimizers.add(id(thing))
            self.batches_seen[id(counter)] = int(private_tf.view(read(counter)))
            if self.learning_rate is None:
                self.learning_rate = _learning_rate(thing)

    def _note_variables(self, variables: Iterable[Any]) -> None:
        new = [v for v in variables if id(v) not in self.values and id(v) not in self._skipped]
        self.values.update(zip(map(id, new), read_all(new), strict=True))
        self.found.variables += new


def _learning_rate(optimizer: Any) -> float | None:
    rate = private_keras.learning_rate(optimizer)
    if isinstance(rate, tf.Variable):
        return float(private_tf.view(read(rate)))
    if hasattr(rate, "get_config"):  # A schedule. A bare function might have side effects.
        return float(rate(optimizer.iterations))
    return None
