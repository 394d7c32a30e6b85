"""Inputs or targets so far from unit scale that training suffers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tb_layerlens.findings.arrays import first, largest, median, smallest
from tb_layerlens.findings.constant_guess import COST_OF_ERROR, features
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding
from tb_layerlens.findings.last_layer import RANGES
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.ranking import as_cause, beside, faults, is_cut_off
from tb_layerlens.findings.wording import extent, number, with_excuse
from tb_layerlens.records.data import Values
from tb_layerlens.records.facts import LayerRole
from tb_layerlens.records.names import ACTIVATION, INPUT, TARGET, Key

RULE = "data_scale"
CHECKS = "Inputs and targets far from unit scale"

_MILDLY = 1 / 3
_TARGETS, _SMALL = 3, 2
"""Times the threshold: targets must be further off, and small inputs too."""
_OFFSET = 2
_UNEVEN = 30
_MOST_TENSORS = 16
_POOR_GAIN, _POOR_GAIN_OF_REGRESSION, _NO_GAIN = 0.6, 0.35, 0.15
_UNMOVED = 30
_DIVIDE = "Divide them by 255, as a Rescaling layer does."
_NORMALIZING = (LayerRole.BATCH_NORMALIZATION, LayerRole.NORMALIZATION)
_OF_LARGE_DATA = (
    "dead_units", "saturation", "exploding_gradient", "attention_collapse", "activation_growth",
    "vanishing_gradient", "signal_collapse", "loss_spike", "no_gradient",
)  # fmt: skip
_OF_SMALL_DATA = ("vanishing_gradient", "signal_collapse", "update_too_small", "dead_units")


@dataclass(frozen=True)
class _Oddity:
    key: Key
    excess: float
    """How many times further from unit scale it is than the threshold allows."""
    is_large: bool
    message: str
    advice: str
    is_absorbed: bool = False
    """A normalisation follows the layer that takes it."""


def review(evidence: Evidence, learning: Learning, found: Sequence[Finding]) -> list[Finding]:
    oddities = [*_inputs(evidence, learning), *_targets(evidence, learning)]
    oddities = sorted((o for o in oddities if o.excess >= _MILDLY), key=lambda o: -o.excess)
    if not oddities:
        return list(found)
    worst = oddities[0]

    def explains(other: Finding) -> bool:
        return any(_explains(evidence, learning, oddity, other) for oddity in oddities)

    others = faults(found)
    is_harmful = explains(others[0]) if others else _learns_badly(evidence, learning, worst)
    if not is_harmful and worst.excess < 1:
        return list(found)
    told = [worst, *(one for one in oddities if one.key.kind != worst.key.kind)][:2]
    message, advice = (" ".join(getattr(o, part) for o in told) for part in ("message", "advice"))
    if not is_harmful:
        advice = with_excuse(advice)
    is_logged = worst.key in evidence.data.series
    finding = Finding(
        RULE,
        WARNING if is_harmful else NOTE,
        worst.key.name if is_logged else None,
        learning.start,
        message,
        advice,
        name=worst.key.name if is_logged else None,
        kind=worst.key.kind if is_logged else None,
        metric="data" if is_logged else None,
    )
    return as_cause(finding, found, explains) if is_harmful else beside(finding, found)


def _explains(evidence: Evidence, learning: Learning, oddity: _Oddity, other: Finding) -> bool:
    if other.rule == "non_finite":
        return oddity.is_large and oddity.excess >= 1 and evidence.nan_is_overflow
    if oddity.is_absorbed or other.step > learning.start + max(20, evidence.span // 4):
        return False
    if not oddity.is_large:
        return oddity.excess >= 1 and other.rule in _OF_SMALL_DATA
    # Adam's steps do not grow with the data.
    if any(one.rule == "update_too_large" for one in (other, *other.symptoms)):
        return oddity.excess >= 1 and evidence.updates_follow_gradients
    if other.rule == "update_too_small":  # A rate that was lowered to cope with them.
        return oddity.excess >= 1 and not evidence.updates_follow_gradients
    if is_cut_off(other):
        return False
    return other.rule in _OF_LARGE_DATA and (oddity.excess >= 1 or other.rule == "saturation")


def _learns_badly(evidence: Evidence, learning: Learning, oddity: _Oddity) -> bool:
    if evidence.is_running or learning.span < evidence.limits.patience / 2:
        return False
    if oddity.excess < 1 or oddity.is_absorbed:
        return learning.gain < _NO_GAIN
    is_regression = learning.term is not None and learning.term.kind in COST_OF_ERROR
    if math.isnan(learning.gain):
        return evidence.progress.stalled() and evidence.first_weights.have_new_part
    return learning.gain < (_POOR_GAIN_OF_REGRESSION if is_regression else _POOR_GAIN)


def _inputs(evidence: Evidence, learning: Learning) -> Iterator[_Oddity]:
    names = dict.fromkeys([*learning.facts.inputs, *evidence[INPUT].row])
    for name in list(names)[:_MOST_TENSORS]:
        own = learning.facts.inputs.get(name) or _logged(evidence, INPUT, name)
        for source, taker in _entrances(evidence, name):
            values = own if source == name else _as_handed_on(evidence, own, source)
            what = f"The values of {name}" if source == name else f"After {source}, {name}'s values"
            if values and (oddity := _input_oddity(evidence, name, values, what, source, taker)):
                yield oddity
                break


def _entrances(evidence: Evidence, name: str) -> Iterator[tuple[str, str | None]]:
    """Each first layer that multiplies the input by weights, after the tensor that it takes."""
    model = evidence.model
    if not model.traced:
        if "float" in evidence.data.series[Key(name, INPUT)].dtype:
            yield name, None
        return
    if any(model.role(one) is LayerRole.EMBEDDING for one in model.after.get(name, ())):
        return  # Tokens, which elsewhere serve as masks or positions.
    waiting, seen = [name], {name}
    for source in waiting:
        for target in model.after.get(source, ()):
            role, layer = model.role(target), model.layers.get(model.layer_of.get(target, target))
            if target in seen or layer is None or role in (LayerRole.EMBEDDING, *_NORMALIZING):
                continue
            seen.add(target)
            if role in (LayerRole.LINEAR, LayerRole.RECURRENT, LayerRole.ATTENTION) or (
                role is LayerRole.CUSTOM and layer.name in model.trained
            ):
                yield source, target
            else:
                waiting.append(target)


def _as_handed_on(evidence: Evidence, own: Values | None, source: str) -> Values | None:
    """The input's own facts, which know its features, if the layers so far left its scale alone."""
    values = _logged(evidence, ACTIVATION, source)
    if own and values and 0.5 * own.std <= values.std <= 2 * own.std:
        return own if abs(values.mean - own.mean) <= own.std else values
    return values


