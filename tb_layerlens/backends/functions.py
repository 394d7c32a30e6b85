"""A plain function's call in a probe: how `x` and `y` become its arguments, on any framework."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tb_layerlens.backends.keras.sightings import suffixed
from tb_layerlens.records.names import call_name


@dataclass(frozen=True)
class FunctionCall:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    """By name. Python's numbers, and lists of them, have become NumPy arrays."""
    positional: int
    """How many of them, from the first, are passed by position."""

    def run(self, arguments: Mapping[str, Any]) -> Any:
        pairs, count = list(arguments.items()), self.positional
        return self.function(*(value for _, value in pairs[:count]), **dict(pairs[count:]))

    def clues(self) -> list[Any]:
        """What tells its framework and device: the arguments, the function, and what it uses."""
        leaves: list[Any] = []
        mapped(self.arguments, lambda _, leaf: leaves.append(leaf))
        return [*leaves, self.function, *names_used_by(self.function).values()]

    def packages(self) -> list[str]:
        return [one for clue in self.clues() for one in _packages(clue)]


def call_of(function: Callable[..., Any], x: Any, y: Any, training: bool) -> FunctionCall:
    """`x` is the one argument, or holds several. `y` is one more."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in one.
        signature = inspect.signature(lambda *args: None)
    if training and "training" not in signature.parameters:
        raise ValueError("training=True is passed on to a function, but this one does not take it.")
    extra = {"training": training} if "training" in signature.parameters else {}
    ways: list[tuple[Any, Any]] = [((x,), {})]
    if isinstance(x, list | tuple):
        ways.insert(0 if type(x) is tuple else 1, (x, {}))
    elif isinstance(x, dict) and y is None:
        ways.append(((), x))
    for given, keywords in ways:
        args = (*given, y) if y is not None else given
        with contextlib.suppress(TypeError):
            signature.bind(*args, **keywords, **extra)
            break
    else:
        raise TypeError(
            f"The function takes {signature}, which x does not fit. "
            "Pass several arguments as a tuple: ll.probe(function, (a, b))."
        )
    own = signature.parameters.values()
    names = [
        one.name for one in own if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]
    if len(names) < len(args):
        names = ["x"] if len(args) == 1 else [f"x:{at}" for at in range(len(args))]
    arguments = dict(zip(names, args, strict=False)) | keywords
    return FunctionCall(function, mapped(arguments, _as_array) | extra, len(args))


def mapped(arguments: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """With each leaf changed. `change` also gets its name, such as `params:kernel`."""
    return {name: _mapped(name, nest, change) for name, nest in arguments.items()}


def _mapped(name: str, nest: Any, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(nest, dict):
        return {key: _mapped(f"{name}:{key}", part, change) for key, part in nest.items()}
    if isinstance(nest, list | tuple) and not _is_list_of_numbers(nest):
        parts = [_mapped(f"{name}:{at}", part, change) for at, part in enumerate(nest)]
        return getattr(nest, "_make", type(nest))(parts)
    return change(name, nest)


def names_used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """What the function's code refers to from outside itself."""
    function = inspect.unwrap(function)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return {}
    with contextlib.suppress(ValueError):  # A name that has no value yet.
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


class TapNames:
    """Names the tensors of taps as a training does: `cell`, `cell#2`, `pair:0`."""

    def __init__(self, types: tuple[type, ...]) -> None:
        self._types = types
        self._calls: Counter[str] = Counter()

    def of(self, name: str, nest: Any) -> list[tuple[str, Any]]:
        self._calls[name] += 1
        call = call_name(name, self._calls[name])
        return [(call + suffix, one) for suffix, one in suffixed(nest, self._types)]


def _packages(thing: Any) -> list[str]:
    """Those that a module, a function, or an object's classes come from."""
    own = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    modules = (own, *(base.__module__ for base in type(thing).__mro__))
    return [str(one).partition(".")[0] for one in modules]


def _is_list_of_numbers(nest: Any) -> bool:
    parts = nest if isinstance(nest, list) else ()
    return bool(parts) and all(isinstance(p, int | float) or _is_list_of_numbers(p) for p in parts)


def _as_array(_: str, leaf: Any) -> Any:
    """A lone 2 is a place to take the gradient at, but whole numbers in a list are indexes."""
    if isinstance(leaf, np.generic):
        return np.asarray(leaf)
    if isinstance(leaf, list):
        array = np.asarray(leaf)
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    return np.asarray(leaf, np.float32) if type(leaf) in (int, float) else leaf
