"""A gradient that swells from layer to layer, or from step to step."""

from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import first, largest, median, onset, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import ERROR, WARNING, Severity, shown_by
from tb_layerlens.findings.gradient_flow import gradient_flow
from tb_layerlens.findings.wording import number, since, with_loss
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.facts import LayerRole
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import UPDATE, WEIGHT, WEIGHT_GRADIENT, spoken

RULE = "exploding_gradient"
CHECKS = "Gradients that swell across layers or over time"

_SURGE = 10
_LOSS_RISE = 3
_BLOW = 5
_RAISED = 2
_AMPLIFIED = 100
# Each batch normalisation in a fresh stack enlarges the gradient by about a fifth, at first.
_PER_BATCH_NORM, _MOST_BATCH_NORMS = 1.2, 40


def check(evidence: Evidence) -> Iterator[Suspect]:
    yield from _across_layers(evidence)
    yield from _over_time(evidence)


def _across_layers(evidence: Evidence) -> Iterator[Suspect]:
    flow, model = gradient_flow(evidence), evidence.model
    # Tiny outputs before a normalisation have large gradients, and lack nothing.
    ratios = flow.norm * np.minimum(flow.scale, 1) / flow.at_output
    ratios[np.isinf(ratios)] = np.nan
    ratios[[model.traced and series.layer not in model.trained for series in flow.series]] = np.nan
    norms = sum(layer.role is LayerRole.BATCH_NORMALIZATION for layer in model.layers.values())
    limit = evidence.limits.exploding_ratio * _PER_BATCH_NORM ** min(norms, _MOST_BATCH_NORMS)
    # A fresh model whose outputs swell too was badly initialised, so less is enough.
    swells = largest(flow.scale[:, 0]) >= _AMPLIFIED * np.maximum(flow.scale[:, 0], 1)
    swells &= not evidence.first_weights.have_trained_base
    born = ratios[:, 0] >= np.where(swells, limit / _SURGE, limit)
    lately = evidence.lately(ratios)
    first_update = _total(evidence, UPDATE)[0] / _total(evidence, WEIGHT)[0]
    if not evidence.ends_badly and not first_update >= evidence.limits.large_update:
        born &= lately >= limit / _SURGE  # It did no harm at once, so it counts only if it lasts.
    if not (rows := where(born) or where(lately >= limit)):
        return
    row, series = rows[0], flow.series[rows[0]]
    at = 0 if born[row] else onset(ratios[row] >= limit, ~np.isnan(ratios[row]))
    message = (
        f"The gradient explodes on its way to {spoken(series.name)} {since(evidence, at)}: its "
        f"norm there was {number(flow.norm[row, at])}, against {number(flow.at_output[row, at])} "
        "at the output."
    )
    advice = (
        "The layers after it amplify what passes through them. Use a smaller initializer (He or "
        "Glorot; orthogonal for recurrent weights), add normalisation, and clip gradients."
    )
    cause = Cause.EXPLODING if born[row] else Cause.GRADIENT_SURGE
    yield _suspect(evidence, series, at, message, advice, cause)


def _over_time(evidence: Evidence) -> Iterator[Suspect]:
    gradients, limit = evidence[WEIGHT_GRADIENT], evidence.limits.exploding_ratio
    total, loss = _total(evidence, WEIGHT_GRADIENT), evidence.progress.loss
    # Against the start, not the lowest point: a converged model's gradients jump by any factor.
    start, peak = first(total), int(np.argmax(np.nan_to_num(total)))
    end = slice(-1, None) if evidence.ends_badly else evidence.recent
    lasting = median(total[end]) >= limit * start
    # One that is gone again counts if it was beyond all measure: it leaves a wreck behind.
    if not start > 0 or not (lasting or total[peak] >= limit**2 * start):
        return
    seen = end if lasting else slice(peak, peak + 1)
    if median(loss[seen]) - loss[0] < (_LOSS_RISE - 1) * abs(loss[0]):
        return  # A model that leaves a flat start has growing gradients and a falling loss.
    if (
        not evidence.first_weights.have_new_part
        and not evidence.ends_badly
        and not _outgrew(evidence, seen)
    ):
        return  # A converged model starts at a gradient of nearly nothing.
    stop = len(total) if lasting else peak + 1
    at = onset(total[:stop] >= _SURGE * start, ~np.isnan(total[:stop]))
    series = gradients.series[int(np.argmax(np.nan_to_num(gradients.norm[:, at])))]
    message = (
        f"Gradients explode from step {evidence.step(at):,} on, most of all in "
        f"{spoken(series.name)}: their norm grew from {number(start)} to {number(total[peak])} by "
        f"step {evidence.step(peak):,}."
    )
    advice = (
        "Each step overshoots further than the last. Lower the learning rate, clip gradients "
        "(global_clipnorm=1.0), and normalise inputs and targets."
    )
    # If the updates do not grow with the gradients, there is no feedback: large steps came first.
    updates = _total(evidence, UPDATE)
    steady = largest(updates[at:]) < _SURGE**2 * first(updates)
    is_driven = steady or _rate_was_raised(evidence, at) or _began_with_a_blow(evidence, at)
    cause = Cause.GRADIENT_SURGE if is_driven else Cause.EXPLODING
    yield _suspect(evidence, series, at, message, advice, cause)


def _total(evidence: Evidence, kind: str) -> Array:
    norms = evidence[kind].norm
    peak = largest(norms, axis=0)
    total: Array = peak * np.sqrt(np.nansum(np.square(norms / peak), axis=0))
    return total


def _outgrew(evidence: Evidence, seen: slice) -> bool:
    """Whether the gradients became larger than the weights had been."""
    gradients = median(_total(evidence, WEIGHT_GRADIENT)[seen])
    return not gradients < np.nan_to_num(first(_total(evidence, WEIGHT)), nan=1)


def _rate_was_raised(evidence: Evidence, at: int) -> bool:
    return bool(evidence.learning_rate[at] >= _RAISED * evidence.learning_rate[0] > 0)


def _began_with_a_blow(evidence: Evidence, at: int) -> bool:
    """Whether a known rate rewrote the weights in the first update, before any gradient grew."""
    change = _total(evidence, UPDATE)[0] / _total(evidence, WEIGHT)[0]
    return at > 0 and bool(
        evidence.learning_rate[0] > 0 and change >= _BLOW * evidence.limits.large_update
    )


def _suspect(
    evidence: Evidence, series: Series, at: int, message: str, advice: str, cause: Cause
) -> Suspect:
    severity: Severity = ERROR if evidence.ends_badly else WARNING
    step, message = evidence.step(at), with_loss(evidence, message)
    finding = shown_by(series, "gradient_norm", RULE, severity, step, message, advice)
    return Suspect(finding, cause, everywhere=True)
