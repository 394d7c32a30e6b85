"""Puts tensors into a step's payload, and gets measurements back out of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import device_measuring, private_tf
from tb_layerlens.capture.notes import stored_values
from tb_layerlens.capture.plan import Reading, ShapeRef
from tb_layerlens.records.measurement import NO_FLAGS, Array, Flag, Measurement, Task
from tb_layerlens.records.structure import Shape

Part = Measurement | Task
"""One replica's tensor: measured on its device, or still to be measured on the host."""


@functools.cache
def has_accelerator() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def is_real(tensor: Any) -> bool:
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def static_shape(tensor: Any) -> Shape:
    shape = tf.TensorShape(tensor.shape)
    return () if shape.rank is None else tuple(shape.as_list())


class Payload:
    """The tensors that leave a step.

    With `on_device`, statistics leave in place of activations; `switch` then turns that work off.
    """

    def __init__(self, on_device: bool, examples: int, switch: Any = None) -> None:
        self.tensors: list[Any] = []
        self._places: dict[int, int] = {}
        self._on_device = on_device
        self._examples = examples
        self._switch = switch

    def add(self, tensor: Any) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._places[id(tensor)]

    def shape(self, tensor: Any) -> ShapeRef:
        if isinstance(tensor, np.ndarray | tf.RaggedTensor) or tensor.shape.is_fully_defined():
            return static_shape(tensor)
        return self.add(tf.shape(tensor))

    def reading(
        self, tensor: Any, flags: Flag = NO_FLAGS, unit_axis: int | None = None, mask: Any = None
    ) -> Reading:
        values = stored_values(tensor)
        if isinstance(tensor, tf.SparseTensor):
            flags |= Flag.SPARSE
        if values is not tensor:  # Its first axis no longer counts examples.
            unit_axis = mask = None
        if mask is not None and not _may_cover(mask, values):
            mask = None
        shape, dtype = self.shape(tensor), tensor.dtype.name
        if not self._on_device:
            mask_index = None if mask is None else self.add(mask)
            return Reading(self.add(values), shape, dtype, flags, unit_axis, mask_index)

        def measured() -> Any:
            return device_measuring.packed(values, unit_axis, mask)

        def skipped() -> Any:
            return tf.zeros([device_measuring.packed_size(values, unit_axis)], tf.float64)

        vector = measured() if self._switch is None else tf.cond(self._switch, measured, skipped)
        first = values[: self._examples] if values.shape.rank else values
        flags |= NO_FLAGS if mask is None else Flag.MASKED
        return Reading(self.add(vector), shape, dtype, flags, examples=self.add(first))


class Values:
    """A step's payload, seen from one of its plans."""

    def __init__(self, tensors: Sequence[Any], offset: int) -> None:
        self._tensors = tensors
        self.offset = offset

    def tensor(self, index: int) -> Any:
        return self._tensors[self.offset + index]

    def array(self, index: int) -> Array:
        return private_tf.view(self.tensor(index))

    def shape(self, shape: ShapeRef) -> Shape:
        return tuple(self.array(shape).tolist()) if isinstance(shape, int) else shape

    def whole(self, reading: Reading) -> Array | None:
        """All examples, or the first ones if a device measured it. None unless it is dense."""
        if reading.flags & Flag.SPARSE or None in self.shape(reading.shape):
            return None
        return self.array(reading.index if reading.examples is None else reading.examples)

    def mask(self, reading: Reading) -> Array | None:
        if reading.mask is None:
            return None
        mask = self.array(reading.mask).astype(bool, copy=False)
        return mask if mask.shape == self.array(reading.index).shape[: mask.ndim] else None

    def part(self, reading: Reading) -> Part:
        array = self.array(reading.index)
        zeros = 0
        if reading.flags & Flag.SPARSE:
            stored = array.size if reading.examples is None else int(array[0])
            zeros = math.prod(size or 0 for size in self.shape(reading.shape)) - stored
        if reading.examples is not None:
            return device_measuring.unpack(array, reading.flags, zeros)
        return Task(array, reading.unit_axis, self.mask(reading), zeros, reading.flags)


def tensor_part(tensor: Any, on_device: bool, flags: Flag = NO_FLAGS, more_zeros: int = 0) -> Part:
    """An eager tensor is measured where it lives."""
    if on_device:
        return device_measuring.unpack(device_measuring.packed(tensor).numpy(), flags, more_zeros)
    return Task(private_tf.view(tensor), None, None, more_zeros, flags)


def update_part(before: Any, after: Any, on_device: bool) -> Part:
    if not on_device:
        return Task(private_tf.view(after), minus=private_tf.view(before))
    wide = tf.float64 if before.dtype.size > 4 or not before.dtype.is_floating else tf.float32
    return tensor_part(tf.cast(after, wide) - tf.cast(before, wide), on_device)


def _may_cover(mask: Any, values: Any) -> bool:
    if not isinstance(mask, tf.Tensor) or not mask.shape.rank or values.shape.rank is None:
        return False
    return bool(mask.shape.is_compatible_with(values.shape[: mask.shape.rank]))
