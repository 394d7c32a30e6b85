"""Gradients too small for float16, which rounds them to zero."""

from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import largest, onset, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import WARNING, shown_by
from tb_layerlens.findings.tensors import Tensors
from tb_layerlens.findings.wording import number, since, with_loss
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import ACTIVATION_GRADIENT, WEIGHT_GRADIENT, spoken

RULE = "underflow"
CHECKS = "Gradients too small for float16"

_SMALLEST = 2.0**-24
_WITH_STALLED_LOSS = 8


def check(evidence: Evidence) -> Iterator[Suspect]:
    if all(series.dtype != "float16" for series in evidence.data.series.values()):
        return
    scale = np.nan_to_num(evidence.metrics.get("loss_scale", np.ones(len(evidence.steps))), nan=1)
    for kind in (ACTIVATION_GRADIENT, WEIGHT_GRADIENT):
        if suspect := _examine(evidence, evidence[kind], scale):
            yield suspect
            return


def _examine(evidence: Evidence, gradients: Tensors, scale: Array) -> Suspect | None:
    model, progress = evidence.model, evidence.progress
    half = np.array([series.dtype == "float16" for series in gradients.series], bool)
    # The size that float16 had to hold, of the values that are left.
    sizes = gradients.rms / np.sqrt(1 - gradients.zero_share) * scale
    sizes[gradients.zero_share == 1] = 0
    peaks = np.maximum(gradients["max"], -gradients["min"]) * scale
    if ((peaks[half] > 0) & (peaks[half] < _SMALLEST / 2)).any():
        return None  # Float16 cannot hold these, so the loss was scaled by a factor not logged.
    limit = evidence.limits.underflow_size * (_WITH_STALLED_LOSS if progress.stalled() else 1)
    size = evidence.lately(sizes)
    tiny = (size > 0) & (size < limit)
    # All zeros are an underflow if the gradient was already tiny where it came from.
    lost = size == 0
    nothing_left = lost[half].all() and progress.final != 0 and not (size[~half] >= limit).any()
    rows = where(half & (tiny | (lost & (tiny.any() or nothing_left))))
    for row in rows:
        series = gradients.series[row]
        if model.traced and (series.layer not in model.trained or model.is_bypassed(series.name)):
            continue
        at = onset(sizes[row] < 2 * limit, ~np.isnan(sizes[row]))
        # The gradients of a model that has learned its task are small for a good reason.
        if (at and progress.learned()) or evidence.is_behind_a_gate(series.layer):
            continue
        scaled = bool(largest(scale) > 1)
        zeros = float(evidence.lately(gradients.zero_share[row]))
        rest = f", and the rest are about {number(size[row])}" if size[row] else ""
        message = (
            f"The gradient of {spoken(series.name)} underflows {since(evidence, at)}: {zeros:.0%} "
            f"of its values are zero{rest}. Float16 holds nothing below {number(_SMALLEST)}."
        )
        advice = (
            "Even the loss scale does not lift them enough. Raise it, or use mixed_bfloat16."
            if scaled
            else "Scale the loss: use LossScaleOptimizer, and in your own loop call scale_loss. Or "
            "use mixed_bfloat16, which needs no scaling."
        )
        finding = shown_by(
            series, "zeros", RULE, WARNING, evidence.step(at), with_loss(evidence, message), advice
        )
        return Suspect(
            finding, Cause.UNDERFLOW if scaled else Cause.UNSCALED_FLOAT16, everywhere=True
        )
    return None
