"""A hand-written `GradientTape` step, as the core's `Loop`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.loops import Parameters, check_model, subject_of
from tb_layerlens.backends.keras.sightings import dense_among
from tb_layerlens.backends.tensorflow.observer import names_of, recorder_for
from tb_layerlens.backends.tensorflow.tracing.sightings import DIALECT
from tb_layerlens.capture.observed import Batch
from tb_layerlens.capture.session import Session
from tb_layerlens.options import Options


class Loop:
    def __init__(self, train_step: Callable[..., Any], model: Any, options: Options) -> None:
        if not isinstance(model, tf.Module):
            check_model(model)
        self._train_step, self._parameters = train_step, Parameters(train_step)
        root = model if keras_private.is_layer(model) else None
        is_function = isinstance(train_step, tf.types.experimental.PolymorphicFunction)
        self.subject = subject_of(model, train_step, is_function)
        is_traced = is_function and not tf.config.functions_run_eagerly()
        self.recorder, self._observer = recorder_for(
            names_of(root), options, is_traced, self._name_arguments
        )

    def before_call(self, args: Any, kwargs: Any) -> str:
        if not tf.executing_eagerly():
            return "the step was called within a tf.function. Watch that outer function instead"
        return ""

    def run(self, session: Session, args: Any, kwargs: Any) -> Any:
        self._observer.arguments = args, kwargs
        step = functools.partial(self._train_step, *args, **kwargs)
        return session.run(step, out_of_data=(StopIteration, tf.errors.OutOfRangeError))

    def _name_arguments(self, args: Any, kwargs: Any) -> Batch:
        return dense_among(self._parameters.of(args, kwargs), DIALECT)
