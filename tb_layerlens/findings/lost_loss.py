"""What the loss of every step tells of a NaN that no watch traced."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.curves import Curve, is_loss
from tb_layerlens.records.origin import STUCK_AFTER, UNKNOWN, Origin

_LOOK_BACK = 20_000
"""In steps: a record of curves that holds a step may begin so long before it."""
_FEWEST_WITH_A_SCALER = 3
"""Steps. A loss scaler lives through single overflows."""


class _Lost(NamedTuple):
    """The point from which a loss was never finite again."""

    step: int
    last_step: int
    """Of the steps whose mean it is."""
    value: str


def after(before: int, curves: Mapping[str, Curve]) -> Origin | None:
    """`before` is the last logged step."""
    lost = _lost(curves)
    if lost is None or lost.step <= before:
        return None
    why = f"the loss is not finite from step {lost.step} on, and no step after {before} was logged"
    return Origin(UNKNOWN, before + 1, lost.last_step, lost.value, why_unknown=why)


def narrowed(data: RunData, origin: Origin) -> Origin:
    """A range of steps, cut off where the loss shows that the harm was done."""
    if origin.first_step == origin.last_step:
        return origin
    lost = _lost(_since(data, origin))
    if lost and origin.first_step <= lost.step and lost.last_step < origin.last_step:
        why = f"the loss is not finite from step {lost.step} on, which was not logged"
        return replace(origin, last_step=lost.last_step, why_unknown=why)
    return origin


def lost_again(data: RunData, origin: Origin) -> int | None:
    """The step from which it was lost for good, if it had come back after this NaN."""
    curves = _since(data, origin)
    losses = (curve for name, curve in curves.items() if is_loss(name))
    was_lost = any(not np.isfinite(v[steps == origin.last_step]).all() for steps, v in losses)
    lost = _lost(curves) if was_lost else None
    return lost.step if lost and lost.step > origin.last_step + 1 else None


def after_sparing(data: RunData, spared: Origin, is_running: bool) -> Origin | None:
    """Where the loss was lost for good, in a training whose weights live through that."""
    curves = _since(data, spared)
    lost = _lost(curves, STUCK_AFTER if is_running else 1, may_be_first=True)
    if lost and lost.step <= spared.last_step:
        return spared
    if not (lost := _lost(curves, STUCK_AFTER)):
        return None
    why = f"the loss is not finite from step {lost.step} on"
    return Origin(UNKNOWN, lost.step, lost.last_step, lost.value, why_unknown=why)


def steps_lost(data: RunData, first: Origin, stop: float) -> int:
    """How many had a loss that was not finite, from the `first` up to `stop`."""
    losses = (curve for name, curve in _since(data, first).items() if is_loss(name))
    lost = np.unique(np.concatenate([[], *(steps[~np.isfinite(v)] for steps, v in losses)]))
    return 1 + int(((lost > first.last_step) & (lost < stop)).sum())


def _since(data: RunData, origin: Origin) -> Mapping[str, Curve]:
    return data.some_curves(data.steps[-1:], origin.first_step - _LOOK_BACK)


def _lost(curves: Mapping[str, Curve], fewest: int = 0, may_be_first: bool = False) -> _Lost | None:
    found = []
    fewest = fewest or (_FEWEST_WITH_A_SCALER if "loss_scale" in curves else 1)
    for steps, values in (curve for name, curve in curves.items() if is_loss(name)):
        at = int(np.flatnonzero(np.isfinite(values)).max(initial=-1)) + 1
        if (at or may_be_first) and at <= len(steps) - fewest:
            gap = np.diff(steps)[min(at, len(steps) - 2)] if at else 1
            value = "NaN" if np.isnan(values[at]) else "Inf"
            found.append(_Lost(int(steps[at]), int(steps[at] + gap - 1), value))
    return min(found, default=None)
