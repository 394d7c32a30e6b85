"""The part of `Arrays` that Keras' own ops can do."""

import functools
from collections.abc import Sequence
from typing import Any

from tb_layerlens.backends.keras.private import keras_ops
from tb_layerlens.capture.protocols import TensorType


class DenseArrays:
    def describe(self, tensor: Any) -> TensorType:
        return TensorType(tuple(tensor.shape), *_about(tensor.dtype))

    def add_up(self, tensors: Sequence[Any], rows: Sequence[Any], divisor: Any) -> Any:
        (whole,) = tensors
        return whole if divisor is None else keras_ops().cast(whole, "float32") / divisor


def dtype_of(tensor: Any) -> str:
    return _about(tensor.dtype)[0]


def is_real(tensor: Any) -> bool:
    return _about(tensor.dtype)[1]


@functools.cache  # NumPy takes long to name a type.
def _about(dtype: Any) -> tuple[str, bool]:
    name = str(dtype).removeprefix("torch.")
    is_packed = name.endswith("_x2")  # Two numbers share each place.
    return name, name.startswith(("float", "bfloat", "int", "uint", "bool")) and not is_packed
