"""A hand-written step's arguments and results, sorted into the state, the batch and the logs."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tb_layerlens.backends.jax import private
from tb_layerlens.backends.jax.jitting import Jitting, State
from tb_layerlens.backends.jax.successors import successors
from tb_layerlens.backends.jax.survey import Survey
from tb_layerlens.backends.keras.private import value_of
from tb_layerlens.backends.keras.sightings import Arguments
from tb_layerlens.backends.keras.tree import variables_within
from tb_layerlens.errors import LayerLensError

_NOT_GIVEN = (
    "none of the step's arguments reaches a Keras model as its weights. Pass them on as they "
    "are to stateless_call, outside any inner jit"
)
_NOT_RETURNED = "the step does not return the new weights. Watch the function that updates them"


class Call(NamedTuple):
    """The form of a call's arguments. `rebuild` takes their leaves, and gives args and kwargs."""

    names: Sequence[str]
    rebuild: Callable[[Sequence[Any]], tuple[Any, Any]]


class Layout:
    """For one form of call. The state's parts are those donated, other new ones, and those read.

    `known` has the variables that calls of other forms have shown, by their arguments' names.
    """

    def __init__(
        self, jitted: Any, call: Call, traced: Any, leaves: Sequence[Any], known: Mapping[str, Any]
    ) -> None:
        self._jitted, self._call, self._result_tree = jitted, call, traced.out_tree
        self.survey = survey = Survey(functools.partial(self._flat, jitted.__wrapped__), leaves)
        variables = {at: known[name] for at, name in enumerate(call.names) if name in known}
        variables |= survey.variables
        variables |= _held_by(survey.models, leaves, variables)
        self.variables = {call.names[at]: one for at, one in variables.items()}
        new = _carried(traced, variables, survey.successors)
        if not variables:
            raise LayerLensError(_NOT_GIVEN)
        if not any(variables[at].trainable for at in new if at in variables):
            raise LayerLensError(_NOT_RETURNED)
        donated = set(traced.donate_argnums)
        self._parts = (
            [at for at in sorted(new) if at in donated],
            [at for at in sorted(new) if at not in donated],
            [at for at in sorted(variables) if at not in new],
        )
        self._batch = [at for at in range(len(leaves)) if at not in new and at not in variables]
        self._new_parts = [[new[at] for at in part] for part in self._parts[:2]]
        self._logs = sorted({*range(self._result_tree.num_leaves)} - {*new.values()})
        self._numbers = _named_numbers(traced.out_info, self._logs)
        self._spared = [at for at in (*self._parts[2], *self._batch) if at in donated]
        self.groups = [[variables.get(at) for at in part] for part in self._parts]
        self.form = [[call.names[at] for at in part] for part in self._parts]
        self.jitting = self._jitting(*private.shardings_of(traced), leaves)

    def split(self, leaves: Sequence[Any]) -> tuple[State, "Data"]:
        state = tuple([_on_device(leaves[at]) for at in part] for part in self._parts)
        return state, Data([(self._call.names[at], leaves[at]) for at in self._batch], self)

    def result(self, logs: Mapping[str, Any], state: State) -> Any:
        """As the user's step gives it."""
        return self._result_tree.unflatten(
            _merged([self._logs, *self._new_parts], [logs[""], *state[:2]])
        )

    def step(self, state: State, data: "Data", is_jitted: bool) -> tuple[dict[str, Any], State]:
        leaves = _merged([*self._parts, self._batch], [*state, [one for _, one in data.named]])
        for at in self._spared if is_jitted else ():  # We go on reading them.
            is_at_risk = isinstance(leaves[at], jax.Array)
            is_at_risk = is_at_risk and not isinstance(leaves[at], jax.core.Tracer)
            leaves[at] = leaves[at].copy() if is_at_risk else leaves[at]
        results = self._flat(self._jitted if is_jitted else self._jitted.__wrapped__, leaves)
        logs = {name: results[at] for name, at in self._numbers.items()}
        new = ([results[at] for at in part] for part in self._new_parts)
        return logs | {"": [results[at] for at in self._logs]}, (*new, state[2])

    def _flat(self, function: Callable[..., Any], leaves: Sequence[Any]) -> list[Any]:
        args, kwargs = self._call.rebuild(leaves)
        return list(jax.tree.leaves(function(*args, **kwargs)))

    def _jitting(self, given: Sequence[Any], made: Sequence[Any], leaves: Sequence[Any]) -> Jitting:
        shardings = [*given, *made, *(getattr(one, "sharding", None) for one in leaves)]
        is_sharded = any(len(one.device_set) > 1 for one in shardings if one)
        how = Jitting([0] if self._parts[0] else [], 2, is_sharded)
        if any(given):
            batch = Data([(self._call.names[at], given[at]) for at in self._batch], self)
            how = how._replace(
                in_shardings=(*([given[at] for at in x] for x in self._parts), batch)
            )
        if any(made):
            logs = dict.fromkeys(self._numbers) | {"": [made[at] for at in self._logs]}
            parts = tuple([made[at] for at in part] for part in self._new_parts)
            how = how._replace(out_shardings=(logs, parts))
        return how


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Data(Arguments):
    """The arguments that are not of the state."""

    layout: Layout

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [one for _, one in self.named], (tuple(name for name, _ in self.named), self.layout)

    @classmethod
    def tree_unflatten(cls, form: Any, leaves: Sequence[Any]) -> "Data":
        return cls(list(zip(form[0], leaves, strict=True)), form[1])


def _held_by(
    models: Sequence[Any], leaves: Sequence[Any], known: Mapping[int, Any]
) -> dict[int, Any]:
    """Further variables, such as a loop's, that are passed once and as the models hold them."""
    others = {id(v): v for one in models for v in variables_within(one)}
    for one in known.values():
        others.pop(id(one), None)
    held = {id(value_of(one)): one for one in others.values()}
    counts = Counter(map(id, leaves))
    places = (at for at, one in enumerate(leaves) if id(one) in held and counts[id(one)] == 1)
    return {at: held[id(leaves[at])] for at in places if at not in known}


def _carried(traced: Any, variables: Mapping[int, Any], sure: Mapping[int, int]) -> dict[int, int]:
    """The successors of the variables, and of what has a weight's shape, as another library's
    optimizer state does. The NaN watch need not keep those at every step."""
    shapes = {tuple(one.shape) for one in variables.values() if one.trainable and one.shape}
    given, made = traced.jaxpr.in_avals, traced.jaxpr.out_avals
    taken = set(sure.values())
    return {
        at: new
        for at, new in successors(traced.jaxpr.jaxpr).items()
        if new not in taken and given[at].dtype == made[new].dtype
        if at in variables or given[at].shape in shapes
    } | dict(sure)


def _named_numbers(results: Any, places: Sequence[int]) -> dict[str, int]:
    """The single numbers that the step returns in dicts."""
    leaves = jax.tree.leaves_with_path(results)
    paths = ((leaves[at][0], at) for at in places if leaves[at][1].shape == ())
    return {str(path[-1].key): at for path, at in paths if path and hasattr(path[-1], "key")}


def _merged(places: Sequence[Sequence[int]], parts: Sequence[Sequence[Any]]) -> list[Any]:
    merged: list[Any] = [None] * sum(map(len, places))
    for own, part in zip(places, parts, strict=True):
        for at, one in zip(own, part, strict=True):
            merged[at] = one
    return merged


def _on_device(array: Any) -> Any:
    return array if isinstance(array, jax.Array) else jnp.asarray(array)
