"""The hooks that see JAX's ops and gradients, while a step is traced or runs eagerly."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original, Target
from tb_layerlens.backends.jax.catching import Catcher
from tb_layerlens.backends.jax.cuts import noting_cuts
from tb_layerlens.backends.jax.exits import Arrived, Exits
from tb_layerlens.backends.jax.private import INNER_VJP
from tb_layerlens.backends.keras import facts, private
from tb_layerlens.backends.keras.dense.listener import DenseListener, Gradients
from tb_layerlens.backends.keras.sightings import SeenLoss, Sightings
from tb_layerlens.backends.random_numbers import StandInRandom
from tb_layerlens.capture.observed import Batch, Feed
from tb_layerlens.records.facts import LayerRole

GRADIENT_TARGETS: list[Target] = [
    *((name, jax, name) for name in ("value_and_grad", "grad", "vjp")),
    INNER_VJP,
]
OP_TARGETS: list[Target] = [
    ("bind", one, "bind") for one in (Primitive, *Primitive.__subclasses__()) if "bind" in vars(one)
]
_REUSING = (LayerRole.CUSTOM, LayerRole.ATTENTION)
"""The layers that may use a tensor before they tap or return it."""


@dataclass
class _Taken:
    """A gradient that is being taken. `variables` has None for what is no weight of the model."""

    variables: list[Any]
    numbers: Sequence[int] = ()
    """Those of the arguments that it is taken for."""
    places: dict[int, int] = field(default_factory=dict)
    """Among `variables`, by the id of the array that the function gets."""
    cut_off: set[int] = field(default_factory=set)
    loss: SeenLoss = field(default_factory=lambda: SeenLoss(0, [], [], []))
    arrived: Arrived = lambda _: None


class JaxListener(DenseListener, StandInRandom):
    """`variables` has each of the model's by the id of the array that the step got for it."""

    def __init__(self, sightings: Sightings, variables: Mapping[int, Any], is_logged: bool) -> None:
        super().__init__(sightings)
        self.variables, self._is_logged = variables, is_logged
        self._known = set(map(id, variables.values()))
        self._trace = get_opaque_trace_state()
        self._held: list[Any] = []
        self._exits, self._catcher = Exits(), Catcher()
        self._token: Any = None
        """Within a gradient: a number that it is also taken for, so that it reaches all outputs."""
        self._taken: _Taken | None = None

    @property
    def is_in_own_graph(self) -> bool:
        return bool(get_opaque_trace_state() == self._trace)

    @property
    def is_differentiating(self) -> bool:
        return self._token is not None

    def bind(self, original: Original, primitive: Any, /, *args: Any, **params: Any) -> Any:
        result = original(primitive, *args, **params)
        if self._may_be_caught_late():
            with self.sightings.own_work():
                result = jax.tree.map(self._catcher.prepared, result)
        self._link(result if isinstance(result, list | tuple) else [result], args)
        return result

    def probabilities(self, original: Original, logits: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._held.append(result := super().probabilities(original, logits, *args, **kwargs))
        return result

    def operation_call(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An activity regularizer reads a layer's outputs before `layer_call` can replace them."""
        outputs = original(layer, *args, **kwargs)
        call = self._calls[-1] if self._calls else None
        if call and call.layer is layer and call.is_selected and layer.activity_regularizer:
            with self.sightings.own_work():
                outputs = self.watched(outputs)
        return outputs

    def grad(
        self, original: Original, function: Any, argnums: Any = 0, has_aux: bool = False, **kw: Any
    ) -> Any:
        both = self.value_and_grad(jax.value_and_grad.__wrapped__, function, argnums, has_aux, **kw)

        @functools.wraps(both)
        def gradient(*args: Any, **kwargs: Any) -> Any:
            value, gradients = both(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return gradient

    def value_and_grad(
        self, original: Original, function: Any, argnums: Any = 0, has_aux: bool = False, **kw: Any
    ) -> Any:
        given = [argnums] if isinstance(argnums, int) else list(argnums)
        plain = original(function, argnums, has_aux, **kw)

        @functools.wraps(plain)
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            numbers = [number + len(args) if number < 0 else number for number in given]
            if kw.get("holomorphic") or not (taken := self._begin_gradient(args, numbers)):
                return plain(*args, **kwargs)
            forward = functools.partial(self._forward, taken, function, has_aux)
            both = original(forward, (0, *(number + 1 for number in numbers)), True, **kw)
            with self._within(taken):
                (value, (aux, outer)), (_, *gradients) = both(0.0, *args, **kwargs)
            with self.sightings.own_work():
                taken.arrived(outer)
                self._saw_gradients(taken, gradients)
            found = gradients[0] if isinstance(argnums, int) else tuple(gradients)
            return (value, aux) if has_aux else value, found

        return differentiated

    def vjp(
        self, original: Original, fun: Any, *primals: Any, has_aux: bool = False, **kw: Any
    ) -> Any:
        if not (taken := self._begin_gradient(primals, range(len(primals)))):
            return original(fun, *primals, has_aux=has_aux, **kw)
        forward = functools.partial(self._forward, taken, fun, has_aux)
        with self._within(taken):
            value, back, (aux, outer) = original(forward, 0.0, *primals, has_aux=True, **kw)
        with self.sightings.own_work():
            taken.arrived(outer)

        def pull_back(back: Any, cotangent: Any) -> Any:
            if self._taken or not self.is_in_own_graph or taken.loss in self.sightings.seen:
                return back(cotangent)[1:]
            with self._within(taken):
                gradients = back(cotangent)[1:]
            with self.sightings.own_work():
                self._saw_gradients(taken, gradients)
            return gradients

        return value, jax.tree_util.Partial(pull_back, back), *[aux] * has_aux

    def stateless_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        with self.sightings.own_work():
            names = "optimizer_variables", "grads", "trainable_variables"
            state, gradients, weights = map((dict(zip(names, args, strict=False)) | kw).get, names)
            variables = [self.variables.get(id(one)) for one in jax.tree.leaves(weights)]
            if optimizer.built and all(one is None for one in variables):  # The step changed them.
                variables = list(map(self._if_known, private.built_for(optimizer)))
            if not self.is_differentiating and (loss := self._hidden_loss(optimizer, variables)):
                loss.scale = _scale_in(optimizer, state)
                self._saw_gradients(_Taken(variables, loss=loss), gradients)
        return self.optimizer_apply(original, optimizer, *args, **kw)

    def new_scope(
        self, original: Original, scope: Any, state_mapping: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Weights that the step has changed show whose they are once a layer is given them."""
        pairs = list(state_mapping or ())
        original(scope, pairs, *args, **kwargs)
        if taken := self._taken:
            for variable, value in pairs:
                if (at := taken.places.get(id(value))) is not None and taken.variables[at] is None:
                    taken.variables[at] = self._if_known(variable)

    def feeds(self, batch: Batch) -> dict[int, Sequence[Feed]]:
        """Works them out on the tensors as the layers gave them, and then takes the outer ones."""
        found = super().feeds(batch)
        self.take_outer()
        return found

    def take_outer(self) -> None:
        self._exits.take_outer(self.sightings.seen)

    def _begin_gradient(self, args: Sequence[Any], numbers: Sequence[int]) -> _Taken | None:
        """Only the outermost one is followed."""
        if self._taken or not self.is_in_own_graph or hooks.listener() is not self:
            return None
        primals = jax.tree.leaves([args[number] for number in numbers])
        return _Taken([self.variables.get(id(one)) for one in primals], numbers)

    def _if_known(self, variable: Any) -> Any:
        return variable if id(variable) in self._known else None

    @contextlib.contextmanager
    def _within(self, taken: _Taken) -> Iterator[None]:
        self._taken = taken
        try:
            yield
        finally:
            self._taken = None

    def _forward(
        self, taken: _Taken, function: Any, has_aux: bool, token: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """What the layers gave belongs to the gradient's own trace, and leaves it as `aux`."""
        seen, first, more = self.sightings.seen, len(self.sightings.seen), list[Any]()
        given = dict(enumerate(args))
        with self.sightings.own_work():
            primals = [args[number] for number in taken.numbers]
            if self._is_logged:
                primals, taken.cut_off = noting_cuts(primals)
                given.update(zip(taken.numbers, primals, strict=True))
            taken.places = {id(one): at for at, one in enumerate(jax.tree.leaves(primals))}
        outside, self._trace, self._token = self._trace, get_opaque_trace_state(), token
        try:
            result = function(*given.values(), **kwargs)
        finally:
            self._trace, self._token = outside, None
        value, aux = result if has_aux else (result, None)
        with self.sightings.own_work():
            if getattr(value, "shape", None) == ():  # Else only the caller of `vjp` knows the loss.
                taken.loss = self._new_loss(value)
            more, taken.arrived = self._exits.leave([*seen[first:], taken.loss])
        return value, (aux, more)

    def _saw_gradients(self, taken: _Taken, gradients: Any) -> None:
        """One of data alone, as for an adversarial example, trains nothing."""
        if not self.sightings.settings.is_probe and all(one is None for one in taken.variables):
            return
        loss = taken.loss
        self.sightings.seen.append(loss)
        self._after_backward()
        pairs = enumerate(zip(taken.variables, jax.tree.leaves(gradients), strict=True))
        found = {at: one for at, (variable, one) in pairs if variable is not None}
        loss.variables = [taken.variables[at] for at in found]
        loss.gradients = [None if at in taken.cut_off else one for at, one in found.items()]
        # Else all that they were taken of would seem to flow into the updated weights.
        self._held += found.values()
        self.made_from.update(dict.fromkeys(map(id, found.values()), ()))

    def _outer_key(self, tensor: Any) -> int:
        return id(self._exits.outer(tensor))

    def _scale_of(self, original: Original, optimizer: Any) -> Any:
        """Without an op, which the user's own step would not have."""
        if dynamic := private.loss_scale(optimizer):
            return dynamic[0].value
        return np.float32(getattr(optimizer, "initial_scale", optimizer.loss_scale_factor))

    def _may_be_caught_late(self) -> bool:
        """Of what an op gives now."""
        is_followed = self.is_differentiating and self.is_in_own_graph
        return is_followed and (not self._layers or facts.role_of(self._layers[-1]) in _REUSING)

    def _catch(self, tensor: Any, alone: bool) -> tuple[Any, Gradients] | None:
        gradients: Gradients = {}
        own = weakref.ref(self)  # Else a step without jit would hold all its tensors in a cycle.

        def receive(gradient: Any) -> None:
            if (listener := own()) and listener._taken:
                gradients[listener._taken.loss] = gradient, False

        token = self._token if self.sightings.settings.watches else 0.0
        caught = self._catcher.caught(tensor, token, receive, alone)
        self._link([caught], [tensor])
        return caught, gradients

    def _link(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._held += (*outputs, *inputs)
        for output in outputs:
            self.made_from.setdefault(id(output), [id(one) for one in inputs])
            # `stop_gradient` unwraps a tensor without an op, so the value within leads back to it.
            value = getattr(output, "primal", None)
            if value is not None and all(value is not one for one in inputs):
                self.made_from[id(value)] = [id(output)]


def _scale_in(optimizer: Any, state: Any) -> Any:
    """Of the loss, if the optimizer with this state scales it."""
    if dynamic := private.loss_scale(optimizer):
        return next(
            one for own, one in zip(optimizer.variables, state, strict=True) if own is dynamic[0]
        )
    factor = optimizer.loss_scale_factor
    return None if factor is None else np.float32(factor)
