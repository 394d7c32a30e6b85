"""A gradient that swells from layer to layer, or from step to step."""

from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import largest, median, onset
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import ERROR, WARNING, Severity, shown_by
from tb_layerlens.findings.gradient_flow import gradient_flow
from tb_layerlens.findings.wording import number, since, with_loss
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import UPDATE, WEIGHT_GRADIENT

RULE = "exploding_gradient"
CHECKS = "Gradients that swell across layers or over time"

_FIRST_STEPS = 3
_SURGE = 10
_LOSS_RISE = 3


def check(evidence: Evidence) -> Iterator[Suspect]:
    if suspect := _across_layers(evidence):
        yield suspect
    if suspect := _over_time(evidence):
        yield suspect


def _across_layers(evidence: Evidence) -> Suspect | None:
    flow, limit = gradient_flow(evidence), evidence.limits.exploding_ratio
    # Tiny outputs before a normalisation have large gradients, and lack nothing.
    ratios = flow.norm * np.minimum(flow.scale, 1) / flow.at_output
    ratios[~np.isfinite(ratios)] = np.nan
    model = evidence.model
    trained = np.array([s.layer in model.trained or not model.traced for s in flow.series], bool)
    born = trained & (ratios[:, 0] >= limit)
    if not born.any():
        return None
    lasting = bool((evidence.lately(ratios[born]) >= limit / _SURGE).any())
    progress = evidence.progress
    # Deep stacks of batch normalisation start like this, and settle within a few steps.
    if (
        not lasting
        and not evidence.ends_badly
        and not _surged(_total(evidence, WEIGHT_GRADIENT)[0] * np.ones(1), limit)
    ):
        return None
    row = int(np.argmax(born))
    series = flow.series[row]
    message = (
        f"The gradient explodes on its way to {series.name} {since(evidence, 0)}: its norm there "
        f"was {number(flow.norm[row, 0])}, against {number(flow.at_output[row, 0])} at the output."
    )
    advice = (
        "The layers after it amplify what passes through them. Use a smaller initializer (He or "
        "Glorot; orthogonal for recurrent weights), add normalisation, and clip gradients."
    )
    severity: Severity = ERROR if evidence.ends_badly else WARNING
    message = with_loss(evidence, message) if progress.known else message
    finding = shown_by(series, "gradient_norm", RULE, severity, evidence.step(0), message, advice)
    return Suspect(finding, Cause.EXPLODING, everywhere=True)


def _surged(norms: Array, limit: float) -> bool:
    return bool(largest(norms) >= limit**2)


def _total(evidence: Evidence, kind: str) -> Array:
    norms = evidence[kind].norm
    total: Array = np.sqrt(np.nansum(np.square(norms), axis=0))
    return np.where(np.isnan(largest(norms, axis=0)), np.nan, total)


def _over_time(evidence: Evidence) -> Suspect | None:
    gradients, limit = evidence[WEIGHT_GRADIENT], evidence.limits.exploding_ratio
    total, loss = _total(evidence, WEIGHT_GRADIENT), evidence.progress.loss
    if len(total) < 2:
        return None
    # Against the start, not the lowest point: a converged model's gradients jump by any factor.
    start = total[0] if total[0] > 0 else median(total[:_FIRST_STEPS])
    end = slice(-1, None) if evidence.ends_badly else evidence.recent
    peak = int(np.nanargmax(np.nan_to_num(total)))
    lasting = median(total[end]) >= limit * start
    # One that is gone again counts if it was beyond all measure: it leaves a wreck behind.
    if not start > 0 or not (lasting or total[peak] >= limit**2 * start):
        return None
    seen = end if lasting else slice(peak, peak + 1)
    if median(loss[seen]) - loss[0] < (_LOSS_RISE - 1) * abs(loss[0]):
        return None  # A model that leaves a flat start has growing gradients and a falling loss.
    if not lasting and evidence.progress.learned():
        return None
    stop = len(total) if lasting else peak + 1
    at = onset(total[:stop] >= _SURGE * start, ~np.isnan(total[:stop]))
    series = gradients.series[int(np.argmax(np.nan_to_num(gradients.norm[:, at])))]
    message = (
        f"Gradients explode from step {evidence.step(at):,} on, most of all in {series.name}: "
        f"their norm grew from {number(start)} to {number(total[peak])} by step "
        f"{evidence.step(peak):,}."
    )
    advice = (
        "Each step overshoots further than the last. Lower the learning rate, clip gradients "
        "(global_clipnorm=1.0), and normalise inputs and targets."
    )
    severity: Severity = ERROR if evidence.ends_badly else WARNING
    finding = shown_by(
        series,
        "gradient_norm",
        RULE,
        severity,
        evidence.step(at),
        with_loss(evidence, message),
        advice,
    )
    # If the updates do not grow with the gradients, there is no feedback: large steps came first.
    updates = _total(evidence, UPDATE)
    fed_back = not largest(updates[at:]) < _SURGE**2 * largest(updates[: max(at, 1)][:1])
    return Suspect(finding, Cause.EXPLODING if fed_back else Cause.GRADIENT_SURGE, everywhere=True)
