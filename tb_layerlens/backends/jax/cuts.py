"""Finds the weights that a loss does not depend on, for which JAX gives gradients of zero."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from tb_layerlens.backends.keras.sightings import is_float


def noting_cuts(primals: Any) -> tuple[Any, set[int]]:
    """The primals to go on with, and the places of the leaves that no backward pass has reached."""
    leaves, tree = jax.tree.flatten(primals)
    weights = {at: one for at, one in enumerate(leaves) if is_float(one)}
    cut_off = set(weights)

    def forward(own: dict[int, Any]) -> tuple[Any, None]:
        return {at: one.value for at, one in own.items()}, None

    def backward(_: None, gradients: dict[int, Any]) -> tuple[Any]:
        found = {at: one for at, one in gradients.items() if not isinstance(one, SymbolicZero)}
        cut_off.difference_update(found)
        return ({at: found.get(at) for at in gradients},)

    identity = jax.custom_vjp(lambda own: own)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return jax.tree.unflatten(tree, (dict(enumerate(leaves)) | identity(weights)).values()), cut_off
