"""The outline of a Keras step on PyTorch. Large tensors are measured as they are made.

A stand-in without values then takes the place of each, so that its memory is freed as usual.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tb_layerlens.backends.keras.dense.slots import DenseSlots, covering
from tb_layerlens.backends.keras.outliner import Outliner
from tb_layerlens.backends.keras.sightings import SeenLoss, SeenTensor, Settings, is_float
from tb_layerlens.backends.torch.arrays import DIALECT, KEY, TorchArrays
from tb_layerlens.backends.torch.reducing import Reduced, Reducer
from tb_layerlens.capture.device.placement import is_small
from tb_layerlens.capture.observed import Measured, Slot, Tensor
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import Absence, Flag

_REMAINS = "_layerlens_remains"


class _Remains(NamedTuple):
    """What a stand-in holds of its tensor."""

    reduced: dict[int | None, Reduced]
    """By the key of the mask that it was measured under."""
    extremes: Any
    """They are finite if all values were. None unless that will be asked."""


class TorchSlots(DenseSlots):
    """`examples` says how many are kept of a large tensor. `on_host` includes the host's."""

    def __init__(
        self, arrays: TorchArrays, settings: Settings, examples: int, on_host: bool
    ) -> None:
        super().__init__(arrays, settings)
        self.reducer = Reducer(arrays, examples)
        self._traces_nan, self._on_host = settings.traces_nan, on_host

    def reduces(self, tensor: Any) -> bool:
        is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if self._on_host and is_plain:
            return not is_small(tensor.shape)
        return super().reduces(tensor)

    def sample(self, tensor: Any) -> Slot:
        return super().sample(tensor) if super().reduces(tensor) else self.add(tensor)

    def keep_shape(self, tensor: Any) -> Any:
        """Of a tensor that is not measured."""
        return self._stand_in(tensor, {}, self._traces_nan) if self._holds_much(tensor) else tensor

    def keep_batch(
        self, tensor: Any, unit_axis: int | None, masks: Sequence[Any], scale: Any = None
    ) -> Any:
        """Of an activation or its gradient. A small one is kept whole."""
        if not self.reduces(tensor):
            return tensor.detach().clone() if self._holds_much(tensor) else tensor
        fitting = {_key(own): own for own in (covering(mask, tensor) for mask in masks)}
        how = Axes(0, unit_axis), unit_axis is not None, scale
        reduced = {key: self.reducer.batch(tensor, *how, mask) for key, mask in fitting.items()}
        return self._stand_in(tensor, reduced, self._traces_nan)

    def keep_weight_gradient(self, gradient: Any, loss: SeenLoss) -> Any:
        """Clipping and later passes change it in place."""
        if not self.reduces(gradient):
            return gradient.detach().clone()
        (summary,) = self.reducer.wholes([gradient], loss.scale)
        return self._stand_in(gradient, {None: Reduced(summary, "")}, loss.skips_overflows)

    def first_rows(self, tensor: Any, count: int) -> Any:
        return tensor.detach()[:count].clone()

    def summary(self, tensor: Any, unit_axis: int | None = None, mask: Any = None) -> Slot:
        return self.add(vars(tensor)[_REMAINS].reduced[_key(mask)].summary)

    def _measured(self, values: Any, flags: Flag, unit_axis: int | None, mask: Any) -> Tensor:
        if not self.reduces(values):
            return super()._measured(values, flags, unit_axis, mask)
        summary, dtype, examples, _ = vars(values)[_REMAINS].reduced[_key(mask)]
        return Tensor(self.add(summary), dtype, flags, examples=self.add(examples))

    def _holds_much(self, tensor: Any) -> bool:
        """A small view keeps all of its base alive."""
        is_on_device = bool(self._on_device and self._arrays.device_of(tensor))
        return self.reduces(tensor) or (
            is_on_device and tensor.untyped_storage().nbytes() > tensor.nbytes
        )

    def _stand_in(self, tensor: Any, reduced: dict[int | None, Reduced], is_checked: bool) -> Any:
        extremes = None
        if is_checked and is_float(tensor) and tensor.numel():
            values = tensor.detach() if tensor.itemsize > 1 else tensor.detach().bfloat16()
            extremes = torch.stack([values.amin(), values.amax()])
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        vars(stand_in).update({KEY: DIALECT.key(tensor), _REMAINS: _Remains(reduced, extremes)})
        return stand_in


class TorchOutliner(Outliner):
    why_untaped = Absence(
        "no_tape", "no gradient: no trained weight comes before it, or autograd was off"
    )

    def _gradient(self, seen: SeenTensor, losses: Sequence[SeenLoss]) -> Tensor | Absence:
        found = super()._gradient(seen, losses)
        if isinstance(found, Tensor) and isinstance(self.slots.tensors[found.values], Measured):
            return replace(found, scale=None)  # The host has unscaled it.
        return found

    def _finite(self, tensors: Sequence[Any]) -> Slot:
        pairs = ((one, getattr(one, _REMAINS, None)) for one in tensors)
        return super()._finite([remains.extremes if remains else one for one, remains in pairs])


def _key(mask: Any) -> int | None:
    return None if mask is None else DIALECT.key(mask)
