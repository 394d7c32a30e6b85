"""Steps that rewrite the weights instead of adjusting them."""

import math
from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import largest, median
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Severity, shown_by
from tb_layerlens.findings.wording import number, with_loss
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.names import UPDATE, WEIGHT

RULE = "update_too_large"
CHECKS = "Updates as large as the weights themselves"

_AFTERMATH_STEPS = 50
_LEAP = 3
_FEWEST_VALUES = 16


def check(evidence: Evidence) -> Iterator[Suspect]:
    weights, progress, limit = evidence[WEIGHT], evidence.progress, evidence.limits.large_update
    floors = np.array([_usual_size(series) / 2 for series in weights.series])[:, None]
    ratios = evidence.updates / np.maximum(weights.rms, floors)
    ratios[~evidence.is_kernel | (largest(weights["count"]) < _FEWEST_VALUES)] = np.nan
    peaks = largest(ratios, axis=0)
    large = np.flatnonzero(peaks >= limit)
    # Bursts that lie far apart are judged apart: a lively start says nothing of a later wreck.
    for burst in np.split(
        large, np.flatnonzero(np.diff(evidence.steps[large]) > _AFTERMATH_STEPS) + 1
    ):
        if not len(burst):
            continue
        at, end = int(burst[0]), int(burst[-1])
        row = int(np.nanargmax(ratios[:, at]))
        lasting = (
            len(burst) > 2
            and evidence.lately(peaks) >= limit
            and evidence.span >= evidence.limits.patience
        )
        before = progress.before(at)
        leapt = largest(progress.loss[at : end + 3]) - before >= (_LEAP - 1) * abs(before)
        harmed = progress.stalled(at) or (
            leapt and progress.fall(at) < 0 and median(peaks[burst]) >= 1
        )
        unchecked = not progress.known and peaks[at] >= 1
        severity: Severity = WARNING if lasting or harmed or unchecked else NOTE
        name = weights.series[row].name
        others = int((ratios[:, at] >= limit).sum()) - 1
        message = (
            f"At step {evidence.step(at):,}, one update changed {name} by "
            f"{number(ratios[row, at])} times its size{_as_did(others)}."
        )
        rate = evidence.learning_rate[at]
        advice = "Lower the learning rate" + (f" (it was {rate:.3g})" if rate > 0 else "")
        advice += " or warm it up, until a step changes weights by under 0.01 of their size."
        if severity == NOTE:
            advice += " A model that learns well has survived it."
        series = evidence[UPDATE].series[evidence[UPDATE].row[name]]
        message = with_loss(evidence, message, at)
        finding = shown_by(
            series, "update_ratio", RULE, severity, evidence.step(at), message, advice
        )
        until = evidence.step(end) + _AFTERMATH_STEPS
        yield Suspect(finding, Cause.LARGE_UPDATE, everywhere=True, until=until, latent=True)


def _usual_size(series: Series) -> float:
    """Of a well-initialised kernel. One that starts near zero is measured against this."""
    return 1 / math.sqrt(max(1, math.prod(size or 1 for size in series.shape[:-1])))


def _as_did(others: int) -> str:
    if not others:
        return ""
    return f"; {others:,} other weight{'s' if others > 1 else ''} changed about as much"
