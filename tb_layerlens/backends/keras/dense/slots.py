"""The tensors that leave a step, each in a slot that the outline points to."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.capture.device.placement import bytes_of, is_small, sampled_examples
from tb_layerlens.capture.observed import Slot, Tensor
from tb_layerlens.capture.protocols import Arrays
from tb_layerlens.records.measurement import Flag
from tb_layerlens.records.structure import Shape


class DenseSlots:
    """Of a large tensor on a device, a summary and the first examples leave in its place."""

    def __init__(self, arrays: Arrays, settings: Settings) -> None:
        self.tensors: list[Any] = []
        self._slots: dict[int, Slot] = {}
        self._arrays = arrays
        self._on_device = settings.on_device and arrays.has_devices
        self._examples = 0 if settings.is_validation else settings.examples
        self._room: dict[Hashable, int] = defaultdict(lambda: settings.snapshot_bytes)
        """For examples, on each device. Once they take more, no snapshot will hold them."""
        self._reduced: dict[tuple[int, int | None, int], tuple[Any, Any, Slot, Slot]] = {}
        """A layer that holds others often gives out their tensor, which is measured once."""

    def add(self, tensor: Any) -> Slot:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = Slot(len(self.tensors))
            self.tensors.append(tensor)
        return self._slots[id(tensor)]

    def finished(self) -> Sequence[Any]:
        """The tensors, once all have been added."""
        return self.tensors

    def reduces(self, tensor: Any) -> bool:
        return (
            self._on_device
            and not is_small(self._arrays.describe(tensor).shape)
            and bool(self._arrays.device_of(tensor))
        )

    def sample(self, tensor: Any) -> Slot:
        if self.reduces(tensor):
            tensor = self.first_rows(tensor, sampled_examples(self._arrays.describe(tensor).shape))
        return self.add(tensor)

    def first_rows(self, tensor: Any, count: int) -> Any:
        """Not as a view, which would keep all of the tensor alive."""
        return tensor[:count]

    def examples(self, tensor: Any, count: int) -> Any:
        """For a snapshot."""
        return self.first_rows(tensor, count)

    def shape(self, tensor: Any) -> Shape | Slot:
        return tuple(tensor.shape)

    def summary(self, tensor: Any, unit_axis: int | None = None, mask: Any = None) -> Slot:
        return self.add(self._arrays.summarize(tensor, unit_axis, mask))

    def measured(self, tensor: Any, flags: Flag, unit_axis: int | None, mask: Any) -> Tensor:
        return self._measured(tensor, flags, unit_axis, covering(mask, tensor))

    def _measured(self, values: Any, flags: Flag, unit_axis: int | None, mask: Any) -> Tensor:
        shape, dtype, _ = self._arrays.describe(values)
        if not self.reduces(values):
            return Tensor(self.add(values), dtype, flags, None if mask is None else self.add(mask))
        if (key := (id(values), unit_axis, id(mask))) not in self._reduced:
            first = self.add(self._first_examples(values) if shape else values)
            self._reduced[key] = values, mask, self.summary(values, unit_axis, mask), first
        summary, first = self._reduced[key][2:]
        return Tensor(summary, dtype, flags, examples=first)

    def _first_examples(self, values: Any) -> Any:
        device = self._arrays.device_of(values)
        first = self.examples(values, self._examples if self._room[device] > 0 else 0)
        (batch, *others), dtype, _ = self._arrays.describe(values)
        rows = min(self._examples, batch or 1)  # It may be left open.
        self._room[device] -= bytes_of([rows, *others], dtype)
        return first


def covering(mask: Any, tensor: Any) -> Any:
    """The mask, if it is one over the tensor's leading axes."""
    covers = mask is not None and tuple(mask.shape) == tuple(tensor.shape[: len(mask.shape)])
    return mask if covers else None
