"""Places one more finding among those so far: as their cause, their symptom, or beside them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tb_layerlens.findings.finding import NOTE, SEVERITIES, Finding
from tb_layerlens.records.names import WEIGHT_GRADIENT

# A NaN is never folded away, and retracing has nothing to do with learning.
_ALWAYS_APART = ("non_finite", "retracing")


def faults(found: Sequence[Finding]) -> list[Finding]:
    """The warnings and errors that can keep a model from learning."""
    return [one for one in found if one.severity != NOTE and one.rule != "retracing"]


def is_cut_off(finding: Finding) -> bool:
    """Whether weights have no gradient at all. That lies in the code, so no other fault did it."""
    return finding.rule == "no_gradient" and finding.kind != WEIGHT_GRADIENT


def as_cause(
    cause: Finding, found: Sequence[Finding], explains: Callable[[Finding], bool]
) -> list[Finding]:
    """It takes the place of the first that it explains, and is as severe as the worst of them."""
    explained = [one for one in found if explains(one)]
    folded = [one for one in explained if one.rule not in _ALWAYS_APART]
    symptoms = [s for one in folded for s in (replace(one, symptoms=()), *one.symptoms)]
    cause = _with_symptoms(cause, symptoms)
    if not faults(explained):
        return beside(cause, [one for one in found if one not in folded])
    at = found.index(faults(explained)[0])
    return [*found[:at], cause, *(one for one in found[at:] if one not in folded)]


def as_symptom(symptom: Finding, found: Sequence[Finding], cause: Finding) -> list[Finding]:
    return [_with_symptoms(one, [symptom]) if one is cause else one for one in found]


def beside(finding: Finding, found: Sequence[Finding]) -> list[Finding]:
    """A fault goes after the other faults, and a note to the end."""
    at = len(found)
    if finding.severity != NOTE:
        at = max((at + 1 for at, one in enumerate(found) if faults([one])), default=0)
    return [*found[:at], finding, *found[at:]]


def _with_symptoms(cause: Finding, symptoms: Sequence[Finding]) -> Finding:
    ordered = sorted([*cause.symptoms, *symptoms], key=lambda one: SEVERITIES.index(one.severity))
    severity = min((one.severity for one in (cause, *ordered)), key=SEVERITIES.index)
    return replace(cause, severity=severity, symptoms=tuple(ordered))
