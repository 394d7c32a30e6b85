"""One trace of a hand-written step, which shows the variables that its arguments stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tb_layerlens.backends import hooks, random_numbers
from tb_layerlens.backends.hooks import Original
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.tree import variables_within

_HOOKS = ("layer_call", "stateless_call", "stateless_apply")


class Survey(random_numbers.StandInRandom):
    """`step` takes a list of arrays and gives one. Both are known by their places."""

    def __init__(self, step: Callable[[Sequence[Any]], Sequence[Any]], arrays: Sequence[Any]):
        self.models: list[Any] = []
        self.optimizers: list[Any] = []
        self.variables: dict[int, Any] = {}
        self.successors: dict[int, int] = {}
        """Of the variables that Keras itself has updated."""
        self._scopes: list[tuple[Any, Sequence[tuple[Any, Any]]]] = []
        self._is_within_a_layer = False
        targets = [one for one in private.targets() if one[0] in _HOOKS]
        installed = hooks.Installed([*targets, private.scope_target(), *random_numbers.TARGETS])
        with installed, hooks.Listening(self), jax.check_tracer_leaks(False):
            jax.eval_shape(lambda own: self._match(own, step(own)), list(arrays))
        self._scopes = []

    def layer_call(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_within, self._is_within_a_layer = self._is_within_a_layer, True
        try:
            return original(layer, *args, **kwargs)
        finally:
            self._is_within_a_layer = was_within
            if not was_within and variables_within(layer):
                self.models.append(layer)

    stateless_call = layer_call

    def stateless_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        self.optimizers += [] if optimizer in self.optimizers else [optimizer]
        return original(optimizer, *args, **kw)

    def new_scope(
        self, original: Original, scope: Any, state_mapping: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        pairs = list(state_mapping or ())
        original(scope, pairs, *args, **kwargs)
        self._scopes.append((scope, pairs))

    def _match(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        given, made = ({id(x): at for at, x in enumerate(own)} for own in (arguments, results))
        pairs = [(scope, *pair) for scope, own in self._scopes for pair in own]
        places: dict[int, int] = {}
        # A model may also be called with averaged weights. Those that are trained count.
        for _, variable, value in sorted(pairs, key=lambda one: one[2] is _bare(one[2])):
            at = given.get(id(_bare(value)))
            if at is not None and id(variable) not in places and at not in self.variables:
                places[id(variable)], self.variables[at] = at, variable
        for scope, variable, _ in pairs:
            new, at = _bare(scope.get_current_value(variable)), places.get(id(variable))
            if at is not None and id(new) in made and id(new) not in given:
                self.successors[at] = made[id(new)]


def _bare(array: Any) -> Any:
    """As it is known outside any gradient."""
    return _bare(array.primal) if hasattr(array, "primal") else array
