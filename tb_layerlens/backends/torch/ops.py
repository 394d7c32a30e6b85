"""The function modes through which we hear of each of PyTorch's ops."""

import functools
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tb_layerlens.backends.torch.private import compiler_callback

# These use their input's shape, not its values.
_SHAPE_OPS = (*(f"{x}_like" for x in ("zeros", "ones", "empty", "full", "rand", "randn")), "new_")
_IN_PLACE = ("__setitem__", *(f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "pow")))


class OpListener(Protocol):
    @property
    def hears_ops(self) -> bool: ...

    def before_change(self, tensor: Any) -> None:
        """It is about to be changed in place."""

    def after_op(self, name: str, args: Any, kwargs: Any, outputs: list[Any]) -> None:
        """`outputs` were made from the arguments' values, or changed in place."""


class Ops(TorchFunctionMode):
    def __init__(self, listener: OpListener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, listener = kwargs or {}, self._listener
        if is_dynamo_compiling() or compiler_callback() is not None or not listener.hears_ops:
            return func(*args, **kwargs)
        name, changed = getattr(func, "__name__", ""), []
        is_in_place, uses_values = _kind_of(name)
        if (is_in_place or kwargs.get("inplace")) and args and isinstance(args[0], torch.Tensor):
            listener.before_change(args[0])
            changed = [args[0]]
        result = func(*args, **kwargs)
        if uses_values and (outputs := changed or tensors_in(result)):
            listener.after_op(name, args, kwargs, outputs)
        return result


class ParametersKept(TorchFunctionMode):
    """A scope that copies each parameter before it is first changed, unless it is `known`."""

    def __init__(self, known: Iterable[Any]) -> None:
        super().__init__()
        self._known = set(map(id, known))
        self.values: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and not is_dynamo_compiling() and _kind_of(getattr(func, "__name__", ""))[0]:
            for one in tensors_in(args[0]):
                if isinstance(one, torch.nn.Parameter) and id(one) not in self._known:
                    self._known.add(id(one))
                    self.values.append((one, one.detach().to("cpu", copy=True)))
        return func(*args, **(kwargs or {}))


@functools.cache
def _kind_of(name: str) -> tuple[bool, bool]:
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and name != "requires_grad_", not name.startswith(_SHAPE_OPS)


def tensors_in(nest: Any) -> list[Any]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    return [t for one in nest for t in tensors_in(one)] if isinstance(nest, list | tuple) else []
