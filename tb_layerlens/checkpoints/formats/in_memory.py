"""The weights of a model in memory, found by its attributes so that Keras is never imported."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tb_layerlens.checkpoints.entries import WEIGHT, Array, Checkpoint, Entry
from tb_layerlens.checkpoints.formats import torch_modules
from tb_layerlens.checkpoints.formats.keras_layers import SavedLayer, kind_of


def from_memory(source: Any, as_saved: bool = False) -> Checkpoint:
    """From a Keras model or layer, a `tf.Module`, an `nn.Module`, or a mapping of names to arrays.

    `as_saved` gives what Keras would put into its own files, where LoRA is merged into the kernels.
    """
    label = getattr(source, "name", None) or type(source).__name__
    if isinstance(source, Mapping):
        named = list(_flattened(source, ""))
    elif hasattr(source, "weights") and hasattr(source, "get_config"):
        if hasattr(source, "state_sync"):  # Amid an epoch on JAX, the variables are empty.
            source.state_sync()
        named = list(_layer_weights(source, "", set(), as_saved))
        if not named and not getattr(source, "built", True):
            raise ValueError(f"The model {label!r} has no weights yet. Build it or call it first.")
    elif torch_modules.is_module(source):  # After Keras, whose layers can be modules too.
        return Checkpoint(type(source).__name__, "in memory", torch_modules.module_entries(source))
    elif hasattr(source, "variables") and hasattr(source, "submodules"):
        named = [(re.sub(r":\d+$", "", variable.name), variable) for variable in source.variables]
    else:
        raise TypeError(
            f"Cannot take weights from a {type(source).__name__}. "
            "Pass a path, a checkpoint, a Keras model, a PyTorch module or a dict of arrays."
        )
    entries = [Entry(name, name, WEIGHT, _array(name, value)) for name, value in named]
    return Checkpoint(str(label), "in memory", entries)


def _flattened(nest: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in nest.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _array(name: str, value: Any) -> Array:
    if torch_modules.is_tensor(value):
        return torch_modules.to_numpy(name, value)
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _layer_weights(
    layer: Any, prefix: str, seen: set[int], as_saved: bool
) -> Iterator[tuple[str, Any]]:
    """A weight belongs to the innermost layer that has it, at the first place where that is."""
    if id(layer) in seen:
        return
    seen.add(id(layer))
    # Keras 2 counts the tallies of a layer's metrics among its weights.
    seen.update(id(tally) for metric in layer.metrics for tally in metric.variables)
    for child in _inner_layers(layer):
        yield from _layer_weights(child, f"{prefix}{child.name}/", seen, as_saved)
    is_packed = any(getattr(layer, one, None) for one in ("lora_enabled", "quantization_mode"))
    # Keras only numbers the variables of a wrapped module, and has none for its buffers.
    if (as_saved and is_packed) or type(layer).__name__ == "TorchModuleWrapper":
        seen.update(map(id, _weights(layer)))
        yield from ((prefix + name, value) for name, value in _saved_weights(layer))
    for weight in _weights(layer):
        if id(weight) not in seen:
            seen.add(id(weight))
            yield prefix + re.sub(r":\d+$", "", weight.name).rpartition("/")[2], weight


def _saved_weights(layer: Any) -> Iterator[tuple[str, Any]]:
    """Under the names that they get when they are read from a file."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    arrays = list(map(sys.modules["keras"].ops.convert_to_numpy, store.values()))
    saved = SavedLayer(layer.name, kind_of(type(layer).__name__))
    return zip((arrays and saved.weight_names(arrays, False)) or store, arrays, strict=False)


def _inner_layers(layer: Any) -> list[Any]:
    """Keras lists only a model's layers, so those of others are found among their attributes."""
    listed = getattr(layer, "layers", None)
    if isinstance(listed, list) and hasattr(layer, "fit"):
        return listed
    found, seen = [], set()
    waiting, own = list(vars(layer).values())[::-1], set(map(id, _weights(layer)))
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            waiting += list(value.values() if isinstance(value, dict) else value)[::-1]
        elif _is_layer(value) and own.issuperset(map(id, _weights(value))):  # Else it is outside.
            found.append(value)
    return found


def _is_layer(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("weights", "get_config", "metrics"))


def _weights(layer: Any) -> list[Any]:
    return layer.weights if layer.built or not hasattr(layer, "fit") else []
