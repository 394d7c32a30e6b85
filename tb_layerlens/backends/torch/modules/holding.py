"""Tensors that do not hold their values as plain numbers: quantized, cut up or offloaded."""

from typing import Any

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.records.measurement import Absence

_OFFLOADED = Absence(
    "offloaded", "not logged: it is offloaded, and in memory only while it is used"
)
_QUANTIZED = Absence("quantized", "not logged: it is stored quantized, or in a form of its own")
_FLATTENED = Absence(
    "flattened", "not logged: FSDP has cut it up. Use FSDP2 (fully_shard) to see it"
)


def why_unread(tensor: Any) -> Absence | None:
    if tensor.is_meta:
        return _OFFLOADED
    kind = type(private.local_part(tensor))
    if private.is_flat_shard(tensor):
        return _FLATTENED
    if kind in (torch.Tensor, torch.nn.Parameter):
        return _QUANTIZED if tensor.is_quantized else None
    # As with torchao. PyTorch hands out the values of no class that runs its own ops.
    is_own = kind.__torch_dispatch__ != torch.Tensor.__torch_dispatch__
    # bitsandbytes packs four bits a value into a tensor of any type, and scales int8 by the row.
    is_packed = _packing(tensor) or (kind.__name__ == "Int8Params" and tensor.dtype == torch.int8)
    return _QUANTIZED if is_packed or (is_own and kind.numpy is torch.Tensor.numpy) else None


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Of the values that it stands for."""
    return tuple((_packing(tensor) or tensor).shape)


def _packing(tensor: Any) -> Any:
    return getattr(tensor, "quant_state", None)
