"""Weights that get a gradient, but steps too small to go anywhere."""

from collections.abc import Iterator, Sequence

import numpy as np

from tb_layerlens.findings.arrays import first, largest, median, onset, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding, Severity, shown_by
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.obstacles import flaws
from tb_layerlens.findings.ranking import as_cause, beside, faults
from tb_layerlens.findings.wording import number, since, with_excuse, with_loss
from tb_layerlens.records.measurement import FROZEN, Array
from tb_layerlens.records.names import UPDATE, WEIGHT, WEIGHT_GRADIENT

RULE = "update_too_small"
CHECKS = "Updates too small to move the weights"

_FEWEST_STEPS = 0.4
"""Of `patience`."""
_IF_TRAINED_BEFORE = 0.05
_ONE_LAYER = 5e-3
_TINY_RATE = 1e-5
_REAL_GRADIENT = 1e-3
_WARM_UP_GROWTH = 1.3
_LATE_ONSET = 0.25
_SOME_FALL = 0.25
_NO_WAY_AT_ALL = 5e-4
_WITH_LITTLE_GAIN = 15
_LITTLE_GAIN = 4
"""Times `least_gain`."""
_USUAL_RATE = 5e-3
_COARSE = {"bfloat16": 2**-7, "float16": 2**-10}
"""The last digit of a value near 1."""
_MOSTLY_LOST = 0.8
_SHOWS_IN_FLOAT32 = 1e-6
_IF_NOT_APPLIED = "Check that the step applies these gradients, and does not clip them to zero."
_IF_ZEROED = (
    "The gradients are gone by the time of the update. Call optimizer.zero_grad() before "
    "backward() or after step(), never between them, and do not clip them to zero."
)


def check(evidence: Evidence) -> Iterator[Suspect]:
    if evidence.span < _FEWEST_STEPS * evidence.limits.patience:
        return
    ratios = evidence.update_ratios
    if suspect := _whole_model(evidence, ratios):
        yield suspect
    else:
        yield from _single_layers(evidence, ratios)


def review(evidence: Evidence, learning: Learning, found: Sequence[Finding]) -> list[Finding]:
    if rounded := _rounded_away(evidence, learning):
        explained = () if rounded.severity == NOTE else (RULE,)
        return as_cause(rounded, found, lambda other: other.rule in explained)
    return _with_little_gain(evidence, learning, found)


def _with_little_gain(
    evidence: Evidence, learning: Learning, found: Sequence[Finding]
) -> list[Finding]:
    """A milder level is enough for a model that is little better than a constant guess."""
    limit = (
        max(_WITH_LITTLE_GAIN * evidence.first_weights.usual_pace, 1) * evidence.limits.small_update
    )
    fastest = largest(evidence.update_ratios, axis=0)
    is_poor = learning.best_gain < _LITTLE_GAIN * evidence.limits.least_gain
    if faults(found) or not is_poor or learning.span < evidence.limits.patience:
        return list(found)
    if learning.may_be_merely_unsure or evidence.is_running:
        return list(found)
    if any(flaws(evidence)):  # Such as weights so large that any step looks small.
        return list(found)
    own = fastest[evidence.steps >= learning.start]
    if not (median(own) < limit and evidence.lately(fastest) < limit):
        return list(found)
    # A small gradient at a usual rate is a plateau, which a higher rate need not mend.
    if not evidence.lately(evidence.learning_rate) < _USUAL_RATE or _warming_up(evidence, fastest):
        return list(found)
    return beside(_finding(evidence, onset(fastest < limit, ~np.isnan(fastest))), found)


def _rounded_away(evidence: Evidence, learning: Learning) -> Finding | None:
    """Bfloat16 holds two or three digits, so a weight stays as it is after a smaller step."""
    weights, names = evidence[WEIGHT].series, evidence.weight_names
    is_coarse = evidence.is_kernel & np.array([one.dtype in _COARSE for one in weights], bool)
    if not is_coarse.any() or learning.span < _FEWEST_STEPS * evidence.limits.patience:
        return None
    moved, pulled = (
        1 - own.aligned(own.zero_share, names)
        for own in (evidence[UPDATE], evidence[WEIGHT_GRADIENT])
    )
    is_due = (evidence.steps >= learning.start) & (evidence.learning_rate != 0)
    is_due = is_due & is_coarse[:, None] & (pulled > 0) & ~np.isnan(evidence.updates)
    # Beside weights that move, one that never does is just not being updated.
    if any_moves := bool((moved[evidence.is_kernel] > 0).any()):
        is_due &= (moved > 0).any(axis=1, keepdims=True)
    # With a copy in float32, or random rounding, small steps add up and move large values too.
    updates, digit = evidence[UPDATE], np.array([_COARSE.get(one.dtype, 0) for one in weights])
    peaks = updates.aligned(np.maximum(updates["max"], -updates["min"]), names)
    is_stuck = evidence.lately(peaks / evidence[WEIGHT].rms) < digit / 2
    lost = median(np.where(is_due, 1 - moved / pulled, np.nan)) * is_stuck
    if not (share := float(median(lost))) >= _MOSTLY_LOST:
        return None
    series = evidence.update_of(int(np.nanargmax(lost)))
    advice = "Keep the weights in float32, and use mixed_bfloat16 instead."
    # In Keras, Adam's factor of 0.999 is rounded to 1 too, and then no rate helps.
    message = f"The weights are {series.dtype}, and no step changes them at all."
    if any_moves:
        message = (
            f"The weights are {series.dtype}, which cannot hold such small steps: rounding leaves "
            f"{share:.0%} of a typical kernel's values as they were. {series.name} is hit hardest."
        )
        advice += " Or raise the learning rate."
    is_poor = learning.stays_under(_LITTLE_GAIN * evidence.limits.least_gain)
    is_harmed = not any_moves or (is_poor and not learning.may_be_merely_unsure)
    severity: Severity = WARNING if is_harmed else NOTE
    message, advice = with_loss(evidence, message), advice if is_harmed else with_excuse(advice)
    return shown_by(series, "update_ratio", RULE, severity, learning.start, message, advice)


