"""TensorFlow's tensors and variables as the core's `Arrays`."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.tensorflow import fusing, kernel, private
from tb_layerlens.capture.device.ops import Source
from tb_layerlens.capture.device.placement import is_forced
from tb_layerlens.capture.protocols import Memory, TensorType, Wanted
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.structure import Shape


class TensorFlowArrays:
    def __init__(self) -> None:
        self._kernel = fusing.EagerKernel()

    @property
    def has_devices(self) -> bool:
        return _has_accelerator() or is_forced()

    def describe(self, tensor: Any) -> TensorType:
        if isinstance(tensor, np.ndarray):
            return TensorType(tensor.shape, tensor.dtype.name, True)
        return TensorType(static_shape(tensor), tensor.dtype.name, is_real(tensor))

    def read(self, variables: Sequence[Any], copy: bool = True) -> list[Any]:
        return read_all(variables)

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        """A variable whose buffer is held gets a new one when it is assigned."""
        return list(tensors)

    def to_numpy(self, tensor: Any) -> Array:
        return tensor if isinstance(tensor, np.ndarray) else private.view(tensor)

    def all_finite(self, tensors: Sequence[Any], may_be_infinite: bool) -> Any:
        if device_of(tensors[0]):
            check = _finite_check(tuple(one.dtype for one in tensors), may_be_infinite)
            with tf.device(tensors[0].device), private.off_the_record():
                return check(*tensors)
        arrays = map(private.view, tensors)
        checks = (~np.isnan(one) if may_be_infinite else np.isfinite(one) for one in arrays)
        return np.asarray(all(one.all() for one in checks))

    def add_up(self, tensors: Sequence[Any], rows: Sequence[Any], divisor: Any) -> Any:
        if rows:
            distinct, places = tf.unique(tf.concat(rows, 0))
            whole = tf.math.unsorted_segment_sum(tf.concat(tensors, 0), places, tf.size(distinct))
        else:
            whole = tensors[0] if len(tensors) == 1 else tf.add_n(tensors)
        return whole if divisor is None else unscaled(whole, divisor)

    def device_of(self, tensor: Any) -> Hashable:
        return device_of(tensor)

    def summarize(
        self, tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
    ) -> Any:
        return self._kernel.summarize(Source(tensor, mask, minus), unit_axis)

    def summarize_all(self, wanted: Sequence[Wanted]) -> list[Any]:
        return [self.summarize(*one) for one in wanted]

    def join(self, groups: Sequence[Sequence[Any]]) -> Any:
        with tf.device(groups[0][0].device), private.off_the_record():
            return kernel.joined([_bytes(kernel.joined(own)) for own in groups])

    def memory(self) -> Memory:
        try:
            names = (one.name for one in tf.config.list_logical_devices("GPU"))
            peak = max(tf.config.experimental.get_memory_info(one)["peak"] for one in names)
            return Memory(peak, min(private.memory_limits("GPU")))
        except ValueError:
            return Memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)


ARRAYS = TensorFlowArrays()


def device_of(tensor: Any) -> str | None:
    """A trace's tensor is on a device unless it was placed on the host."""
    if isinstance(tensor, np.ndarray):
        return None
    name: str = getattr(tensor, "backing_device", None) or tensor.device or "the trace's"
    return name if "CPU" not in name or is_forced() else None


def runs_on_device(inputs: Sequence[Any]) -> bool:
    """Whether a function does, given its arguments and captures. It follows its variables."""
    if not ARRAYS.has_devices:
        return False
    places = [one.device for one in inputs if one.dtype == tf.resource and one.device]
    return is_forced() or any("CPU" not in one for one in places or [private.device_scope()])


@functools.cache
def _has_accelerator() -> bool:
    return any(one.device_type != "CPU" for one in tf.config.list_logical_devices())


@functools.lru_cache(maxsize=8)
def _finite_check(dtypes: Sequence[Any], may_be_infinite: bool) -> Any:
    def layerlens_all_finite(*tensors: Any) -> Any:
        checks = (~tf.math.is_nan(x) if may_be_infinite else tf.math.is_finite(x) for x in tensors)
        return tf.reduce_all(list(map(tf.reduce_all, checks)))

    specs = [tf.TensorSpec(None, one) for one in dtypes]
    return private.shared_function(layerlens_all_finite, specs)


def _bytes(vector: Any) -> Any:
    return tf.cast(vector, tf.uint8) if vector.dtype == tf.bool else tf.bitcast(vector, tf.uint8)


def is_real(tensor: Any) -> bool:
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def static_shape(tensor: Any) -> Shape:
    shape = tf.TensorShape(tensor.shape)
    return () if shape.rank is None else tuple(shape.as_list())


def unscaled(tensor: Any, scale: Any) -> Any:
    wide = kernel.float_for(tensor.dtype)
    return tf.cast(tensor, wide) / tf.cast(scale, wide)


def read(variable: Any) -> Any:
    """Shares the variable's buffer until it is next assigned. Enters no collective."""
    values = [private.read_handle(part.handle, part.dtype) for part in private.parts_of(variable)]
    if len(values) > 1 and variable.synchronization == tf.VariableSynchronization.ON_READ:
        if variable.aggregation == tf.VariableAggregation.MEAN:
            return tf.add_n(values) / len(values)
        if variable.aggregation == tf.VariableAggregation.SUM:
            return tf.add_n(values)
    return values[0]


def read_number(variable: Any) -> float:
    return private.total(read(variable))


def read_all(variables: Sequence[Any]) -> list[Any]:
    is_plain = not any(hasattr(variable, "values") for variable in variables)
    if len(variables) < 2 or not is_plain or _has_accelerator():
        return list(map(read, variables))
    handles = [variable.handle for variable in variables]
    if len({handle.device for handle in handles}) > 1:
        return list(map(read, variables))
    return private.read_handles(handles, [variable.dtype for variable in variables])
