"""Tensors that do not hold their values as plain numbers: quantized, or not in memory."""

from typing import Any

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.structure import Shape

_OFFLOADED = Absence(
    "offloaded", "not logged: it is offloaded, and in memory only while it is used"
)
_QUANTIZED = Absence("quantized", "not logged: it is stored quantized, or in a form of its own")


def why_unread(tensor: Any) -> Absence | None:
    if tensor.is_meta:
        return _OFFLOADED
    kind = type(private.local_part(tensor))
    if kind in (torch.Tensor, torch.nn.Parameter):
        return _QUANTIZED if tensor.is_quantized else None
    # As with torchao. PyTorch hands out the values of no class that runs its own ops.
    is_own = kind.__torch_dispatch__ != torch.Tensor.__torch_dispatch__
    # bitsandbytes packs four bits a value into a tensor of any type, and scales int8 by the row.
    is_packed = _packing(tensor) or (kind.__name__ == "Int8Params" and tensor.dtype == torch.int8)
    return _QUANTIZED if is_packed or (is_own and kind.numpy is torch.Tensor.numpy) else None


def shape_of(tensor: Any) -> Shape:
    """Of the values that it stands for."""
    return tuple((_packing(tensor) or tensor).shape)


def _packing(tensor: Any) -> Any:
    return getattr(tensor, "quant_state", None)
