"""The device kernel, run by TensorFlow: fused under XLA, and else piece by piece.

Tensors share the kernel's traces, which keeps the step's graph small and its tracing short.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.tensorflow import private
from tb_layerlens.capture.device import kernel, reducing
from tb_layerlens.capture.device.ops import Fold, Kind, Size, Source, Terms


def summarize(
    tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
) -> Any:
    """The summary. A mask that turns out not to fit the tensor leaves nothing out."""
    source = Source(*(x if x is None else tf.convert_to_tensor(x) for x in (tensor, mask, minus)))
    is_fused = private.is_compiling()
    if source.tensor.shape.rank is None or (unit_axis is None and mask is None and not is_fused):
        flat = (
            x if x is None else tf.reshape(x, [-1]) for x in (source.tensor, None, source.minus)
        )
        source, unit_axis = Source(*flat), None
    given = {name: one for name, one in source._asdict().items() if one is not None}
    specs = tuple(
        tf.TensorSpec(one.shape if is_fused else [None] * one.shape.rank, one.dtype, name)
        for name, one in given.items()
    )
    with private.off_the_record():
        return _traced(specs, unit_axis, is_fused)(*given.values())


def float_for(dtype: Any) -> Any:
    """The type in which values of this one are worked on."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def joined(tensors: Sequence[Any]) -> Any:
    """One vector of all their values."""
    flat = tf.constant([-1])
    return tf.concat([x if x.shape.rank == 1 else tf.reshape(x, flat) for x in tensors], 0)


@functools.lru_cache(maxsize=256)
def _traced(specs: Sequence[Any], unit_axis: int | None, is_fused: bool) -> Any:
    def layerlens_summary(*tensors: Any) -> Any:
        source = Source(**{spec.name: one for spec, one in zip(specs, tensors, strict=True)})
        ops = _Ops(source.tensor.dtype, is_fused)
        if source.mask is not None:
            source = source._replace(mask=_fitting(ops, source))
        summary = functools.partial(kernel.summarize, ops, source, unit_axis)
        if is_fused and source.tensor.shape.is_fully_defined():
            # TensorFlow translates a function for XLA anew for each caller, but a branch only once.
            return ops.choose(tf.constant(True), summary, lambda: ops.numbers([]))
        return summary()

    return private.shared_function(layerlens_summary, specs)


def _fitting(ops: "_Ops", source: Source) -> Any:
    def wanted() -> Sequence[Size]:
        return ops.shape(source.tensor)[: source.mask.shape.rank]

    def fitted() -> Any:
        return tf.reshape(tf.cast(source.mask, tf.bool), wanted())

    pairs = zip(ops.shape(source.mask), wanted(), strict=True)
    fits = functools.reduce(operator.and_, (own == size for own, size in pairs))
    return ops.choose(fits, fitted, lambda: tf.ones(wanted(), tf.bool))


