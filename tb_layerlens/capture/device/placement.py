"""Which tensors take the device's path."""

import math
import os
from collections.abc import Sequence

import numpy as np

from tb_layerlens.records.binning import BIN_ALL_UP_TO

FORCE = "_LAYERLENS_FORCE_DEVICE"
"""With this environment variable set, a CPU counts as a device. It serves tests and benchmarks."""

_SAMPLED_VALUES = 2**19


def is_forced() -> bool:
    return bool(os.environ.get(FORCE))


def is_small(shape: Sequence[int | None]) -> bool:
    """Whether its summary would hold all of a tensor's values anyway."""
    return None not in shape and math.prod(shape) <= BIN_ALL_UP_TO  # type: ignore[arg-type]


def size_of(shape: Sequence[int | None]) -> int:
    return math.prod(size or 0 for size in shape)


def bytes_of(shape: Sequence[int | None], dtype: str) -> int:
    return size_of(shape) * np.dtype(dtype).itemsize


def sampled_examples(shape: Sequence[int | None]) -> int:
    """How many of a batch's first examples cross, for the facts about the data."""
    return max(_SAMPLED_VALUES // math.prod(size or 1 for size in shape[1:]), 1)
