"""The tensors that leave a step, each in a slot that the outline points to."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.keras.dense.slots import DenseSlots
from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.tensorflow import fusing, kernel, private
from tb_layerlens.backends.tensorflow.arrays import ARRAYS, static_shape
from tb_layerlens.backends.tensorflow.tracing.sightings import stored_values
from tb_layerlens.capture.device.ops import Source
from tb_layerlens.capture.observed import Slot, Tensor
from tb_layerlens.records.measurement import NO_FLAGS, Flag
from tb_layerlens.records.structure import Shape


class Switches(NamedTuple):
    """Variables with which one trace does more or less on a device. None is always on."""

    measuring: Any = None
    examples: Any = None


class Slots(DenseSlots):
    def __init__(self, settings: Settings, switches: Switches) -> None:
        super().__init__(ARRAYS, settings)
        self._switches, self._compiled_rows = switches, settings.compiled_rows
        self.forms: set[fusing.Form] = set()
        """Of the tensors that are measured outside XLA."""

    def first_rows(self, tensor: Any, count: Any) -> Any:
        if private.is_compiling():
            return tensor[:count]
        with tf.device(tensor.device):  # A GPU leaves int32 to the host, and is not waited for.
            return tf.gather(tensor, tf.range(tf.minimum(tf.shape(tensor)[0], count)))

    def examples(self, tensor: Any, count: int) -> Any:
        """They go to the host at once, so that the device need not hold them through the step."""
        if not count or self._switches.examples is None or private.is_compiling():
            return self.first_rows(tensor, count)
        rows = self.first_rows(tensor, self._wanted_examples)
        with tf.device(_host_of(tensor)):
            # The graph optimizer would remove an identity, and so the move.
            return tf.ensure_shape(rows, rows.shape)

    @functools.cached_property
    def _wanted_examples(self) -> Any:
        with tf.device(self._switches.examples.device):
            return tf.cast(self._switches.examples, tf.int32) * self._examples

    def shape(self, tensor: Any) -> Shape | Slot:
        if isinstance(tensor, np.ndarray | tf.RaggedTensor) or tensor.shape.is_fully_defined():
            return static_shape(tensor)
        return self.add(tf.shape(tensor))

    def summary(self, tensor: Any, unit_axis: int | None = None, mask: Any = None) -> Slot:
        def summary() -> Any:
            if not private.is_compiling():
                source, rows = Source(tensor, mask), self._compiled_rows
                self.forms.add(form := fusing.Form.of(source, unit_axis))
                if rows is not None and form.shapes(rows):
                    return fusing.summarize(form, source, rows)
            return kernel.summarize(tensor, unit_axis, mask)

        def skipped() -> Any:
            """XLA wants one shape from both branches, and drops what only gives that shape."""
            return tf.zeros(tf.shape(summary()) if private.is_compiling() else [0], found)

        found = kernel.float_for(tensor.dtype)
        with tf.device(tensor.device):  # A replica's tensor is measured on the replica's device.
            if self._switches.measuring is None:
                return self.add(summary())
            made = tf.cond(self._switches.measuring, summary, skipped)
        return self.add(private.without_evaluating_inputs(made))

    def measured(self, tensor: Any, flags: Flag, unit_axis: int | None, mask: Any) -> Tensor:
        values = stored_values(tensor)
        flags |= Flag.SPARSE if isinstance(tensor, tf.SparseTensor) else NO_FLAGS
        covers = values is tensor and _may_cover(mask, values)
        return self._measured(values, flags, unit_axis, mask if covers else None)


def _host_of(tensor: Any) -> Any:
    return tf.DeviceSpec.from_string(tensor.device).replace(device_type="CPU", device_index=0)


def _may_cover(mask: Any, values: Any) -> bool:
    if not isinstance(mask, tf.Tensor) or not mask.shape.rank or values.shape.rank is None:
        return False
    return bool(mask.shape.is_compatible_with(values.shape[: mask.shape.rank]))
