"""The weights of a model in memory, found by its attributes so that Keras is never imported."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tb_layerlens.checkpoints.entries import WEIGHT, Checkpoint, Entry


def from_memory(source: Any) -> Checkpoint:
    """From a Keras model or layer, a `tf.Module`, or a mapping of names to arrays."""
    label = getattr(source, "name", None) or type(source).__name__
    if isinstance(source, Mapping):
        named = [(str(name), value) for name, value in source.items()]
    elif hasattr(source, "weights") and hasattr(source, "get_config"):
        named = list(_layer_weights(source, "", set()))
        if not named and not getattr(source, "built", True):
            raise ValueError(f"The model {label!r} has no weights yet. Build it or call it first.")
    elif hasattr(source, "variables") and hasattr(source, "submodules"):
        named = [(re.sub(r":\d+$", "", variable.name), variable) for variable in source.variables]
    else:
        raise TypeError(
            f"Cannot take weights from a {type(source).__name__}. "
            "Pass a path, an opened checkpoint, a Keras model or a dict of arrays."
        )
    entries = [
        Entry(name, name, WEIGHT, np.asarray(value.numpy() if hasattr(value, "numpy") else value))
        for name, value in named
    ]
    return Checkpoint(str(label), "in memory", entries)


def _layer_weights(layer: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A weight belongs to the innermost layer that has it, at the first place where that is."""
    if id(layer) in seen:
        return
    seen.add(id(layer))
    inner = getattr(layer, "layers", None)
    if not (isinstance(inner, list) and hasattr(layer, "fit")):  # Only a model lists its layers.
        inner = layer._flatten_layers(include_self=False, recursive=False)
    for child in inner:
        yield from _layer_weights(child, f"{prefix}{child.name}/", seen)
    # Keras 2 counts the tallies of a layer's metrics among its weights.
    seen.update(id(tally) for metric in layer.metrics for tally in metric.variables)
    for weight in layer.weights if layer.built or not hasattr(layer, "fit") else ():
        if id(weight) not in seen:
            seen.add(id(weight))
            yield prefix + re.sub(r":\d+$", "", weight.name).rpartition("/")[2], weight
