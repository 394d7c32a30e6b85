"""A gradient that fades on its way back, so that the early layers cannot learn."""

from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import median, onset, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import WARNING, shown_by
from tb_layerlens.findings.gradient_flow import GradientFlow, gradient_flow
from tb_layerlens.findings.wording import number, since, with_loss
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import ACTIVATION, spoken

RULE = "vanishing_gradient"
CHECKS = "Gradients that fade on the way to the first layers"

_WITH_STALLED_LOSS = 300
_ABRUPT = 0.7
"""The part of the whole fall, in decades, from which one layer alone is to blame."""


def check(evidence: Evidence) -> Iterator[Suspect]:
    flow, model = gradient_flow(evidence), evidence.model
    # Outputs in the thousands have gradients in the thousandths, and lack nothing.
    ratios = flow.norm * np.maximum(flow.scale, 1) / flow.at_output
    at_first, judged = ratios[:, 0], evidence.recent
    # Units die of a faded signal, and then block the gradient: the fading shows only before that.
    began_faded = (at_first > 0) & (at_first < evidence.limits.vanishing_ratio)
    if (began_faded & (evidence.lately(ratios) == 0)).any():
        judged = slice(1)
    ratio = median(ratios[:, judged])
    # A base that has been trained once has shown that its gradients are enough.
    is_stalled = evidence.progress.stalled() and not evidence.first_weights.have_trained_base
    is_stuck = is_stalled or _ignores_its_input(evidence)
    limit = evidence.limits.vanishing_ratio * (_WITH_STALLED_LOSS if is_stuck else 1)
    starved = [
        row
        for row in where(ratio < limit)
        if flow.series[row].layer in model.trained or not model.traced
    ]
    covered: set[int] = set()
    for row in starved:
        if row in covered:
            continue
        path = _strongest_path(flow, ratio, row)
        covered.update(path)
        if suspect := _examine(evidence, flow, ratios, ratio, judged, path, limit):
            yield suspect
            later = model.reach(flow.series[row].name, forward=True)
            covered.update(other for other in starved if flow.series[other].name in later)


def _ignores_its_input(evidence: Evidence) -> bool:
    """As good as a stalled loss, and not blurred by the noise of batches."""
    outputs = evidence[ACTIVATION]
    if not outputs.series or evidence.span < evidence.limits.patience:
        return False
    shares = evidence.lately(outputs["example_spread"][-2:] / outputs.rms[-2:])
    return bool((shares < evidence.limits.collapse_ratio).all())


def _strongest_path(flow: GradientFlow, ratio: Array, row: int) -> list[int]:
    path = [row]
    while later := [other for other in flow.next_rows[path[-1]] if not np.isnan(ratio[other])]:
        path.append(max(later, key=lambda other: ratio[other]))
    return path


def _keeps_up_with_its_trunk(
    evidence: Evidence, flow: GradientFlow, ratio: Array, row: int, limit: float
) -> bool:
    """A side branch answers only for its own fall, if the layer that it leaves is well supplied."""
    feeding = [at for at, later in enumerate(flow.next_rows) if row in later]
    trunk = max((ratio[at] for at in feeding if ratio[at] >= limit), default=np.inf)
    keeps_up = ratio[row] >= evidence.limits.vanishing_ratio * trunk
    return bool(keeps_up) and evidence.model.is_bypassed(flow.series[row].name)


def _examine(
    evidence: Evidence,
    flow: GradientFlow,
    ratios: Array,
    ratio: Array,
    judged: slice,
    path: list[int],
    limit: float,
) -> Suspect | None:
    model = evidence.model
    # A gradient of exactly zero is blocked, not faded, unless it faded until it underflowed.
    path = [row for row in path if ratio[row] > 0]
    if len(path) < 2 or not ratio[path[0]] < limit:
        return None
    if _keeps_up_with_its_trunk(evidence, flow, ratio, path[0], limit):
        return None
    falls = np.diff(np.log10(ratio[path]))
    steepest = int(np.argmax(falls))
    behind, culprit = flow.series[path[steepest]], flow.series[path[steepest + 1]]
    gated = [flow.series[row].layer in evidence.opening_gates for row in path[1:]]
    if ratio[path[0]] * 10 ** np.maximum(falls[gated], 0).sum() >= limit:
        return None
    abrupt = falls[steepest] >= _ABRUPT * -np.log10(ratio[path[0]])
    if abrupt and model.is_bypassed(behind.name):  # A branch that is scaled down, as by LayerScale.
        return None
    if abrupt and model.is_output(culprit.name) and not evidence.progress.stalled():
        return None  # A confident output.

    series = flow.series[path[0]]
    at = onset(ratios[path[0]] < 10 * max(limit, ratio[path[0]]), ~np.isnan(ratios[path[0]]))
    here, there = (median(norm[path[0], judged]) for norm in (flow.norm, flow.at_output))
    how = (
        f"Most of it is lost in {spoken(culprit.name)}."
        if abrupt
        else f"It shrinks layer by layer over the {len(path) - 1} layers in between."
    )
    message = (
        f"The gradient vanishes on its way to {spoken(series.name)} {since(evidence, at)}: its "
        f"norm there is {number(here)}, against {number(there)} at the output. {how}"
    )
    advice = (
        f"Look at what {spoken(culprit.name)} multiplies by: its weights, a scale, or a flat "
        "activation."
        if abrupt
        else "Use ReLU-like activations with He initialisation in place of sigmoids or tiny "
        "weights, or add residual connections or normalisation."
    )
    message = with_loss(evidence, message)
    finding = shown_by(series, "gradient_norm", RULE, WARNING, evidence.step(at), message, advice)
    cause = Cause.BLOCKED if abrupt else Cause.FADING
    return Suspect(finding, cause, cut=flow.series[path[1]].name)
