"""Layers that hold a PyTorch module or a JAX function, whose weights Keras only numbers."""

import sys
from typing import Any

from tb_layerlens.backends.keras import private


def inner_names(layer: Any) -> dict[int, str]:
    """What the wrapped code calls its weights, by the ids of their variables."""
    if private.wraps_module(layer):
        names = {id(one): name for name, one in layer.module.named_parameters()}
        found = ((one, names.get(id(private.value_of(one)))) for one in layer.weights)
        return {id(one): name for one, name in found if name}
    if private.wraps_function(layer):
        trees = sys.modules["jax"].tree_util
        # In Keras' mode for Flax NNX, a variable is a tree itself.
        nests, is_leaf = (layer.params, layer.state), lambda one: hasattr(one, "trainable")
        leaves = (pair for nest in nests for pair in trees.tree_leaves_with_path(nest, is_leaf))
        return {id(one): trees.keystr(path, simple=True, separator=".") for path, one in leaves}
    return {}
