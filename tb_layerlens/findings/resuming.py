"""A training that resumed its count of steps, but not its weights."""

import bisect

import numpy as np

from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.learning import Learning, typical
from tb_layerlens.records.names import WEIGHT
from tb_layerlens.records.start import RESTART

_STEPS_FOR_A_LEVEL = 20
_LEAST_FALL = 0.25
"""Of the first loss."""
_UNDONE = 0.7
"""Of what the loss had fallen by."""


def lost_level(evidence: Evidence, learning: Learning) -> float | None:
    """The loss before the last start, if that began with the run's first loss and weights again.

    Another task raises the loss too, but leaves the weights as they were.
    """
    start = evidence.data.starts.get(learning.start)
    at = bisect.bisect_left(evidence.steps, learning.start)
    if not (start and RESTART in start.reasons and learning.loss_name and at > 1):
        return None
    steps, values = evidence.curves[learning.loss_name]
    earlier = values[(steps < learning.start) & np.isfinite(values)]
    first, last = typical(earlier[:3]), typical(earlier[-_STEPS_FOR_A_LEVEL:])
    has_learned = first - last > _LEAST_FALL * abs(first)
    is_undone = has_learned and learning.first - last > _UNDONE * (first - last)
    return last if is_undone and _is_like_the_first(evidence, at) else None


def _is_like_the_first(evidence: Evidence, at: int) -> bool:
    """Whether most weights are nearer to how they began than to how they were just before."""
    weights = evidence[WEIGHT]
    if at >= len(evidence.steps):
        return False
    from_first, from_last = (
        np.hypot(*(weights[one][:, at] - weights[one][:, then] for one in ("mean", "std")))
        for then in (0, at - 1)
    )
    return bool((from_first < from_last).sum() > (from_first > from_last).sum())
