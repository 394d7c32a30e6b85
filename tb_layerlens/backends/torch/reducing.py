"""The measuring of a tensor as soon as it is made: it may be changed in place, or be freed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import torch

from tb_layerlens.backends.keras.dense.arrays import dtype_of
from tb_layerlens.backends.torch.arrays import TorchArrays
from tb_layerlens.backends.torch.private import local_part
from tb_layerlens.capture.device.shortage import MeasuredOnHostError
from tb_layerlens.capture.observed import Measured
from tb_layerlens.capture.protocols import Wanted
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import Task
from tb_layerlens.records.measuring import measure_all


class Reduced(NamedTuple):
    """What is left of a tensor. It shares no memory with it."""

    summary: Any
    """A device's, or `Measured`."""
    dtype: str
    examples: Any = None
    scale: Any = None
    """What a device's summary and examples are still to be divided by."""


class Reducer:
    """`examples` says how many are kept of each batch."""

    def __init__(self, arrays: TorchArrays, examples: int) -> None:
        self._arrays, self._examples = arrays, examples
        self.fallback: MeasuredOnHostError | None = None
        """Why the host does a device's work."""

    def batch(
        self, tensor: Any, axes: Axes, has_units: bool, scale: Any = None, mask: Any = None
    ) -> Reduced:
        """Of an activation or its gradient, which is to be divided by `scale`."""
        tensor = local_part(tensor).detach()
        dtype = dtype_of(tensor) if scale is None else dtype_of(_wide(tensor.new_empty(0)))
        moved, unit = tensor, axes.unit if has_units else None
        if axes.batch:
            moved, unit = tensor.movedim(axes.batch, 0), -1 if has_units else None
        is_on_device = self._is_for_device(moved)
        summary = self._tried(self._arrays.summarize, moved, unit, mask) if is_on_device else None
        if summary is not None:
            return Reduced(summary, dtype, self._first_examples(tensor, axes), scale)
        if unit == 1 and not moved.is_contiguous():  # As with `channels_last`.
            moved, unit = moved.movedim(1, -1), -1
        task = Task(self._array(moved, scale), unit)
        task = task if mask is None else task._replace(mask=self._arrays.to_numpy(mask.bool()))
        examples = self._first_examples(tensor, axes)
        examples = examples if examples is None else _unscaled(examples.cpu(), scale)
        return Reduced(Measured(measure_all([task])[0]), dtype, examples)

    def wholes(
        self, tensors: Sequence[Any], scale: Any, helpers: Executor | None = None
    ) -> list[Any]:
        """The summaries of weights' gradients. A device's are still to be divided by `scale`."""
        found: list[Any] = [None] * len(tensors)
        places = [at for at, one in enumerate(tensors) if self._is_for_device(one)]
        summaries = self._tried(self._arrays.summarize_all, [Wanted(tensors[at]) for at in places])
        for at, summary in zip(places, summaries or (), strict=False):
            found[at] = summary
        left = [at for at, summary in enumerate(found) if summary is None]
        # Unscaling makes a copy, so then they take turns.
        for group in [left] if scale is None else [[at] for at in left]:
            tasks = [Task(self._array(tensors[at], scale)) for at in group]
            for at, packed in zip(group, measure_all(tasks, helpers), strict=True):
                found[at] = Measured(packed)
        return found

    def _is_for_device(self, tensor: Any) -> bool:
        arrays = self._arrays
        is_there = arrays.has_devices and arrays.device_of(tensor) and tensor.numel()
        return bool(is_there and not self.fallback)

    def _tried(self, summarize: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return summarize(*arguments)
        except Exception as error:  # It may lack the memory, or an operation.
            self.fallback = MeasuredOnHostError(error, self._arrays)
        return None

    def _array(self, tensor: Any, scale: Any) -> Any:
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
        return self._arrays.to_numpy(_unscaled(tensor, scale))

    def _first_examples(self, tensor: Any, axes: Axes) -> Any:
        if not self._examples:
            return None
        first: Any = axes.first_examples(tensor, self._examples)
        return first.to("cpu", copy=True) if self.fallback else first.clone()


def _wide(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _unscaled(tensor: Any, scale: Any) -> Any:
    return tensor if scale is None else _wide(tensor) / scale.to(tensor.device)
