"""The probe of a plain function on TensorFlow, with its taps, variables and Keras layers."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.attributes import Undo
from tb_layerlens.backends.functions import FunctionCall, mapped
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.unchanged import layers_unchanged
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.arrays import read
from tb_layerlens.backends.tensorflow.observer import names_of, recorder_for
from tb_layerlens.backends.tensorflow.probe import observed_while, target_of
from tb_layerlens.capture.probing import Probe, Probed, Target, log_probe, probe_of
from tb_layerlens.options import Options


def probe(call: FunctionCall, target: Target | None, options: Options, is_logged: bool) -> Probe:
    floats: dict[str, Any] = {}

    def as_tensor(name: str, leaf: Any) -> Any:
        leaf = tf.constant(leaf) if isinstance(leaf, np.ndarray) else keras_private.backing(leaf)
        if isinstance(leaf, tf.Tensor | tf.Variable) and leaf.dtype.is_floating:
            # One tensor given twice has two gradients.
            floats[name] = leaf = tf.identity(leaf) if isinstance(leaf, tf.Tensor) else leaf
        return leaf

    def step() -> tuple[Any, dict[str, Any]]:
        anchor = private.switch()  # Makes this a gradient over variables even without any.
        with layers_unchanged(_undoing), tf.GradientTape() as tape:
            tape.watch(list(floats.values()))
            outputs = call.run(arguments)
            total = target_of(outputs, target)
            sources = list(tape.watched_variables()) or [anchor], list(floats.values())
            return outputs, dict(zip(floats, tape.gradient(total, sources)[1], strict=True))

    arguments = mapped(call.arguments, as_tensor)
    batch = [(name, one) for name, one in floats.items() if isinstance(one, tf.Tensor)]
    recorder, observer = recorder_for(
        names_of(None), options, False, lambda *_: batch, is_probe=True
    )
    with private.eager_seeds_kept():
        observed, (outputs, gradients) = observed_while(observer, step)
    dense = {name: tf.convert_to_tensor(one) for name, one in gradients.items() if one is not None}
    probed = Probed(observed, recorder, outputs, dense)
    if is_logged:
        log_probe(probed)
    return probe_of(probed)


def _undoing(variable: Any) -> Undo:
    with private.off_the_record():
        return functools.partial(variable.assign, read(variable))
