"""The measuring of a step's tensors in stacks of one shape.

Each use of the kernel adds about 200 instructions for XLA to compile, and ten launches on a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tb_layerlens.backends.jax import kernel
from tb_layerlens.backends.keras.dense.slots import DenseSlots
from tb_layerlens.capture.device.reducing import LEAST_BUDGET
from tb_layerlens.capture.observed import Slot

_MOST_TENSORS = 16
_UNIT_BYTES = 3
"""For each value, what a GPU may store on the way to the units' counts."""
_SAMPLE_BYTES, _MASKED_SAMPLE_BYTES = 250_000, 1_000_000


class _Wanted(NamedTuple):
    tensor: Any
    unit_axis: int | None
    mask: Any


class StackingSlots(DenseSlots):
    """For a compiled step on one device: shards that lie otherwise would be moved to be stacked."""

    def summary(self, tensor: Any, unit_axis: int | None = None, mask: Any = None) -> Slot:
        return self.add(_Wanted(tensor, unit_axis, mask))

    def finished(self) -> Sequence[Any]:
        tensors = list(self.tensors)
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for at, one in enumerate(tensors):
            if isinstance(one, _Wanted):
                alike[jax.typeof(one.tensor), one.unit_axis, id(one.mask)].append(at)
        for places in alike.values():
            first, unit_axis, mask = tensors[places[0]]
            height = stack_height(first, unit_axis, mask)
            # Neighbours are made at about the same time, and equal stacks share their code.
            for own in np.array_split(places, math.ceil(len(places) / height)):
                found = kernel.summarize_stacked([tensors[x].tensor for x in own], unit_axis, mask)
                for at, summary in zip(own, found, strict=True):
                    tensors[at] = summary
        return tensors


def stack_height(tensor: Any, unit_axis: int | None, mask: Any) -> int:
    """How many such tensors fit into the memory that any one may take, if XLA stores the stack."""
    value_bytes = max(tensor.dtype.itemsize, 4) + _UNIT_BYTES * (unit_axis is not None)
    size = tensor.size * value_bytes + (_SAMPLE_BYTES if mask is None else _MASKED_SAMPLE_BYTES)
    return max(min(LEAST_BUDGET // int(size), _MOST_TENSORS), 1)
