"""What a probe asks of a Keras model, on any back end."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tb_layerlens.backends.attributes import attributes_kept
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.tree import layers_within


def prepare(model: Any, y: Any) -> None:
    if hasattr(model, "state_sync"):  # Amid an epoch on JAX, the variables are empty.
        model.state_sync()
    if y is not None and not private.is_compiled(model):
        raise ValueError(
            "With y the target is the compiled loss, but the model is not compiled. "
            "Call model.compile(loss=...), or pass target= in place of y."
        )


@contextlib.contextmanager
def python_state_kept(model: Any) -> Iterator[None]:
    """For a model that is built, since building sets attributes that must stay."""
    with contextlib.ExitStack() as scope, layers_kept(list(layers_within(model))):
        scope.callback(undoing_global_seed())
        yield


@contextlib.contextmanager
def layers_kept(layers: Sequence[Any]) -> Iterator[None]:
    """Their own attributes are put back after a probe's pass."""
    with attributes_kept(map(vars, layers)):
        for layer in layers:
            private.preset_name_scope(layer)
        yield


def as_tensors(data: Any, types: tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """A list of numbers is one array; a list of arrays is several inputs."""
    if isinstance(data, dict):
        return {key: as_tensors(value, types, convert) for key, value in data.items()}
    if isinstance(data, list | tuple) and all(getattr(part, "shape", ()) != () for part in data):
        return type(data)(as_tensors(part, types, convert) for part in data)
    return data if data is None or isinstance(data, types) else convert(np.asarray(data))
