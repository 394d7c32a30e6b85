"""The measuring of a step's tensors in stacks of one shape.

Each use of the kernel adds about 200 instructions for XLA to compile, and ten launches on a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from tb_layerlens.backends.jax import kernel
from tb_layerlens.backends.keras.dense.slots import DenseSlots
from tb_layerlens.capture.device.reducing import LEAST_BUDGET
from tb_layerlens.capture.device.transfer import Row
from tb_layerlens.capture.observed import Slot
from tb_layerlens.capture.protocols import Wanted

_MOST_TENSORS = 16
_UNIT_BYTES = 3
"""For each value, what a GPU may store on the way to the units' counts."""
_SAMPLE_BYTES, _MASKED_SAMPLE_BYTES = 250_000, 1_000_000


class StackingSlots(DenseSlots):
    """For a compiled step on one device."""

    def summary(self, tensor: Any, unit_axis: int | None = None, mask: Any = None) -> Slot:
        return self.add(Wanted(tensor, unit_axis, mask))

    def finished(self) -> Sequence[Any]:
        found = iter(summarize_all([one for one in self.tensors if isinstance(one, Wanted)]))
        return [next(found) if isinstance(one, Wanted) else one for one in self.tensors]


def summarize_all(wanted: Sequence[Wanted]) -> list[Any]:
    found: list[Any] = [None] * len(wanted)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at, one in enumerate(wanted):
        alike[_kind_of(one) or at].append(at)
    for places in alike.values():
        first, unit_axis, mask, minus = wanted[places[0]]
        height = stack_height(first, unit_axis, mask, minus)
        # Neighbours are made at about the same time, and equal stacks share their code.
        for own in np.array_split(places, math.ceil(len(places) / height)):
            if len(own) == 1:
                found[own[0]] = kernel.summarize(*wanted[own[0]])
                continue
            minuses = () if minus is None else [wanted[at].minus for at in own]
            with jax.disable_jit(False):
                tensors = [wanted[at].tensor for at in own]
                stack = kernel.summarize_stacked(tensors, unit_axis, mask, minuses)
            for index, at in enumerate(own):
                found[at] = Row(stack, index)
    return found


def _kind_of(wanted: Wanted) -> Hashable:
    """None for shards, which would be moved to be stacked."""
    tensor, unit_axis, mask, minus = wanted
    devices = () if isinstance(tensor, jax.core.Tracer) else tuple(tensor.devices())
    kind = jax.typeof(tensor), unit_axis, id(mask), minus is None or jax.typeof(minus), devices
    return None if len(devices) > 1 else kind


def stack_height(tensor: Any, unit_axis: int | None, mask: Any, minus: Any = None) -> int:
    """How many such tensors fit into the memory that any one may take, if XLA stores the stack."""
    value_bytes = max(tensor.dtype.itemsize, 4) * (1 + (minus is not None))
    value_bytes += _UNIT_BYTES * (unit_axis is not None)
    size = tensor.size * value_bytes + (_SAMPLE_BYTES if mask is None else _MASKED_SAMPLE_BYTES)
    return max(min(LEAST_BUDGET // int(size), _MOST_TENSORS), 1)
