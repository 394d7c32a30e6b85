"""Ways to plant a fault at a known place and step."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from tb_layerlens.records.measurement import Array


def normal(spread: float) -> dict[str, Any]:
    return {"kernel_initializer": _FreshNormal(spread)}


def bias(value: float) -> dict[str, Any]:
    return {"bias_initializer": keras.initializers.Constant(value)}


class _FreshNormal(keras.initializers.Initializer):
    """Keras' own gives the same values to every layer that shares it."""

    def __init__(self, spread: float) -> None:
        self.spread = spread

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return keras.initializers.RandomNormal(stddev=self.spread)(shape, dtype)


def apply(function: Callable[[Any], Any], name: str = "planted") -> Any:
    return keras.layers.Lambda(function, output_shape=lambda shape: shape, name=name)


class AtStep(keras.layers.Layer):
    """Gives `function(x, due)`, where `due` is 1 in training step `step` and else 0."""

    def __init__(self, step: int, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(name="planted")
        self.step, self.function = step, function
        self.done = self.add_weight(shape=(), initializer="zeros", trainable=False, name="done")

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any, training: bool = False) -> Any:
        due = ops.cast(ops.equal(self.done, self.step), x.dtype)
        if training:
            self.done.assign_add(1)
        return self.function(x, due)


def log_of_negative(x: Any, due: Any) -> Any:
    return x + 0.01 * ops.log(ops.square(x) + 1 - 1e6 * due)


def root_of_zero(x: Any, due: Any) -> Any:
    """Finite, but its derivative is not."""
    return x + 0.01 * ops.sqrt((ops.square(x) + 1) * (1 - due))


class Change(keras.callbacks.Callback):
    """Changes a layer's bias just before `step`."""

    def __init__(self, step: int, layer: str, change: Callable[[Array], Array]) -> None:
        super().__init__()
        self.step, self.layer, self.change = step, layer, change

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if batch + 1 == self.step:
            bias = self.model.get_layer(self.layer).bias
            bias.assign(self.change(np.asarray(bias)))


def rate_jump(step: int, before: float, after: float) -> Any:
    return keras.optimizers.schedules.PiecewiseConstantDecay([step - 1], [before, after])


class NanRate(keras.optimizers.schedules.LearningRateSchedule):
    """`rate_jump` to NaN would be NaN from step 0: Keras multiplies each rate by a mask."""

    def __init__(self, step: int, before: float) -> None:
        self.step, self.before = step, before

    def __call__(self, step: Any) -> Any:
        return ops.where(step < self.step, self.before, np.nan)
