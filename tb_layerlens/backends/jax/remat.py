"""Seeing into `keras.remat`, which on JAX runs its layers in a trace of their own."""

import functools
import inspect
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state, set_current_trace, take_current_trace

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original, Target
from tb_layerlens.backends.jax.exits import Arrived
from tb_layerlens.backends.jax.listener import JaxListener
from tb_layerlens.backends.keras.dense.listener import Gradients
from tb_layerlens.backends.keras.sightings import Sightings

REMAT_TARGETS: list[Target] = [("checkpoint", jax, name) for name in ("checkpoint", "remat")]

_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By id, the functions that have been checkpointed. JAX keeps their traces while they live."""


class RematListener(JaxListener):
    """A logged twin is traced after another, which shows the functions that outlive a step."""

    def __init__(
        self, sightings: Sightings, variables: Mapping[int, Any], is_logged: bool, is_twin: bool
    ) -> None:
        super().__init__(sightings, variables, is_logged)
        self._is_twin = is_twin
        self._around: Any = None
        """Within checkpoints: the trace that holds the outermost one."""

    def checkpoint(self, original: Original, fun: Any, **options: Any) -> Any:
        plain = original(fun, **options)
        if not (self._is_new(fun) and self._is_logged):
            return plain

        @functools.wraps(fun)
        def entered(*args: Any, **kwargs: Any) -> Any:
            if hooks.listener() is not self or not self.is_in_own_graph:
                return plain(*args, **kwargs)
            return self._enter(functools.partial(original, **options), fun, args, kwargs)

        return entered

    def _is_new(self, function: Any) -> bool:
        """Else JAX would use an earlier trace, and tracing again might change the training."""
        is_known = _known.get(id(function)) is function
        _known[id(function)] = function
        is_made_for_the_call = inspect.ismethod(inspect.unwrap(function))
        can_tell = self._is_twin or self.sightings.settings.is_probe or is_made_for_the_call
        return can_tell and not is_known

    def _enter(self, checkpoint: Original, function: Any, args: Any, kwargs: Any) -> Any:
        """What the layers gave leaves the checkpoint as further results."""
        seen, first = self.sightings.seen, len(self.sightings.seen)
        left: list[tuple[Any, Arrived]] = []

        def forward(*inner_args: Any, **inner_kwargs: Any) -> Any:
            self._trace, more = get_opaque_trace_state(), list[Any]()
            with self.sightings.own_work():
                self._hand_over((args, kwargs), (inner_args, inner_kwargs))
            results = function(*inner_args, **inner_kwargs)
            with self.sightings.own_work():
                # The layer that is checkpointed has not ended, but may hold an attention.
                sightings = [*seen[first:], *(replace(one, inputs=()) for one in self._calls[-1:])]
                more, arrived = self._exits.leave(sightings, jax.tree.leaves(results))
                left.append((results, arrived))
            return results, more

        outside = self._trace, self._around
        with take_current_trace() as trace:
            self._around = self._around or trace
        try:
            results, more = checkpoint(forward)(*args, **kwargs)
        finally:
            self._trace, self._around = outside
        with self.sightings.own_work():
            inner, arrived = left.pop()
            arrived([*jax.tree.leaves(results), *more])
            self._hand_over(inner, results)
        return results

    def _hand_over(self, sources: Any, targets: Any) -> None:
        """Tensors are the same ones on the other side of a checkpoint's bounds."""
        for source, target in zip(*map(jax.tree.leaves, (sources, targets)), strict=True):
            if source is not target:
                self._held += source, target
                self.made_from[id(target)] = [id(source)]
                for gradients in (self._caught, self._at_logits):
                    if id(source) in gradients:
                        gradients[id(target)] = gradients[id(source)]

    def _may_be_caught_late(self) -> bool:
        return self._around is None and super()._may_be_caught_late()

    def _catch(self, tensor: Any, alone: bool) -> tuple[Any, Gradients] | None:
        """The backward pass has its own trace too, so a gradient is sent to a tensor outside."""
        if self._around is None:
            return super()._catch(tensor, alone)
        if not self.sightings.settings.watches:  # It would reach ops that have no derivative.
            return None
        with set_current_trace(self._around):
            found = super()._catch(jnp.zeros(tensor.shape, tensor.dtype), alone)
        assert found
        caught = _sharing_gradient(tensor, found[0])
        self._link([caught], [tensor])
        return caught, found[1]


@jax.custom_vjp
def _sharing_gradient(tensor: Any, receiver: Any) -> Any:
    return tensor


_sharing_gradient.defvjp(
    lambda tensor, _: (tensor.value, None),
    lambda _, gradient: (None if isinstance(gradient, SymbolicZero) else gradient,) * 2,
    symbolic_zeros=True,
)
