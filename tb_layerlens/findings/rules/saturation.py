"""Sigmoid or tanh units that sit at their limits, where they pass almost no gradient."""

import bisect
import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from tb_layerlens.findings.arrays import largest, smallest, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Severity, shown_by
from tb_layerlens.findings.stuck_predictions import stuck_predictions
from tb_layerlens.findings.wording import since, with_loss
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import ALL_VALUES, NEAR_ONE, NEAR_ZERO, Array
from tb_layerlens.records.names import ACTIVATION, ACTIVATION_GRADIENT, spoken

RULE = "saturation"
CHECKS = "Sigmoid and tanh units stuck at their limits"

_SIGMOIDS = ("sigmoid", "hard_sigmoid")
_TANHS = ("tanh", "hard_tanh", "softsign")
_WITH_STALLED_LOSS = 0.75
_STRAIGHT_THROUGH = 0.9
_LAST_STEPS = 3
_MOST_LAYERS = 24


def check(evidence: Evidence) -> Iterator[Suspect]:
    stuck = {one.finding.name: one for one in stuck_predictions(evidence, RULE)}
    yield from stuck.values()
    yield from (one for one in _units_at_their_limits(evidence) if one.finding.name not in stuck)


def _units_at_their_limits(evidence: Evidence) -> Iterator[Suspect]:
    outputs = evidence[ACTIVATION]
    low, high = smallest(outputs["min"]), largest(outputs["max"])
    one_sided = low >= 0
    # The share at the limits is bounded by the mean square distance from the middle.
    middle = np.where(one_sided, 0.5, 0)[:, None]
    reach = np.where(one_sided, 0.5 - NEAR_ZERO, NEAR_ONE)
    at_most = evidence.lately((outputs["mean"] - middle) ** 2 + outputs["std"] ** 2) / reach**2
    least = _WITH_STALLED_LOSS * evidence.limits.saturated_share
    rows = where((low >= -1) & (high <= 1) & (at_most >= least))
    candidates = [row for row in rows if _can_saturate(evidence, outputs.series[row], row)]
    for row in candidates[:_MOST_LAYERS]:
        logged = np.flatnonzero(~np.isnan(outputs["mean"][row]))
        if suspect := _examine(evidence, outputs.series[row], logged, least):
            yield suspect


def _can_saturate(evidence: Evidence, series: Series, row: int) -> bool:
    model, outputs = evidence.model, evidence[ACTIVATION]
    function = model.function(series.name)
    if "float" not in series.dtype or not model.is_learned(series.name):
        return False
    if function is not None:
        return function in _SIGMOIDS + _TANHS
    if not evidence.may_be_activation(series) or _is_a_step_function(evidence, series):
        return False
    if smallest(outputs["min"][row]) < 0:
        return bool(largest(outputs["max"][row]) > NEAR_ONE)
    # Of an unknown function in [0, 1]: not a ReLU's or a mask's zeros, and not a softmax.
    sums = outputs["mean"][row] * (series.units or 1) if series.shape else np.ones(1)
    softmax = largest(np.abs(sums - 1)) < 0.01
    hot = evidence.lately(outputs["mean"][row]) > 0.2 and largest(outputs["max"][row]) > NEAR_ONE
    return bool(hot and not softmax)


def _is_a_step_function(evidence: Evidence, series: Series) -> bool:
    """A sign or a threshold passes no gradient at all, or else all of it, straight through."""
    gradients = evidence[ACTIVATION_GRADIENT]
    sources = evidence.model.before.get(series.name, ())
    if not evidence.model.traced or len(sources) != 1:
        return False
    before, after = gradients.aligned(gradients.norm, [sources[0], series.name])
    return bool(largest(before) == 0 or evidence.lately(before / after) > _STRAIGHT_THROUGH)


def _examine(evidence: Evidence, series: Series, logged: Array, least: float) -> Suspect | None:
    squashes_at_zero = evidence.model.function(series.name) not in _TANHS

    @cache
    def share(place: int) -> float:
        (units,) = evidence.data.units(series.name, [evidence.step(logged[place])])
        if units is None or not len(units.high):
            return math.nan
        return float(units.high.mean() + squashes_at_zero * units.low.mean()) / ALL_VALUES

    places = range(len(logged))
    final = float(smallest(np.array([share(place) for place in places[-_LAST_STEPS:]])))
    if not final >= least:
        return None
    place = 0
    if not share(0) >= min(0.9 * final, evidence.limits.saturated_share):
        place = bisect.bisect_left(places[:-1], True, key=lambda one: share(one) >= 0.9 * final)
    at = int(logged[place])
    sudden = place > 0 and share(place - 1) < final / 2
    severity = _severity(evidence, series, at, min(final, share(place)), sudden)
    if severity is None:
        return None
    message = (
        f"{spoken(series.name)} is saturated {since(evidence, at)}: {final:.0%} of its outputs are "
        f"within {NEAR_ZERO:g} of their limit, where almost no gradient passes."
    )
    advice = (
        "Its inputs are too large. Normalise them, start its bias at 0, and use a smaller "
        "initializer such as Glorot's."
        if place == 0
        else "Its weights or inputs grew. Lower the learning rate, add weight decay, or normalise "
        "before the activation."
    )
    message = with_loss(evidence, message, at)
    finding = shown_by(series, "units", RULE, severity, evidence.step(at), message, advice)
    return Suspect(finding, Cause.BORN_SATURATED if place == 0 else Cause.SATURATED)


def _severity(
    evidence: Evidence, series: Series, at: int, share: float, sudden: bool
) -> Severity | None:
    """Units that saturate bit by bit while the loss falls are only growing confident."""
    progress = evidence.progress
    trained_before = progress.known and evidence.first_weights.came_trained(series.name)
    unearned = sudden or (at == 0 and not trained_before)
    stalled = progress.stalled(at) and (unearned or (at > 0 and progress.stalled()))
    if evidence.model.is_output(series.name):
        return WARNING if stalled and unearned else None
    if stalled or (unearned and share >= evidence.limits.saturated_share):
        return WARNING
    return NOTE if unearned or not progress.known else None
