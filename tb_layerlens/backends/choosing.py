"""The one place that picks a back end, and imports its framework."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tb_layerlens.backends.functions import FunctionCall
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.errors import LayerLensError, install_hint


def backend_for(model: Any) -> Any:
    """A back end's `backend` module, which has `Fit` and `probe`."""
    if is_module(model):
        return _imported("torch", "modules.probe")
    return _imported(_supported(keras_private.backend_of(model)), "backend")


def loop_class(train_step: Callable[..., Any], model: Any) -> Any:
    """Without a model it goes by Keras' back end, unless the step is TensorFlow's."""
    name = keras_private.backend_of(model)
    if not keras_private.is_layer(model):
        is_tensorflows = "tensorflow" in FunctionCall(train_step, {"model": model}, 0).packages()
        keras = keras_private.backend_in_use()
        name = keras if keras in ("jax", "torch") and not is_tensorflows else name
    return _imported(_supported(name), "loop").Loop


def _supported(name: str) -> str:
    if name not in ("tensorflow", "jax", "torch"):
        raise LayerLensError(
            f"Keras' {name} back end is not supported. Use tensorflow, jax or torch."
        )
    return name


def _imported(name: str, module: str) -> Any:
    try:
        return import_module(f"tb_layerlens.backends.{name}.{module}")
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"Recording needs {name}: {install_hint(name)}. "
            "Reading, viewing and Writer work without it.",
            name=name,
        ) from error


def lens_class() -> Any:
    return _imported("torch", "modules.lens").Lens


def is_module(model: Any) -> bool:
    """On its PyTorch back end, a layer of Keras is a module too, but does not count as one."""
    is_of_torch = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    return is_of_torch and not keras_private.is_layer(model)


def is_plain_function(model: Any) -> bool:
    return not (is_module(model) or keras_private.is_layer(model))


def function_backend_for(call: FunctionCall) -> Any:
    """The `function_probe` of the framework that the arguments, or else the code, belong to."""
    keras = keras_private.backend_in_use()
    known = {"tensorflow": "tensorflow", "torch": "torch", "jax": "jax", "jaxlib": "jax"}
    packages = [keras if one == "keras" else one for one in call.packages()]
    packages += [keras, *filter(sys.modules.get, known)]
    name = next((known[one] for one in packages if one in known), None)
    return _imported(name or next(filter(find_spec, known), "tensorflow"), "function_probe")
