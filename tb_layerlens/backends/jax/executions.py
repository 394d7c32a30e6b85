"""Steps that are not logged, compiled so that they give out the few numbers that we follow."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tb_layerlens.backends.jax.arrays import DIALECT
from tb_layerlens.backends.jax.jitting import Jitted
from tb_layerlens.backends.jax.twins import Twin
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.returned import mean_loss, scaler_state
from tb_layerlens.backends.keras.sightings import name_batch
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import Arrays

_Vectors = Mapping[str, Any]
"""Numbers, by the name of their type."""


class _Numbers(NamedTuple):
    losses: Sequence[Any]
    rate: Sequence[Any]
    """Empty for a schedule."""
    totals_before: Sequence[Any]
    totals_after: Sequence[Any]
    scaler_after: Sequence[Any]


class Execution:
    """For one shape of batch, or of stacked batches, which run in a loop as in Keras' own.

    `twin` is the step that gives out only its losses. `value_in` finds a variable's array in a
    state. The numbers leave as one vector for each type, since the host pays for each array.
    """

    def __init__(
        self,
        twin: Twin,
        model: Any,
        optimizers: Sequence[Any],
        value_in: Callable[[Any, Any], Any],
        is_stacked: bool,
    ) -> None:
        rate = [one for one in map(private.learning_rate, optimizers) if private.is_variable(one)]
        totals = [] if twin.has_loss else private.loss_totals(model)
        scaler = private.scaler_variables(optimizers)

        def step(before: Any, data: Any) -> tuple[Any, tuple[Any, _Vectors]]:
            logs, after, seen = twin(before, data)
            wanted = (before, rate[:1]), (before, totals), (after, totals), (after, scaler)
            values = ([value_in(state, one) for one in own] for state, own in wanted)
            return after, (logs, self._packed(_Numbers(seen.losses, *values)))

        def steps(state: Any, data: Any) -> tuple[Any, Any, _Vectors]:
            if not is_stacked:
                state, (logs, vectors) = step(state, data)
                return logs, state, vectors
            state, (logs, vectors) = jax.lax.scan(step, state, data)
            return jax.tree.map(lambda one: one[-1], logs), state, vectors

        self._twin, self._is_stacked = twin, is_stacked
        self._function = Jitted(steps, twin.jitting, donates=True)

    def try_out(self, state: Any, data: Any) -> None:
        """Traces it for later calls. If that fails, there are other ways to run the steps."""
        self._function.trace(state, data)

    def __call__(self, state: Any, data: Any) -> tuple[Any, Any, _Vectors]:
        return self._function(self._twin.spared(state), data)

    def observed(self, vectors: _Vectors, data: Any, arrays: Arrays) -> ObservedStep:
        """The numbers set out for the host, and nothing waits for them yet."""
        for one in vectors.values():
            one.copy_to_host_async()

        def fetch(observed: ObservedStep) -> None:
            lists = {kind: arrays.to_numpy(one).tolist() for kind, one in vectors.items()}
            if not self._is_stacked:
                return self._fill_in(observed, lists, lambda: data)
            observed.parts = [ObservedStep() for _ in range(count_of(data))]
            for at, part in enumerate(observed.parts):
                own = {kind: rows[at] for kind, rows in lists.items()}
                self._fill_in(part, own, functools.partial(batch_at, data, at))
            return None

        return ObservedStep(fetch=fetch)

    def _packed(self, numbers: _Numbers) -> _Vectors:
        vectors: dict[str, list[Any]] = defaultdict(list)

        def add(tensor: Any) -> tuple[str, int]:
            is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
            kind = jnp.promote_types(tensor.dtype, "float32") if is_float else None
            total = jnp.sum(tensor, dtype=kind)
            own = vectors[total.dtype.name]
            own.append(total)
            return total.dtype.name, len(own) - 1

        self._places = [list(map(add, own)) for own in numbers]
        return {kind: jnp.stack(own) for kind, own in vectors.items()}

    def _fill_in(
        self, step: ObservedStep, vectors: Mapping[str, list[float]], batch: Callable[[], Any]
    ) -> None:
        numbers = _Numbers(*([vectors[kind][at] for kind, at in own] for own in self._places))
        step.losses = numbers.losses or mean_loss(numbers.totals_before, numbers.totals_after)
        step.learning_rate = numbers.rate[0] if numbers.rate else None
        step.trained = self._twin.seen.trained
        step.scaler_after = scaler_state(numbers.scaler_after)
        step.batch = lambda: name_batch(batch(), DIALECT)


def count_of(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


def batch_at(stacked: Any, at: int) -> Any:
    return jax.tree.map(lambda one: one[at], stacked)
