"""PyTorch's tensors as the core's `Arrays`, and as a `Dialect`."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.dense.arrays import DenseArrays, is_real
from tb_layerlens.backends.torch import kernel
from tb_layerlens.backends.torch.private import local_part
from tb_layerlens.capture.device.placement import is_forced
from tb_layerlens.capture.protocols import Memory, Wanted
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.structure import Shape

KEY = "_layerlens_key"
"""The attribute that numbers a tensor. Unlike its `id`, the number is never used again."""
_keys = itertools.count(1)
_FLOAT8_PIECE = 2**22
_NOT_IN_NUMPY = {
    getattr(torch, name): getattr(ml_dtypes, name)
    for name in dir(ml_dtypes)
    if name.startswith(("bfloat", "float8")) and hasattr(torch, name)
}


class TorchArrays(DenseArrays):
    """`value_of` gives a variable's tensor. By default the variables are Keras'."""

    def __init__(self, value_of: Callable[[Any], Any] = private.value_of) -> None:
        self._value_of = value_of

    @property
    def has_devices(self) -> bool:
        return bool(accelerator()) or is_forced()

    def read(self, variables: Sequence[Any], copy: bool = True) -> list[Any]:
        values = [self._value_of(one).detach() for one in variables]
        return self.copies(values) if copy else values

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        """Optimizers change weights in place."""
        return [one.detach().clone() for one in tensors]

    def to_numpy(self, tensor: Any) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        tensor = local_part(tensor).detach().to_dense()
        if narrow := _NOT_IN_NUMPY.get(tensor.dtype):
            bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
            return np.asarray(bits.numpy(force=True).view(narrow))
        return np.asarray(tensor.numpy(force=True))

    def all_finite(self, tensors: Sequence[Any], may_be_infinite: bool) -> Any:
        """Their greatest magnitude takes few launches, and no memory."""
        parts = (part for one in tensors if one.numel() for part in _with_a_norm(one))
        peak = torch.nn.utils.get_total_norm(parts, math.inf)
        return ~peak.isnan() if may_be_infinite else peak.isfinite()

    def add_up(self, tensors: Sequence[Any], rows: Sequence[Any], divisor: Any) -> Any:
        """There is one tensor, which names no row twice."""
        return tensors[0] if divisor is None else tensors[0].float() / divisor

    def device_of(self, tensor: Any) -> Hashable:
        is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        return tensor.device if is_plain and (not tensor.is_cpu or is_forced()) else None

    def summarize(
        self, tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
    ) -> Any:
        return kernel.summarize(tensor, unit_axis, mask, minus)

    def summarize_all(self, wanted: Sequence[Wanted]) -> list[Any]:
        return kernel.summarize_all(wanted)

    def join(self, groups: Sequence[Sequence[Any]]) -> Any:
        with torch.no_grad():
            vectors = (torch.cat([x if x.ndim == 1 else x.ravel() for x in own]) for own in groups)
            joined = torch.cat([one.view(torch.uint8) for one in vectors])
        if not joined.is_cuda:
            return joined
        # Into ordinary memory, the transfer takes five times as long.
        return torch.empty_like(joined, device="cpu", pin_memory=True).copy_(joined)

    def memory(self) -> Memory:
        cuda = torch.cuda
        if not (cuda.is_initialized() and (peak := cuda.max_memory_allocated())):
            return Memory()  # Asking for the free memory would start an unused device.
        return Memory(peak, cuda.mem_get_info()[0] + cuda.memory_reserved())

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and "out of memory" in str(error)


def _with_a_norm(tensor: Any) -> list[Any]:
    """float8 has none, so the peaks of its pieces take its place."""
    if tensor.itemsize > 1:
        return [tensor]
    return [piece.float().abs().max() for piece in tensor.reshape(-1).split(_FLOAT8_PIECE)]


def send_for(number: Any) -> Callable[[], float]:
    """Starts its copy to the host without waiting. The function waits for that copy alone."""
    if isinstance(number, torch.Tensor):
        number = local_part(number).detach()
        if not number.is_cpu:
            on_host = number.to("cpu", non_blocking=number.is_cuda)
            stream = torch.cuda.current_stream(number.device) if number.is_cuda else None
            arrived = stream.record_event() if stream else None
            return lambda: float((arrived and arrived.synchronize()) or on_host)
    value = float(number)
    return lambda: value


@functools.cache
def accelerator() -> str | None:
    """The type of this machine's, found without starting it, which would take memory on it."""
    kind = torch.accelerator.current_accelerator()
    return kind.type if kind and torch.accelerator.device_count() else None


class TorchDialect:
    types: tuple[type, ...] = (torch.Tensor,)

    def key(self, tensor: Any) -> int:
        if isinstance(tensor, np.ndarray | torch.nn.Parameter):  # These outlive the step.
            return -id(tensor)
        return vars(tensor).get(KEY) or vars(tensor).setdefault(KEY, next(_keys))  # type: ignore[no-any-return]

    def values(self, tensor: Any) -> Any:
        return tensor

    def shape(self, tensor: Any) -> Shape:
        return tuple(tensor.shape)

    def is_dense(self, tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray | torch.Tensor) and is_real(tensor)


DIALECT = TorchDialect()
