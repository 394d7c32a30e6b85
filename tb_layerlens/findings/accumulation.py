"""What the logs show of an optimizer that adds up gradients before it applies them."""

import bisect
from collections.abc import Sequence

import numpy as np

from tb_layerlens.findings.arrays import flagged
from tb_layerlens.reading.data import RunData
from tb_layerlens.records.measurement import Flag
from tb_layerlens.records.names import UPDATE, WEIGHT, WEIGHT_GRADIENT


def adding_steps(data: RunData, steps: Sequence[int]) -> set[int]:
    """Those of these logged steps that applied nothing. All of a step's updates bear the flag."""
    if not (some := data.names(UPDATE)[:1]):
        return set()
    only_adds = flagged(data.table(UPDATE, ("flags",), some, steps)["flags"], Flag.ACCUMULATING)
    return {step for step, adds in zip(steps, only_adds, strict=True) if adds}


def first_added(data: RunData, step: int) -> int:
    """The earliest step whose gradient may be in the sums at a logged `step`."""
    trained = sorted({*data.names(WEIGHT)} & {*data.names(WEIGHT_GRADIENT)})
    for earlier in reversed(data.steps[: bisect.bisect_left(data.steps, step)]):
        then, now = data.table(WEIGHT, ("norm",), trained, [earlier, step])["norm"].T
        if not (adding_steps(data, [earlier]) and np.array_equal(then, now, equal_nan=True)):
            return earlier + 1
    return data.steps[0]
