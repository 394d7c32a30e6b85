"""`diagnose`: runs the rules over a run."""

import numpy as np

from tb_layerlens.findings.causes import causes_first
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, Finding
from tb_layerlens.findings.rules import (
    dead_units,
    exploding_gradient,
    no_gradient,
    non_finite,
    retracing,
    saturation,
    signal_collapse,
    underflow,
    update_too_large,
    update_too_small,
    vanishing_gradient,
)
from tb_layerlens.findings.thresholds import DEFAULTS, Thresholds, checked_thresholds
from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.run import Run, data_of, read
from tb_layerlens.storage import PathLike

_RULES = (
    dead_units,
    saturation,
    vanishing_gradient,
    exploding_gradient,
    signal_collapse,
    update_too_large,
    update_too_small,
    no_gradient,
    underflow,
    retracing,
)

CHECKED: dict[str, str] = {rule.RULE: rule.CHECKS for rule in (non_finite, *_RULES)}
"""Each rule, and what it looks for."""

_ONSET_SLACK = 0.1
_LEAST_SLACK = 3


def diagnose(run: Run | PathLike, **thresholds: float) -> list[Finding]:
    """What is wrong with a run, the most likely cause first.

        for finding in ll.diagnose("logs/run1"):
            print(finding.rule, finding.layer, finding.step, finding.message, finding.advice)

    Args:
        run: What `read` gave, or the run's folder.
        **thresholds: Limits to use in place of the defaults, such as `dead_share=0.7`.
    """
    limits = checked_thresholds(thresholds)
    return find(data_of(run if isinstance(run, Run) else read(run)), limits)


def find(data: RunData, limits: Thresholds = DEFAULTS) -> list[Finding]:
    with np.errstate(all="ignore"):  # NaN stands for "not logged", and compares as false.
        breakdown = non_finite.examine(data)
        found = []
        if breakdown.sound_steps:
            evidence = Evidence(data, limits, breakdown.sound_steps, ends_badly=breakdown.lasting)
            suspects = [suspect for rule in _RULES for suspect in rule.check(evidence)]
            slack = max(_LEAST_SLACK, round(_ONSET_SLACK * evidence.span))
            found = causes_first(suspects, evidence.model, slack)
    if breakdown.finding is None:
        return found
    if breakdown.finding.severity == NOTE:
        return [*found, breakdown.finding]
    # A NaN is never folded away. Only a blow-up that led to it comes before it.
    blow_ups = (exploding_gradient.RULE, update_too_large.RULE) if breakdown.by_overflow else ()
    ahead = [one for one in found if one.rule in blow_ups and one.severity != NOTE][:1]
    return [*ahead, breakdown.finding, *(one for one in found if one not in ahead)]
