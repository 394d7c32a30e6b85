"""Compiling a function of a step's state and batch in the way that the user's step is compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from tb_layerlens.backends.keras import private

State = Sequence[Any]
"""Its parts, each of which is donated as a whole or not at all."""


class Jitting(NamedTuple):
    donated: Sequence[int]
    """The places of the parts whose memory the user's step takes over."""
    returned: int
    """How many parts it gives out anew. The later ones it only reads."""
    is_sharded: bool
    in_shardings: Any = None
    """Of the parts and the batch."""
    out_shardings: Any = None
    """Of the logs and the parts."""


def as_in_fit(state: State, data: Any) -> Jitting:
    parts = range(len(state))
    if private.device_mesh() is None:
        return Jitting(parts, len(parts), False)
    shardings = jax.tree.map(lambda one: one.sharding, tuple(state))
    return Jitting(parts, len(parts), True, out_shardings=(None, shardings))


class Jitted:
    """`function` takes the state and a batch, and gives the logs, the new state and more."""

    def __init__(
        self, function: Callable[[State, Any], tuple[Any, State, Any]], how: Jitting, donates: bool
    ) -> None:
        def step(*arguments: Any) -> tuple[Any, State, Any]:
            logs, state, more = function(arguments[:-1], arguments[-1])
            return logs, tuple(state[: how.returned]), more

        shardings = {"in_shardings": how.in_shardings} if how.in_shardings else {}
        shardings["out_shardings"] = how.out_shardings and (*how.out_shardings, None)
        self._step = jax.jit(step, donate_argnums=how.donated if donates else (), **shardings)

    def __call__(self, state: State, data: Any) -> tuple[Any, State, Any]:
        logs, new, more = self._step(*state, data)
        return logs, (*new, *state[len(new) :]), more

    def trace(self, state: State, data: Any) -> Any:
        return self._step.trace(*state, data)

    def lower(self, state: State, data: Any) -> Any:
        return self._step.lower(*state, data)
