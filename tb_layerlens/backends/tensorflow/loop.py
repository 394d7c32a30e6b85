"""A hand-written `GradientTape` step, as the core's `Loop`."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.sightings import dense_among
from tb_layerlens.backends.tensorflow.observer import names_of, recorder_for
from tb_layerlens.backends.tensorflow.tracing.sightings import DIALECT
from tb_layerlens.capture.observed import Batch
from tb_layerlens.options import Options

_OTHER_BACKEND = (
    "watch follows TensorFlow's steps, but the model runs on {}. Put the step into the model's "
    "train_step, and pass ll.LayerLens to fit"
)


class Loop:
    out_of_data = (StopIteration, tf.errors.OutOfRangeError)

    def __init__(self, train_step: Callable[..., Any], model: Any, options: Options) -> None:
        if not (model is None or keras_private.is_layer(model) or isinstance(model, tf.Module)):
            raise TypeError(
                f"model must be one Keras model, but is {model!r}. "
                "With several, leave it out: each then keeps its own name."
            )
        backend = keras_private.backend_of(model)
        self._obstacle = "" if backend == "tensorflow" else _OTHER_BACKEND.format(backend)
        is_function = isinstance(train_step, tf.types.experimental.PolymorphicFunction)
        self.subject = model
        if model is None and (is_function or inspect.isfunction(train_step)):
            self.subject = train_step  # Not every callable can be referred to weakly.
        self._parameters = _parameter_names(train_step)
        root = model if keras_private.is_layer(model) else None
        is_traced = is_function and not tf.config.functions_run_eagerly()
        self.recorder, self._observer = recorder_for(
            names_of(root), options, is_traced, self._name_arguments
        )

    def before_call(self, args: Any, kwargs: Any) -> str:
        if not tf.executing_eagerly():
            return "the step was called within a tf.function. Watch that outer function instead"
        self._observer.arguments = args, kwargs
        return self._obstacle

    def _name_arguments(self, args: Any, kwargs: Any) -> Batch:
        names = (*self._parameters, *(f"input_{at}" for at in range(len(args))))
        return dense_among([*zip(names, args, strict=False), *kwargs.items()], DIALECT)


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
