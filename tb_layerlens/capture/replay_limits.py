"""How much a `History` may keep."""

import math
from collections.abc import Sequence
from itertools import accumulate

from tb_layerlens.capture.protocols import Memory

MAX_BATCH_BYTES = 256 * 2**20
MAX_STATE_BYTES = 2 * 2**30
_LARGE_STATE_BYTES = 256 * 2**20
_FEWEST_STEPS_FOR_LARGE_STATE = 8
_SHARE_OF_FREE_MEMORY = 1 / 8
_SMALL_STATE_BYTES, _SMALL_STATE_COUNT = 4 * 2**20, 128
_NUMBER_BYTES = 8


def state_obstacle(state_bytes: int) -> str:
    if state_bytes > MAX_STATE_BYTES:
        return f"the step's variables are over the {MAX_STATE_BYTES // 2**30} GiB kept for a replay"
    return ""


def batch_obstacle(batch_bytes: int, state_bytes: int) -> str:
    """Each time the store of batches is full, all variables are copied. That must stay rare."""
    fewest = _FEWEST_STEPS_FOR_LARGE_STATE if state_bytes > _LARGE_STATE_BYTES else 2
    if batch_bytes * fewest > MAX_BATCH_BYTES:
        return f"too few batches fit into the {MAX_BATCH_BYTES // 2**20} MiB kept for a replay"
    return ""


def may_stay_on_device(state_bytes: int, memory: Memory) -> bool:
    """For the copy of the variables, once a step has shown what the training needs.

    Bringing it to the host keeps a GPU waiting for as long as several steps take.
    """
    return state_bytes <= (memory.limit - memory.peak) * _SHARE_OF_FREE_MEMORY < math.inf


def has_spare_room(memory: Memory) -> bool:
    """For a full store of batches."""
    return (memory.limit - memory.peak) * _SHARE_OF_FREE_MEMORY >= MAX_BATCH_BYTES


def next_bytes(batch_bytes: int, execution_bytes: int, state_bytes: int) -> int:
    """The room to leave after a single step. An execution may follow, unless none can be kept."""
    return batch_bytes if batch_obstacle(execution_bytes, state_bytes) else execution_bytes


def small_state(sizes: Sequence[int]) -> list[int]:
    """Of variables with these bytes, the places of those that are kept anew after an epoch.

    Validation and callbacks change variables then: metrics, the rate, seeds, recurrent states.
    """
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    order = order[: sum(size <= _NUMBER_BYTES for size in sizes) + _SMALL_STATE_COUNT]
    totals = accumulate(sizes[at] for at in order)
    return [at for at, total in zip(order, totals, strict=True) if total <= _SMALL_STATE_BYTES]


def is_full(kept_bytes: int, batch_bytes: int) -> bool:
    return kept_bytes + batch_bytes > MAX_BATCH_BYTES
