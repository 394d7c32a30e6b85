"""The step of a probe: one forward and backward pass that leaves the model as it was."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras import probing
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.tree import layers_within, own_variables
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.arrays import read
from tb_layerlens.backends.tensorflow.observer import TensorFlowObserver, names_of, recorder_for
from tb_layerlens.backends.tensorflow.tracing.sightings import TENSOR_TYPES, stored_values
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.probing import Probed, Target, checked_target
from tb_layerlens.errors import LayerLensError
from tb_layerlens.options import Options


def probe(
    model: Any, x: Any, y: Any, training: bool, options: Options, target: Target | None = None
) -> Probed:
    probing.prepare(model, y)
    x, y = (probing.as_tensors(one, TENSOR_TYPES, tf.convert_to_tensor) for one in (x, y))
    recorder, observer = recorder_for(names_of(model), options, False, lambda *_: (), is_probe=True)
    step = functools.partial(_step, model, x, y, training, target)
    with private.eager_seeds_kept():
        if not all(layer.built for layer in layers_within(model)):
            _without_changes(model, lambda: model(x))
        with probing.python_state_kept(model):
            observed, outputs = _without_changes(model, lambda: observed_while(observer, step))
    return Probed(observed, recorder, outputs)


def observed_while(
    observer: TensorFlowObserver, step: Callable[[], Any]
) -> tuple[ObservedStep, Any]:
    """What the observer saw, and the step's result."""
    try:
        observer.begin(logged=True)
        result = step()
    except BaseException:
        observer.cancel()
        raise
    try:
        return observer.end(None), result
    except Exception as error:
        raise LayerLensError(f"The model could not be probed: {error}") from error


def target_of(outputs: Any, target: Target | None) -> Any:
    if target:
        return checked_target(target(outputs), (tf.Tensor,))
    parts = map(stored_values, tf.nest.flatten(outputs))
    floats = (one for one in parts if tf.is_tensor(one) and one.dtype.is_floating)
    return sum(
        (tf.reduce_sum(tf.cast(one, tf.float64)) for one in floats), tf.zeros((), tf.float64)
    )


def _without_changes(model: Any, work: Any) -> Any:
    kept = {id(variable): (variable, read(variable)) for variable in keras_private.state_of(model)}
    undo_seed = undoing_global_seed()
    try:
        return work()
    finally:
        undo_seed()
        for variable in keras_private.metric_state_of(model):
            if id(variable) not in kept:  # The loss makes its metrics when it is first used.
                variable.assign(tf.zeros_like(variable))
        for variable, value in kept.values():
            variable.assign(value)


def _step(model: Any, x: Any, y: Any, training: bool, target: Target | None) -> Any:
    variables = [
        v
        for layer in layers_within(model)
        for _, v, is_state in own_variables(layer)
        if not is_state
    ]
    variables = list({id(v): v for v in variables if v.dtype.is_floating}.values())
    anchor = private.switch()  # Makes this a gradient over variables even without weights.
    with tf.GradientTape() as tape:
        tape.watch(variables)
        outputs = model(x, training=training)
        if y is None:
            total = target_of(outputs, target)
        else:
            total = keras_private.compiled_loss(model, x, y, outputs, training)
    tape.gradient(total, variables or [anchor])
    return outputs
