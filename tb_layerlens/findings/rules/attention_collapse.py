"""Attention logits that grow until each query attends to one position."""

from collections.abc import Sequence

import numpy as np

from tb_layerlens.findings.arrays import first, largest, median, onset
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.ranking import as_cause, as_symptom, beside, faults, is_cut_off
from tb_layerlens.findings.wording import number, with_loss
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import ACTIVATION, Key, spoken

RULE = "attention_collapse"
CHECKS = "Attention logits that grow until heads attend to one position"

_NARROW = 0.25
"""Of the entropy of even attention."""
_GROWTH = 3
_LEARNS_WELL = 0.7
_AT_ONCE = 5
_BLOW_UPS = ("update_too_large", "exploding_gradient", "loss_spike")


def review(evidence: Evidence, learning: Learning, found: Sequence[Finding]) -> list[Finding]:
    steps, limit = np.array(list(evidence.internals)), evidence.limits.attention_logit
    names = list(evidence.internals[steps[-1]].attention) if len(steps) else []
    if not names:
        return list(found)
    logits, shares = np.moveaxis(np.array([_sharpest(evidence, name) for name in names]), -1, 0)
    recent = slice(-max(1, min(5, len(steps) // 4)), None)
    logit, share = median(logits[:, recent]), median(shares[:, recent])
    # A trained model may come with sharp heads.
    is_new = (logit >= _GROWTH * first(logits)) | (not evidence.first_weights.have_trained_base)
    collapsed = (logit >= limit) & (share < _NARROW) & is_new
    if not collapsed.any():
        return list(found)
    row = int(np.where(collapsed, logit, 0).argmax())
    came_with = first(logits[row]) if evidence.first_weights.have_trained_base else 0
    is_large = logits[row] >= max(limit / 2, _GROWTH * came_with / 2)
    name, at = names[row], onset(is_large, ~np.isnan(logits[row]))
    step, others = int(steps[at]), int(collapsed.sum()) - 1
    grew = f"grew from {number(first(logits[row]))} to" if at else "is"
    message = (
        f"The attention of {spoken(name)} has collapsed since step {step:,}: its largest logit "
        f"{grew} {number(logit[row])}, and that head's entropy is {share[row]:.0%} of even "
        "attention's."
    )
    if others:
        message += f" So has that of {others:,} more layer{'s' * (others > 1)}."
    rate = float(largest(evidence.learning_rate))
    advice = (
        f"Lower the learning rate{f' (it reached {rate:.3g})' * (rate > 0)} or warm it up for "
        "longer, or normalise the queries and keys."
        if at
        else "The logits were large before any update. Normalise the layer's inputs, and divide "
        "the logits by the root of the keys' size."
    )
    is_fine = learning.gain >= _LEARNS_WELL if learning.gain <= 1 else evidence.progress.learned()
    is_early = evidence.is_running and evidence.span < evidence.limits.patience
    is_logged = Key(name, ACTIVATION) in evidence.data.series
    finding = Finding(
        RULE,
        NOTE if (is_fine or is_early) and not evidence.ends_badly else WARNING,
        evidence.model.layer_of.get(name, name),
        step,
        with_loss(evidence, message),
        advice,
        name=name if is_logged else None,
        kind=ACTIVATION if is_logged else None,
        metric="attention",
    )
    if finding.severity == NOTE:
        return beside(finding, found)
    # What one blow broke at once is that blow's symptom. Logits that crept up are the cause.
    before = int(steps[max(at - 1, 0)])
    for other in faults(found):
        if other.rule in _BLOW_UPS and before - _AT_ONCE <= other.step < step + (at == 0):
            is_sudden = step <= learning.start + _AT_ONCE or logits[row, max(at - 2, 0)] < limit / 5
            if is_sudden:
                return as_symptom(finding, found, other)
    return as_cause(finding, found, lambda other: _explains(evidence, step, other))


def _sharpest(evidence: Evidence, name: str) -> Array:
    """At each step: the largest logit, and its head's share of the entropy of even attention."""
    found = np.full((len(evidence.internals), 2), np.nan)
    for at, internals in enumerate(evidence.internals.values()):
        heads = internals.attention.get(name)
        if heads and heads.max_logit and heads.uniform_entropy > 0:
            head = int(np.argmax(heads.max_logit))
            found[at] = heads.max_logit[head], heads.entropy[head] / heads.uniform_entropy
    return found


def _explains(evidence: Evidence, step: int, other: Finding) -> bool:
    if other.rule == "non_finite":
        return evidence.nan_is_overflow
    return not is_cut_off(other) and (other.rule in _BLOW_UPS or other.step >= step // 2)
