"""The values of a traced function's variables, kept to be put back later."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.backends.tensorflow import arrays, private


class Handle(NamedTuple):
    resource: Any
    dtype: Any

    def read(self) -> Any:
        return private.read_handle(self.resource, self.dtype)


State = list[tuple[Handle, Any]]


def handles_among(tensors: Iterable[Any]) -> list[Handle]:
    resources = (tensor for tensor in tensors if tensor.dtype == tf.resource)
    return [Handle(one, dtype) for one in resources if (dtype := private.variable_dtype(one))]


def save(handles: Iterable[Handle], on_device: bool = False) -> State:
    """Where the values stay, nothing is copied until a variable is assigned."""
    values = ((handle, handle.read()) for handle in handles)
    if on_device or not arrays.ARRAYS.has_devices:
        return list(values)
    return [(handle, _on_host(one) if arrays.device_of(one) else one) for handle, one in values]


def size_in_bytes(handles: Iterable[Handle]) -> int:
    return sum(private.size_in_bytes(handle.read()) for handle in handles)


def restore(state: State) -> None:
    for handle, value in state:
        tf.raw_ops.AssignVariableOp(resource=handle.resource, value=value)


def _on_host(tensor: Any) -> Any:
    with tf.device("CPU:0"):
        return tf.identity(tensor)
