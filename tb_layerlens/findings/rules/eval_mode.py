"""A model that is trained in eval mode, so that dropout is off and no statistics are gathered."""

from collections.abc import Sequence

from tb_layerlens.errors import listing
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding, Severity
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.ranking import as_cause
from tb_layerlens.records.facts import LayerRole

RULE = "eval_mode"
CHECKS = "Training in eval mode"

_WITHOUT_NORMALIZATION = (
    "dead_units", "saturation", "vanishing_gradient", "exploding_gradient", "signal_collapse",
    "activation_growth", "update_too_small", "loss_spike",
)  # fmt: skip


def review(evidence: Evidence, learning: Learning, found: Sequence[Finding]) -> list[Finding]:
    if not (steps := evidence.last_steps_with(lambda loop: bool(loop.in_eval))):
        return list(found)
    layers, step = evidence.loops[steps[-1]].in_eval, steps[0]
    roles = {evidence.model.role(name) for name in layers}
    normalizes = LayerRole.BATCH_NORMALIZATION in roles
    effects = ["dropout is off"] * (LayerRole.DROPOUT in roles)
    effects += ["batch normalisation neither uses nor gathers the batches' statistics"] * normalizes
    message = (
        f"The model is trained in eval mode from step {step:,} on, so "
        f"{' and '.join(effects) or 'it acts as in validation'} ({listing(list(layers), 6)})."
    )
    # A trained model may be tuned so on purpose, as in reinforcement learning.
    is_from_the_start = step <= max(learning.start, evidence.step(0))
    severity: Severity = (
        NOTE if is_from_the_start and evidence.first_weights.have_trained_base else WARNING
    )
    advice = "Call model.train() before the training loop, and again after each validation."
    finding = Finding(RULE, severity, layers[0], step, message, advice)

    def explains(other: Finding) -> bool:
        is_its_kind = other.rule in (*_WITHOUT_NORMALIZATION, "stale_statistics")
        return normalizes and severity != NOTE and is_its_kind and other.step >= step

    return as_cause(finding, found, explains)