class _Ops:
    """Integers are int64 without XLA, since a GPU leaves most work on int32 to the host."""

    live_floats, stack_height = 7.0, 1
    larger = staticmethod(tf.maximum)
    reshape = staticmethod(tf.reshape)
    stack = staticmethod(tf.stack)
    after = staticmethod(tf.control_dependencies)
    join = staticmethod(joined)
    disguised = staticmethod(private.behind_a_barrier)

    def __init__(self, dtype: Any, is_fused: bool) -> None:
        self.is_double = dtype == tf.float64
        self.item_size = dtype.size
        self._float = float_for(dtype)
        self._integer = tf.int32 if is_fused else tf.int64
        self._is_fused = is_fused

    def shape(self, tensor: Any) -> Sequence[Size]:
        known = tensor.shape.as_list()
        found = tf.unstack(tf.shape(tensor)) if None in known else known
        return [found[axis] if size is None else size for axis, size in enumerate(known)]

    def floats(self, tensor: Any) -> Any:
        return tf.cast(tensor, self._float)

    def zeros_like(self, tensor: Any) -> Any:
        """`tf.zeros_like` of a known shape is a constant, which compiling would store in full."""
        return tf.raw_ops.ZerosLike(x=tensor)

    def singles(self, tensor: Any) -> Any:
        return tf.cast(tensor, tf.float32)

    def integers(self, values: Any) -> Any:
        if isinstance(values, np.ndarray | int):
            return tf.constant(values, self._integer)
        return tf.cast(values, self._integer)

    def numbers(self, sizes: Sequence[Size]) -> Any:
        return self.floats(tf.convert_to_tensor(list(sizes), tf.int32))

    def arange(self, size: Size) -> Any:
        return tf.range(self.integers(size), dtype=self._integer)

    def smaller(self, one: Size, other: Size) -> Size:
        is_known = isinstance(one, int) and isinstance(other, int)
        return min(one, other) if is_known else tf.minimum(one, other)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        # XLA knows the sizes. Of a `switch_case`, unlike a `cond`, it then compiles one branch.
        chosen = tf.switch_case(tf.cast(condition, tf.int32), [otherwise, then])
        return private.without_evaluating_inputs(chosen)

    def where(self, condition: Any, one: Any, other: Any) -> Any:
        return tf.where(condition, one, tf.convert_to_tensor(other, one.dtype))

    def finite_or(self, values: Any, fill: float) -> Any:
        return self.where(abs(values) < np.inf, values, fill)

    def with_blanks(self, tensor: Any, count: Size) -> Any:
        return tf.pad(tensor[None], [[0, count], *[[0, 0]] * tensor.shape.rank])

    def take(self, tensor: Any, places: Any) -> Any:
        return tf.gather(tf.reshape(tensor, [-1]), self.integers(places))

    def count_true(self, mask: Any) -> Any:
        return tf.reduce_sum(self.integers(mask))

    def true_first(self, mask: Any) -> Any:
        flat = tf.cast(tf.reshape(mask, [-1]), tf.float32)
        return self.integers(tf.math.top_k(flat, tf.size(flat)).indices)

    def fold(self, step: Fold, count: Size, first: Sequence[Any]) -> Sequence[Any]:
        def body(index: Any, last: Sequence[Any]) -> Any:
            return index + 1, list(step(index, last))

        start = 0, list(first)
        return list(tf.while_loop(lambda at, _: at < count, body, start, parallel_iterations=1)[1])

    def reduce(self, terms: Terms, source: Source, keep: int | None = None) -> Sequence[Any]:
        return (reducing.fused if self._is_fused else reducing.in_pieces)(self, terms, source, keep)

    def reduce_together(
        self,
        operands: Sequence[Any],
        starts: Sequence[float],
        combine: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
        axes: Sequence[int],
    ) -> Sequence[Any]:
        typed = [tf.constant(start, one.dtype) for start, one in zip(starts, operands, strict=True)]
        count, specs = len(typed), [tf.TensorSpec([], one.dtype) for one in operands]
        reducer = tf.function(lambda *x: combine(x[:count], x[count:]), autograph=False)
        concrete = reducer.get_concrete_function(*specs, *specs)
        return private.variadic_reduce(operands, typed, axes, concrete)

    def slice(self, tensor: Any, starts: Sequence[Size], sizes: Sequence[Size]) -> Any:
        return tf.slice(tensor, starts, sizes)

    def reduce_one(self, kind: Kind, operand: Any, axes: Sequence[int]) -> Any:
        if kind is Kind.COUNT:
            return tf.reduce_sum(self.floats(operand), axes)
        return _REDUCTIONS[kind](operand, axes)

    def map(self, function: Callable[[Size], Sequence[Any]], count: Size) -> Sequence[Any]:
        each = tf.function(function, autograph=False).get_concrete_function(
            tf.TensorSpec([], "int32")
        )

        def step(index: Any, stacks: Sequence[Any]) -> Any:
            return index + 1, [s.write(index, x) for s, x in zip(stacks, each(index), strict=True)]

        empty = [tf.TensorArray(one.dtype, count) for one in each.structured_outputs]
        _, full = tf.while_loop(lambda at, _: at < count, step, (0, empty), parallel_iterations=1)
        return [stack.stack() for stack in full]


_REDUCTIONS = {Kind.SUM: tf.reduce_sum, Kind.MIN: tf.reduce_min, Kind.MAX: tf.reduce_max}