def _whole_model(evidence: Evidence, ratios: Array) -> Suspect | None:
    fastest, progress = largest(ratios, axis=0), evidence.progress
    limit = evidence.limits.small_update
    if not evidence.lately(fastest) < limit or _warming_up(evidence, fastest):
        return None
    at = onset(fastest < limit, ~np.isnan(fastest))
    # A rate that decays towards the end is a schedule; one that is gone at once is a mistake.
    late = evidence.step(at) - evidence.step(0) > _LATE_ONSET * evidence.span
    waited = evidence.span >= evidence.limits.patience and progress.known
    falls = progress.fall() > _SOME_FALL or (waited and not progress.stalled(at))
    # Where the weights have hardly moved in all, a fall of the loss is the noise of its batches.
    if late or (falls and not largest(fastest) * evidence.span < _NO_WAY_AT_ALL):
        return None
    row = int(np.nanargmax(np.nan_to_num(evidence.lately(ratios), nan=-1)))
    ratio = float(evidence.lately(ratios[row]))
    rate = float(evidence.lately(evidence.updates[row] / evidence.weight_gradients[row]))
    # A trained model may be tuned gently, or have converged and have hardly any gradient left.
    held_back = ratio < _IF_TRAINED_BEFORE * limit and rate < _TINY_RATE
    has_gradient = evidence.lately(largest(evidence.weight_gradients, axis=0)) != 0
    whys = (why.code for key, why in evidence.data.absences.items() if key.kind == WEIGHT_GRADIENT)
    is_frozen = not evidence[WEIGHT_GRADIENT].series and FROZEN.code in whys
    if is_frozen or not has_gradient or not (evidence.first_weights.have_new_part or held_back):
        return None
    return Suspect(_finding(evidence, at), Cause.SMALL_UPDATE, everywhere=True)


def _finding(evidence: Evidence, at: int) -> Finding:
    ratios = evidence.update_ratios
    row = int(np.nanargmax(np.nan_to_num(evidence.lately(ratios), nan=-1)))
    series, ratio = evidence.update_of(row), float(evidence.lately(ratios[row]))
    # The chart opens at the onset, so that step's figure comes first.
    then = float(first(ratios[row, at:]))
    message = (
        f"The weights barely move {since(evidence, at)}: even {series.name}, the fastest, changed "
        f"by {number(then)} of its size in that step"
    )
    if ratio < then / 2:
        message += f", and by {number(ratio)} at the end" if ratio else ", and later not at all"
    message += "."
    logged = float(evidence.lately(evidence.learning_rate))
    advice = "Raise the learning rate" + (f" (it is {logged:.3g})" if logged >= 0 else "")
    advice += " until a step changes weights by about 0.001 of their size."
    advice += " Check its schedule, gradient clipping and the scale of the loss."
    # Adam's step is about the rate, and that of SGD the rate times the gradient.
    due = logged * evidence.lately(np.minimum(evidence.weight_gradients, 1) / evidence[WEIGHT].rms)
    is_coarse = any(one.dtype in _COARSE for one in evidence[WEIGHT].series)
    if (
        largest(largest(ratios[:, at:])) == 0
        and median(due[evidence.is_kernel]) > _SHOWS_IN_FLOAT32
        and not is_coarse
    ):
        message = (
            f"No kernel changes at all {since(evidence, at)}, though there are gradients and the "
            f"learning rate is {logged:.3g}."
        )
        advice = _IF_ZEROED if evidence.is_pytorch else _IF_NOT_APPLIED
    message = with_loss(evidence, message, at)
    return shown_by(series, "update_ratio", RULE, WARNING, evidence.step(at), message, advice)


def _warming_up(evidence: Evidence, fastest: Array) -> bool:
    rates = evidence.learning_rate
    if not np.isnan(rates[-1]):
        return bool(rates[-1] > largest(rates[: len(rates) * 3 // 4]))
    middle = np.abs(evidence.steps - evidence.step(0) - 0.45 * evidence.span) < 0.15 * evidence.span
    return bool(evidence.lately(fastest) > _WARM_UP_GROWTH * median(fastest[middle]))


def _single_layers(evidence: Evidence, ratios: Array) -> Iterator[Suspect]:
    """Those that stand still for the whole run while others move, though they have a gradient."""
    limit = evidence.limits.small_update
    peaks, gradients = largest(ratios), median(evidence.weight_gradients)
    rates = largest(evidence.updates) / gradients
    # Unless the step is also tiny next to the gradient, it is the gradient that is missing.
    pulled = gradients > _REAL_GRADIENT * median(evidence[WEIGHT].rms)
    still = (peaks < _ONE_LAYER * limit) & (rates < _TINY_RATE) & pulled
    moving = {evidence[WEIGHT].series[row].layer for row in where(peaks >= limit)}
    for row in where(still) if moving else ():
        series = evidence.update_of(row)
        if series.layer in moving:
            continue
        change = (
            "does not change"
            if peaks[row] == 0
            else f"changes by at most {number(peaks[row])} of its size in a step"
        )
        message = f"{series.name} has a gradient but {change}, while other layers learn."
        advice = (
            "Check that the optimizer is given this weight, at a useful learning rate, and that "
            "its dtype can hold so small a change. If it should stay as it is, freeze it."
        )
        finding = shown_by(series, "update_ratio", RULE, WARNING, evidence.step(0), message, advice)
        yield Suspect(finding, Cause.SMALL_UPDATE)
