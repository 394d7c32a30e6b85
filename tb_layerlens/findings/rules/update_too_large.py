"""Steps that rewrite the weights instead of adjusting them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tb_layerlens.findings.arrays import largest, median, where
from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding, Severity, shown_by
from tb_layerlens.findings.forgetting import forgetting
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.obstacles import flaws
from tb_layerlens.findings.ranking import as_cause, beside, faults, is_cut_off
from tb_layerlens.findings.wording import number, with_loss
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import WEIGHT, Key

RULE = "update_too_large"
CHECKS = "Updates as large as the weights themselves"

_AFTERMATH_STEPS = 50
_FEWEST_VALUES = 16
_LASTING, _PASSING, _VIOLENT, _OVERWHELMING = 0.2, 1, 5, 15
"""Times the threshold."""
_LITTLE_GAIN = 4
"""Times `least_gain`."""
_LEAP, _GREAT_LEAP = 3, 10
_RECOVERED_FALL, _FULL_FALL = 0.1, 0.75
_OF_TRAINED, _OF_ADAPTERS = 0.02, 0.2
"""Times the threshold. Adapters such as LoRA's are new, and usually get ten times the rate."""
_ADAPTERS_SHARE = 0.1
_OF_THE_SET_UP = frozenset(["data_scale", "output_mismatch"])


def check(evidence: Evidence) -> Iterator[Suspect]:
    ratios = _ratios(evidence)
    peaks = largest(ratios, axis=0)
    large = np.flatnonzero(peaks >= evidence.limits.large_update)
    # Bursts that lie far apart are judged apart: a lively start says nothing of a later wreck.
    gaps = np.flatnonzero(np.diff(evidence.steps[large]) > _AFTERMATH_STEPS)
    has_harmed = False
    for burst in np.split(large, gaps + 1) if len(large) else ():
        at, end = int(burst[0]), int(burst[-1])
        severity: Severity = WARNING if _did_harm(evidence, peaks, at, end) else NOTE
        if has_harmed:  # The same rate does it again, and one finding is enough.
            return
        has_harmed = severity == WARNING
        until = evidence.step(int(large[-1]) if has_harmed else end) + _AFTERMATH_STEPS
        finding = _finding(evidence, ratios, at, severity)
        yield Suspect(finding, Cause.LARGE_UPDATE, everywhere=True, until=until, latent=True)


def review(evidence: Evidence, learning: Learning, found: Sequence[Finding]) -> list[Finding]:
    if undone := _undoes_training(evidence, learning, found):
        return as_cause(undone, found, lambda other: _follows(evidence, learning, undone, other))
    return _with_little_gain(evidence, learning, found)


def _undoes_training(
    evidence: Evidence, learning: Learning, found: Sequence[Finding]
) -> Finding | None:
    """Steps that suit a new model can wipe out what a trained one knew."""
    if not evidence.first_weights.have_trained_base or learning.span < evidence.limits.patience:
        return None
    ratios = _ratios(evidence)
    ratios[~(ratios > 0) | (evidence.steps < learning.start)] = np.nan
    paces = median(ratios.T)
    has_adapters = _share_of_model(evidence, largest(ratios) > 0) < _ADAPTERS_SHARE
    level = _OF_ADAPTERS if has_adapters else _OF_TRAINED
    fast = where(paces >= level * evidence.limits.large_update)
    known, came_trained = faults(found), evidence.first_weights.came_trained
    # A new head's large steps do not explain what became of the base.
    is_told = any(one.rule == RULE and came_trained(one.layer or "") for one in known[:1])
    if not fast or is_told or any(one.rule in _OF_THE_SET_UP for one in known):
        return None
    if not (lost := forgetting(evidence, learning)):
        return None
    at, peak = fast[0], int(np.nanargmax(paces))
    message = (
        f"The updates are too large for a trained model: at step {evidence.step(peak):,} a typical "
        f"kernel changed by {number(paces[peak])} of its size. {lost.sentence}"
    )
    advice = _advice(evidence, peak, is_trained=not has_adapters)
    advice += " Start again from the trained weights."
    rows = {evidence[WEIGHT].series[row].layer: row for row in where(ratios[:, at] > 0)}
    row = next((rows[one] for one in lost.layers if one in rows), int(np.nanargmax(ratios[:, at])))
    series, step = evidence.update_of(row), evidence.step(at)
    return shown_by(series, "update_ratio", RULE, WARNING, step, message, advice)


def _share_of_model(evidence: Evidence, is_chosen: Array) -> float:
    """Of its kernels' values. Quantized weights have no numbers, but count too."""
    sizes = np.nan_to_num(largest(evidence[WEIGHT]["count"])) * evidence.is_kernel
    weights = (one for layer in evidence.model.layers.values() for one in layer.weights)
    unread = (one.shape for one in weights if Key(one.name, WEIGHT) in evidence.data.absences)
    more = sum(math.prod(size or 0 for size in shape) for shape in unread)
    return float(sizes[is_chosen].sum() / max(sizes.sum() + more, 1))


