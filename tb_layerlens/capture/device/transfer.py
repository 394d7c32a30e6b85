"""The one transfer in which all that a step's record needs crosses from a device."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy the names of its types.)
import numpy as np

from tb_layerlens.capture.protocols import Arrays
from tb_layerlens.records.measurement import Array

_MOST_JOINED = 2**19
"""Values of one tensor. Joining copies it on the device."""

_Item = tuple[Any, Any, int]
"""A tensor, its shape and its size."""


@dataclass(slots=True, eq=False)
class Row:
    """One of the summaries in a stack. Taking them apart costs less on the host."""

    stack: Any
    index: int


class Transfer:
    """Tensors on their way to the host. One that was not fetched crosses when it is asked for."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._fetched: dict[int, tuple[Any, Array]] = {}

    def fetch(self, tensors: Iterable[Any]) -> None:
        """One transfer for each device."""
        groups: dict[Hashable, dict[str, list[_Item]]] = defaultdict(lambda: defaultdict(list))
        device_of, describe = self._arrays.device_of, self._arrays.describe
        given = list(tensors)
        stacks = {id(one.stack): one.stack for one in given if type(one) is Row}
        wholes = {id(one): one for one in given if type(one) is not Row} | stacks
        for key, tensor in wholes.items():
            if key not in self._fetched and (device := device_of(tensor)):
                shape, dtype, is_real = describe(tensor)
                size: int = math.prod(shape)  # type: ignore[arg-type]
                if is_real and _fills_bytes(dtype) and (0 < size <= _MOST_JOINED or key in stacks):
                    groups[device][dtype].append((tensor, shape, size))
        # The widest types come first, so that all are aligned.
        orders = [sorted(own.items(), key=lambda x: -_width(x[0])) for own in groups.values()]
        joined = [self._arrays.join([[x[0] for x in own] for _, own in order]) for order in orders]
        for order, rest in zip(orders, map(self._arrays.to_numpy, joined), strict=True):
            for dtype, items in order:
                stop, at = sum(size for _, _, size in items) * _width(dtype), 0
                values, rest = rest[:stop].view(dtype), rest[stop:]
                for tensor, shape, size in items:
                    own, at = values[at : at + size], at + size
                    self._fetched[id(tensor)] = (
                        tensor,
                        own.reshape(shape) if len(shape) != 1 else own,
                    )

    def array(self, tensor: Any) -> Array:
        if known := self._fetched.get(id(tensor)):
            return known[1]
        if type(tensor) is Row:
            return np.asarray(self.array(tensor.stack)[tensor.index])
        return self._arrays.to_numpy(tensor)


@functools.cache
def _fills_bytes(dtype: str) -> bool:
    """A device packs several values of a type like `int4` into one."""
    return not re.search(r"(int|float)[1-6](?!\d)", dtype)


def _width(dtype: str) -> int:
    return np.dtype(dtype).itemsize
