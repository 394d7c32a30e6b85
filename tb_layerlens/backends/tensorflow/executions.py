"""Several steps in one traced loop, as in Keras' own, which gives out their numbers and batches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.backends import hooks
from tb_layerlens.backends.keras.private import scaler_variables
from tb_layerlens.backends.tensorflow import arrays, private
from tb_layerlens.backends.tensorflow.kernel import float_for
from tb_layerlens.backends.tensorflow.tracing.twins import Invocation


class Ran(NamedTuple):
    logs: Any
    steps: int
    losses: Sequence[Any]
    """For each loss a vector, which begins with the values of these steps."""
    scaler: Sequence[Any]
    """The same for each of the `scaler_variables`, after the step."""
    call_at: Callable[[int], Invocation] | None
    """Gives the call that a step amounts to, if the batches were kept."""


class Execution:
    """`call` is one of the function for a single step, which takes a batch of this `spec`."""

    def __init__(self, call: Invocation, spec: Any, optimizers: Sequence[Any]) -> None:
        self.call, self._spec = call, spec
        self._scaler = scaler_variables(optimizers)
        self._types = [one.dtype for one in _flat(spec)]
        self._function = tf.function(self._steps, autograph=False)
        self._traces: dict[bool, Any] = {}

    @staticmethod
    def can_repeat(call: Invocation) -> bool:
        """Whether the step's losses can be had, and it takes nothing anew but its batch."""
        captures = private.captures_of(call.trace.concrete)
        has_losses = call.trace.with_losses and call.trace.with_losses.loss_types
        return bool(has_losses) and not any(map(callable, captures))

    @property
    def can_keep_batches(self) -> bool:
        """A list on a device cannot hold strings."""
        return all(one.is_numeric or one.is_bool for one in self._types)

    def try_out(self, iterator: Any, keeps: bool) -> None:
        """It runs no step. So if a device refuses the loop, Keras' own can still take over."""
        if keeps not in self._traces:
            with hooks.Listening(None):
                trace = self._function.get_concrete_function(iterator, tf.constant(0), keeps)
            self._run(trace, iterator, 0, keeps)
            self._traces[keeps] = trace

    def run(self, iterator: Any, count: int, keeps: bool) -> Ran:
        """Call it after `try_out`. Fewer steps run if the data ends."""
        ran, logs, numbers, lists = self._run(self._traces[keeps], iterator, count, keeps)
        steps, with_losses = int(ran), self.call.trace.with_losses
        losses = len(with_losses.loss_types)
        return Ran(
            with_losses.packed(logs) if steps else None,
            steps,
            numbers[:losses],
            numbers[losses:],
            functools.partial(self._call_at, lists) if keeps else None,
        )

    def _run(self, trace: Any, iterator: Any, count: int, keeps: bool) -> Any:
        inputs = private.inputs_for(trace, iterator, tf.constant(count), keeps)
        return self.call.trace.with_losses.run_graph(trace, inputs)

    def _steps(self, iterator: Any, count: Any, keeps: bool) -> tuple[Any, Any, Any, Any]:
        with_losses = self.call.trace.with_losses

        def drawn(at: Any) -> Any:
            nothing = functools.partial(tf.experimental.Optional.empty, self._spec)
            return tf.cond(at < count, iterator.get_next_as_optional, nothing)

        def step(at: Any, batch: Any, _: Any, numbers: Any, lists: Any) -> tuple[Any, ...]:
            data = batch.get_value()
            logs, losses = with_losses.in_graph([*self._inputs(data), *self.call.captures])
            values = *map(_total, losses), *map(arrays.read, self._scaler)
            numbers = [own.write(at, one) for own, one in zip(numbers, values, strict=True)]
            lists = [own.write(at, one) for own, one in zip(lists, _flat(data), strict=False)]
            return at + 1, drawn(at + 1), logs, numbers, lists

        types = *map(float_for, with_losses.loss_types), *(one.dtype for one in self._scaler)
        numbers = [tf.TensorArray(one, count, element_shape=()) for one in types]
        lists = [tf.TensorArray(one, count, infer_shape=False) for one in self._types if keeps]
        open_shaped = (tf.zeros((), one) for one in with_losses.result_types)
        logs = [tf.raw_ops.PlaceholderWithDefault(input=one, shape=None) for one in open_shaped]
        ran, _, logs, numbers, lists = tf.while_loop(
            lambda at, batch, *_: batch.has_value(), step, (0, drawn(0), logs, numbers, lists)
        )
        return ran, logs, [one.stack() for one in numbers], [one.flow for one in lists]

    def _inputs(self, data: Any) -> list[Any]:
        return private.inputs_for(self.call.trace.concrete, data)

    def _call_at(self, lists: Sequence[Any], at: int) -> Invocation:
        item = functools.partial(tf.raw_ops.TensorListGetItem, index=at, element_shape=-1)
        pairs = zip(lists, self._types, strict=True)
        parts = [item(input_handle=own, element_dtype=dtype) for own, dtype in pairs]
        data = tf.nest.pack_sequence_as(self._spec, parts, expand_composites=True)
        return self.call._replace(args=(data,), inputs=self._inputs(data))


def _flat(nest: Any) -> list[Any]:
    return list(tf.nest.flatten(nest, expand_composites=True))


def _total(terms: Sequence[Any]) -> Any:
    dtype = float_for(terms[0].dtype)
    return tf.add_n([tf.reduce_sum(tf.cast(one, dtype)) for one in terms])
