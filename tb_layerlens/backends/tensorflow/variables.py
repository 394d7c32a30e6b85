"""The weights and the optimizers' numbers as they were before a step."""

import math
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.tree import layers_within, own_variables
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.arrays import read, read_number
from tb_layerlens.backends.tensorflow.tracing.sightings import Outlined
from tb_layerlens.capture.device.keeping import WeightKeeper
from tb_layerlens.capture.observed import Call, Loss
from tb_layerlens.capture.protocols import Arrays


@dataclass
class KnownVariables:
    """Walking a large model is slow, so a traced step begins with what its last run found."""

    left_out: Container[int] = ()
    variables: list[Any] = field(default_factory=list)
    walked: dict[int, Any] = field(default_factory=dict)
    """By id, the layers and outlines whose variables are all among them."""


class ValuesBefore:
    """Only the first look at each variable counts. The numbers are still tensors.

    Unless the weights are wanted, an empty array stands for each.
    """

    def __init__(
        self, arrays: Arrays, known: KnownVariables, room: float = math.inf, is_wanted: bool = True
    ) -> None:
        self.weights: dict[int, Any] = {}
        self.counts: dict[Hashable, Any] = {}
        self.learning_rate: Any = None
        self.keeper = WeightKeeper(arrays, room)
        self._known, self._is_wanted = known, is_wanted
        self._read(known.variables)

    @property
    def variables(self) -> list[Any]:
        return self._known.variables

    def keep(self, thing: Any) -> None:
        """Takes a layer, a variable, an optimizer, or the outline of a function."""
        if id(thing) not in self._known.walked and not isinstance(thing, str | None):
            with tf.init_scope(), private.off_the_record():
                self._keep(thing)

    def _keep(self, thing: Any) -> None:
        if isinstance(thing, tf.Variable):
            self._add([thing])
        elif keras_private.is_layer(thing):
            layers = layers_within(thing)
            self._add(own for layer in layers for _, own, _ in own_variables(layer))
            if all(layer.built for layer in layers):  # Else there may be weights to come.
                self._known.walked |= {id(layer): layer for layer in layers}
        elif isinstance(thing, Outlined):
            for event in thing.outline.events:
                if isinstance(event, Call):
                    self.keep(event.layer)
                elif isinstance(event, Loss):
                    self._add(gradient.variable for gradient in event.gradients)
            self._known.walked[id(thing)] = thing
        else:
            self.counts = {key: read(one) for key, one in _counters([thing])} | self.counts
            if self.learning_rate is None:
                self.learning_rate = learning_rate_of(thing)

    def _add(self, variables: Iterable[Any]) -> None:
        left_out = self._known.left_out
        new = [v for v in variables if id(v) not in self.weights and id(v) not in left_out]
        self._read(new)
        self._known.variables += new

    def _read(self, variables: list[Any]) -> None:
        values = self.keeper.keep(variables) if self._is_wanted else [np.zeros(0)] * len(variables)
        self.weights.update(zip(map(id, variables), values, strict=True))

    def make_room(self) -> None:
        self.weights = dict(
            zip(self.weights, self.keeper.shrunk(self.weights.values()), strict=True)
        )


def counts_of(optimizers: Iterable[Any]) -> dict[Hashable, int]:
    return {key: int(read_number(one)) for key, one in _counters(optimizers)}


def _counters(optimizers: Iterable[Any]) -> list[tuple[Hashable, Any]]:
    counters = (one for one in map(keras_private.batches_seen, optimizers) if one is not None)
    return [(private.variable_key(one), one) for one in counters]


def learning_rate_of(optimizer: Any) -> Any:
    rate = keras_private.learning_rate(optimizer)
    if isinstance(rate, tf.Variable):
        return read(rate)
    if hasattr(rate, "get_config"):  # A schedule. A bare function might have side effects.
        found = rate(optimizer.iterations)
        return found if isinstance(found, tf.Tensor) else float(found)
    return None