def _logged(evidence: Evidence, kind: str, name: str) -> Values | None:
    tensors = evidence[kind]
    if (row := tensors.row.get(name)) is None:
        return None
    low, high = float(smallest(tensors["min"][row])), float(largest(tensors["max"][row]))
    mean, std = (float(median(tensors[column][row])) for column in ("mean", "std"))
    std = math.hypot(std, float(median(np.abs(tensors["mean"][row] - mean))))
    return Values(0, (), "", low, high, mean, std, False)


def _input_oddity(
    evidence: Evidence, name: str, values: Values, what: str, source: str, taker: str | None
) -> _Oddity | None:
    means, spreads = features(values)
    sizes, limit = np.hypot(means, spreads), evidence.limits.data_scale
    size, spread = float(largest(sizes)), float(largest(spreads))
    advice = (
        "Standardise each feature to a mean of 0 and a spread of 1, as an adapted Normalization "
        "layer does."
    )
    if size >= _MILDLY * limit and not _is_scaled_on_the_way(evidence, taker, values):
        message, excess, is_large = f"{what} run {extent(values)}", size / limit, True
        if values.min == 0 and values.max == 255:
            advice = _DIVIDE
        elif size > _UNEVEN * smallest(sizes[spreads > 0]):
            message += (
                f": feature {int(sizes.argmax())} is about {number(size)} in size, and another "
                f"only {number(smallest(sizes[spreads > 0]))}"
            )
        elif values.min >= 0 and 128 < values.max <= 255 and values.mean < 3 * values.std:
            advice = _DIVIDE
    elif spread > 0 and size > _OFFSET * _MILDLY * limit * spread:
        message = f"{what} differ by only {number(spread)}, at a size of {number(size)}"
        excess, is_large = size / spread / (_OFFSET * limit), False
    elif 0 < spread * _SMALL * limit * _MILDLY < 1:
        message = f"{what} are tiny: they run {extent(values)}"
        excess, is_large = 1 / (spread * _SMALL * limit), False
        advice = f"Check that they are not scaled twice. {advice}"
    else:
        return None
    model = evidence.model
    later = model.after.get(taker or "", ())
    is_absorbed = bool(later) and all(model.role(one) in _NORMALIZING for one in later)
    is_absorbed &= RANGES.get(model.function(taker or "") or "", (0, math.inf))[1] == math.inf
    if source != name and model.role(source) is LayerRole.INPUT_SCALING:
        advice = f"Adapt {source} to the data, or correct its scale: it should give values near 1."
    return _Oddity(Key(name, INPUT), excess, is_large, f"{message}.", advice, is_absorbed)


def _is_scaled_on_the_way(evidence: Evidence, taker: str | None, values: Values) -> bool:
    """Plain ops, such as `x / 255`, are not logged, but show in the size of the next output."""
    outputs = evidence[ACTIVATION]
    if (row := outputs.row.get(taker or "")) is None or evidence.first_weights.have_trained_base:
        return False
    size = float(first(outputs.rms[row]))
    if RANGES.get(evidence.model.function(taker or "") or "", (0, math.inf))[1] <= 1:
        is_dense = evidence.model.role(taker or "") is LayerRole.LINEAR
        return is_dense and bool(first(outputs["max"][row]) < 0.9)
    return 0 < size < min(1.0, math.hypot(values.mean, values.std) / _UNMOVED)


def _targets(evidence: Evidence, learning: Learning) -> Iterator[_Oddity]:
    limit = _TARGETS * evidence.limits.data_scale
    for term in learning.facts.losses[:_MOST_TENSORS]:
        if term.kind not in COST_OF_ERROR or learning.targets_drift:
            continue
        means, spreads = features(term.targets)
        size, spread = float(largest(np.hypot(means, spreads))), float(largest(spreads))
        if size > 1 or spread > 0:
            yield _Oddity(
                Key(term.target or "", TARGET),
                size / limit if size > 1 else 1 / (spread * limit) if size < 0.1 else 0.0,
                size > 1,
                f"The targets of {term.label} run {extent(term.targets)}.",
                "Standardise the targets to a mean of 0 and a spread of 1, and scale the "
                "predictions back.",
            )
