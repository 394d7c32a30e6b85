"""Several steps in one compiled loop, as in Keras' own, which gives out each step's numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tb_layerlens.backends.jax.arrays import DIALECT
from tb_layerlens.backends.jax.twins import Twin
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.returned import mean_loss, scaler_state
from tb_layerlens.backends.keras.sightings import name_batch
from tb_layerlens.capture.observed import Batch, ObservedStep
from tb_layerlens.capture.protocols import Arrays


class _Numbers(NamedTuple):
    losses: Sequence[Any]
    rate: Sequence[Any]
    """Empty for a schedule."""
    totals_before: Sequence[Any]
    totals_after: Sequence[Any]
    scaler_after: Sequence[Any]


class Execution:
    """For one shape of stacked batches. `twin` is the step that gives out only its losses.

    `value_in` finds a variable's array in a state.
    """

    def __init__(
        self, twin: Twin, model: Any, optimizers: Sequence[Any], value_in: Callable[[Any, Any], Any]
    ) -> None:
        rate = [one for one in map(private.learning_rate, optimizers) if private.is_variable(one)]
        totals = [] if twin.has_loss else private.loss_totals(model)
        scaler = private.scaler_variables(optimizers)

        def step(before: Any, data: Any) -> tuple[Any, tuple[Any, _Numbers]]:
            logs, after, seen = twin(before, data)
            losses = [one.sum(dtype=jnp.promote_types(one.dtype, "float32")) for one in seen.losses]
            wanted = (before, rate[:1]), (before, totals), (after, totals), (after, scaler)
            values = ([value_in(state, one) for one in own] for state, own in wanted)
            return after, (logs, _Numbers(losses, *values))

        def steps(state: Any, stacked: Any) -> tuple[Any, Any, _Numbers]:
            state, (logs, numbers) = jax.lax.scan(step, state, stacked)
            return jax.tree.map(lambda one: one[-1], logs), state, numbers

        self._twin = twin
        self._function = jax.jit(steps, donate_argnums=0, out_shardings=twin.out_shardings)

    def try_out(self, state: Any, stacked: Any) -> None:
        """Traces it for later calls. If that fails, Keras' own loop can still take over."""
        self._function.trace(state, stacked)

    def __call__(self, state: Any, stacked: Any) -> tuple[Any, Any, _Numbers]:
        found: tuple[Any, Any, _Numbers] = self._function(self._twin.spared(state), stacked)
        return found

    def observed(self, numbers: _Numbers, stacked: Any, arrays: Arrays) -> ObservedStep:
        """The numbers set out for the host, and nothing waits for them yet."""
        for one in jax.tree.leaves(numbers):
            one.copy_to_host_async()

        def fetch(observed: ObservedStep) -> None:
            columns = ([arrays.to_numpy(one).tolist() for one in own] for own in numbers)
            rows = (list(zip(*own, strict=True)) or [()] * count_of(stacked) for own in columns)
            observed.parts = [
                ObservedStep(
                    losses or mean_loss(before, after),
                    rate[0] if rate else None,
                    self._twin.trained,
                    functools.partial(_named_batch, stacked, at),
                    scaler_after=scaler_state(scaler),
                )
                for at, (losses, rate, before, after, scaler) in enumerate(zip(*rows, strict=True))
            ]

        return ObservedStep(fetch=fetch)


def count_of(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


def batch_at(stacked: Any, at: int) -> Any:
    return jax.tree.map(lambda one: one[at], stacked)


def _named_batch(stacked: Any, at: int) -> Batch:
    return name_batch(batch_at(stacked, at), DIALECT)
