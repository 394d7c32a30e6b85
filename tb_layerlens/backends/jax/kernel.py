"""The device kernel, run by JAX. A large tensor is never reshaped, so its shards stay apart."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tb_layerlens.capture.device import kernel, reducing
from tb_layerlens.capture.device.ops import Fold, Source, Terms


def summarize(
    tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
) -> Any:
    """The summary. It is compiled once for each shape, also within a trace."""
    with jax.disable_jit(False):  # Op by op it would copy the tensor many times.
        return _summarize(Source(tensor, mask, minus), unit_axis)


@functools.partial(jax.jit, static_argnums=1)
def summarize_stacked(
    tensors: Sequence[Any], unit_axis: int | None, mask: Any, minuses: Sequence[Any] = ()
) -> Any:
    """A row for each of several tensors of one shape and type, from one use of the kernel."""
    floats = _Ops(tensors[0]).floats
    # Behind a barrier, XLA would put off the stacks and keep all their tensors meanwhile.
    stack = jnp.stack(list(map(floats, tensors)))
    stack = stack - jnp.stack(list(map(floats, minuses))) if minuses else stack
    return jax.vmap(lambda one: _summarize(Source(one, mask), unit_axis, len(stack)))(stack)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _summarize(source: Source, unit_axis: int | None, stack_height: int = 1) -> Any:
    tensor, mask, minus = jax.lax.stop_gradient(source)
    source = Source(tensor, None if mask is None else mask.astype(bool), minus)
    return kernel.summarize(_Ops(tensor, stack_height), source, unit_axis)


def vector_of(tensors: Sequence[Any]) -> Any:
    return jax.lax.concatenate([jnp.ravel(tensor) for tensor in tensors], 0)


class _Ops:
    smaller = staticmethod(min)
    larger = staticmethod(jnp.maximum)
    where = staticmethod(jnp.where)
    reshape = staticmethod(jnp.reshape)
    stack = staticmethod(jnp.stack)
    join = staticmethod(vector_of)
    zeros_like = staticmethod(jnp.zeros_like)
    disguised = staticmethod(jax.lax.optimization_barrier)
    after: Any = contextlib.nullcontext

    def __init__(self, tensor: Any, stack_height: int = 1) -> None:
        self.stack_height = stack_height
        self.is_double = tensor.dtype == np.float64
        self._float = np.float64 if self.is_double else np.float32

    def shape(self, tensor: Any) -> Sequence[int]:
        return tuple(tensor.shape)

    def floats(self, tensor: Any) -> Any:
        return tensor.astype(self._float)

    def singles(self, tensor: Any) -> Any:
        return tensor.astype(np.float32)

    def integers(self, values: Any) -> Any:
        return jnp.asarray(values, np.int32)

    def numbers(self, sizes: Sequence[int]) -> Any:
        return np.array(sizes, self._float)

    def arange(self, size: int) -> Any:
        return jnp.arange(size, dtype=np.int32)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def finite_or(self, values: Any, fill: float) -> Any:
        return jnp.where(abs(values) < np.inf, values, fill)

    def with_blanks(self, tensor: Any, count: int) -> Any:
        return jax.lax.pad(tensor[None], False, [(0, count, 0), *[(0, 0, 0)] * tensor.ndim])

    def take(self, tensor: Any, places: Any) -> Any:
        stack = np.stack if isinstance(places, np.ndarray) else jnp.stack
        indexes = stack(reducing.unravel(places, tensor.shape), -1).astype(np.int32)
        axes = tuple(range(tensor.ndim))
        how = jax.lax.GatherDimensionNumbers((), axes, axes)
        return jax.lax.gather(tensor, indexes, how, (1,) * tensor.ndim, mode="promise_in_bounds")

    def count_true(self, mask: Any) -> Any:
        return mask.sum(dtype=np.int32)

    def true_first(self, mask: Any) -> Any:
        return jnp.argsort(~mask.ravel(), stable=True).astype(np.int32)

    def fold(self, step: Fold, count: int, first: Sequence[Any]) -> Sequence[Any]:
        return list(jax.lax.fori_loop(0, count, lambda *last: list(step(*last)), list(first)))

    def reduce(self, terms: Terms, source: Source, keep: int | None = None) -> Sequence[Any]:
        return reducing.fused(self, terms, source, keep)

    def reduce_together(
        self,
        operands: Sequence[Any],
        starts: Sequence[float],
        combine: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
        axes: Sequence[int],
    ) -> Sequence[Any]:
        typed = [np.array(start, one.dtype) for start, one in zip(starts, operands, strict=True)]
        found: Sequence[Any] = jax.lax.reduce(list(operands), typed, combine, axes)
        return found
