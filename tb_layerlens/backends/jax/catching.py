"""JAX has no hook on a tensor, so its gradient is caught by an identity in front of its uses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from tb_layerlens.backends.keras.sightings import is_float

Receiver = Callable[[Any], object]
"""Takes a gradient, if the backward pass brings one."""


class Catcher:
    """A tensor may be used before it is tapped or returned. So it gets its identity when it is
    made, and whoever wants its gradient later joins that one.
    """

    def __init__(self) -> None:
        self._prepared: dict[int, tuple[Any, list[Receiver]]] = {}
        """By a tensor's id: itself, which keeps the id its own, and who wants its gradient."""

    def prepared(self, tensor: Any) -> Any:
        """The tensor to go on with. One that the gradient does not follow stays as it is."""
        if not (isinstance(tensor, jax.Array) and hasattr(tensor, "primal") and is_float(tensor)):
            return tensor
        receivers: list[Receiver] = []
        tensor = _identity(lambda gradient: [one(gradient) for one in receivers], tensor, 0.0)
        self._prepared[id(tensor)] = tensor, receivers
        return tensor

    def caught(self, tensor: Any, token: Any, receiver: Receiver, alone: bool = False) -> Any:
        """The tensor to go on with. A gradient that is taken for `token` reaches it in any case.

        With `alone`, the receiver gets only what comes back through the tensor given out.
        """
        if alone or id(tensor) not in self._prepared:
            return _identity(receiver, tensor, token)
        self._prepared[id(tensor)][1].append(receiver)
        return tensor


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _identity(receiver: Receiver, tensor: Any, token: Any) -> Any:
    return tensor


def _backward(receiver: Receiver, _: None, gradient: Any) -> tuple[Any, None]:
    if isinstance(gradient, SymbolicZero):
        return None, None
    receiver(gradient)
    return gradient, None


_identity.defvjp(lambda _, tensor, __: (tensor.value, None), _backward, symbolic_zeros=True)