def _follows(evidence: Evidence, learning: Learning, cause: Finding, other: Finding) -> bool:
    if other.rule == "non_finite":
        return evidence.nan_is_overflow
    is_later = other.step >= min(cause.step, learning.start + 1)
    return other.rule == RULE or (is_later and not is_cut_off(other))


def _with_little_gain(
    evidence: Evidence, learning: Learning, found: Sequence[Finding]
) -> list[Finding]:
    """A milder level is enough for a model that has settled little above a constant guess."""
    is_poor = learning.best_gain < _LITTLE_GAIN * evidence.limits.least_gain
    has_had_time = learning.span >= evidence.limits.patience and not evidence.is_running
    if faults(found) or not is_poor or not has_had_time or learning.is_falling:
        return list(found)
    if any(flaws(evidence)):
        return list(found)
    ratios, limit = _ratios(evidence), evidence.limits.large_update
    peaks = np.where(evidence.steps >= learning.start, largest(ratios, axis=0), np.nan)
    has_no_gain = learning.best_gain < evidence.limits.least_gain
    is_lasting = evidence.lately(peaks) >= _LASTING * limit / (2 if has_no_gain else 1)
    if not is_lasting and not largest(peaks) >= _PASSING * limit:
        return list(found)
    finding = _finding(evidence, ratios, int(np.argmax(peaks >= largest(peaks) / 2)), WARNING)
    return beside(finding, [one for one in found if one.rule != RULE])


def _ratios(evidence: Evidence) -> Array:
    weights = evidence[WEIGHT]
    floors = np.array([_usual_size(series) / 2 for series in weights.series])[:, None]
    ratios: Array = evidence.updates / np.maximum(weights.rms, floors)
    ratios[~evidence.is_kernel | (largest(weights["count"]) < _FEWEST_VALUES)] = np.nan
    return ratios


def _did_harm(evidence: Evidence, peaks: Array, at: int, end: int) -> bool:
    """As far as updates and loss tell. Units that died of it are added as its symptoms."""
    progress, limit = evidence.progress, evidence.limits.large_update
    peak = largest(peaks[at : end + 1])
    violent = bool(peak >= _VIOLENT * limit)
    waited = evidence.span >= evidence.limits.patience
    if progress.stalled(at) or (waited and evidence.lately(peaks) >= limit):
        return True
    if not progress.known:
        return violent
    if peak >= _OVERWHELMING * limit and progress.fall(at) < _FULL_FALL:
        return True  # Nothing is left of the weights, even if the model learns a little.
    before = progress.before(at)
    leap = 1 + (largest(progress.loss[at : end + 3]) - before) / np.abs(before)
    unrecovered = (waited or violent) and progress.fall(at) < _RECOVERED_FALL
    return bool((leap >= _LEAP and unrecovered) or (leap >= _GREAT_LEAP and violent))


def _finding(evidence: Evidence, ratios: Array, at: int, severity: Severity) -> Finding:
    ratios = ratios[:, at]
    row = int(np.nanargmax(ratios))
    series = evidence.update_of(row)
    others = int((ratios >= evidence.limits.large_update).sum()) - 1
    message = (
        f"At step {evidence.step(at):,}, one update changed {series.name} by "
        f"{number(ratios[row])} times its size{_as_did(others)}."
    )
    rate = evidence.learning_rate[at]
    advice = _advice(evidence, at, evidence.first_weights.came_trained(series.layer))
    start = evidence.data.starts.get(evidence.step(at))
    if start and 0 < 2 * (earlier := start.earlier_learning_rate or 0) < rate:
        message += f" Training began anew there, with the rate up from {earlier:.3g} to {rate:.3g}."
    message = with_loss(evidence, message, at)
    return shown_by(series, "update_ratio", RULE, severity, evidence.step(at), message, advice)


def _advice(evidence: Evidence, at: int, is_trained: bool) -> str:
    rate, pace = evidence.learning_rate[at], 0.001 if is_trained else 0.01
    return (
        f"Lower the learning rate{f' (it was {rate:.3g})' * bool(rate > 0)} or warm it up, until a "
        f"step changes weights by under {pace} of their size."
    )


def _usual_size(series: Series) -> float:
    """Of a well-initialised kernel. One that starts near zero is measured against this."""
    return 1 / math.sqrt((series.weight and series.weight.fan_in) or 1)


def _as_did(others: int) -> str:
    if others < 1:
        return ""
    return f"; {others:,} other weight{'s' if others > 1 else ''} changed greatly too"
