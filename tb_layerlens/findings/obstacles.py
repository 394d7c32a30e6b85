"""What in a model's make-up can keep it from learning, each as a sentence of advice."""

from collections.abc import Iterator

import numpy as np

from tb_layerlens.findings.arrays import first, largest, where
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.wording import number
from tb_layerlens.records.facts import LINEAR, LayerRole
from tb_layerlens.records.names import ACTIVATION, WEIGHT, spoken

_SHRUNK = 0.2
_HEAVY_DROPOUT = 0.7
_OUT_OF_SCALE = 5
_ONE_OF_MANY = 4
_NEVER_LINEAR = (LayerRole.CUSTOM, LayerRole.RECURRENT, LayerRole.ATTENTION)


def flaws(evidence: Evidence) -> Iterator[str]:
    """Those that training hardly makes up for."""
    yield from in_the_weights(evidence)
    yield from oversized(evidence)
    model, dense = evidence.model, _dense_layers(evidence)
    hidden = [name for name in dense if not model.is_output(name)]
    if hidden and _is_linear(evidence):
        yield (
            f"No layer up to {spoken(dense[-1])} has an activation function, so the model is "
            f"linear however deep it is. Give {spoken(hidden[0])} and the other hidden layers one, "
            'such as "relu".'
        )
    for name in hidden:
        if model.function(name) == "softmax" and not model.is_bypassed(name):
            yield f'The hidden layer {name} ends in a softmax, which lets little pass. Use "relu".'
            break
    for name in model.layers:
        if model.role(name) is LayerRole.DROPOUT and dense and _only_feeds_the_loss(evidence, name):
            yield (
                f"{spoken(name)} drops the model's own predictions. Move it before "
                f"{spoken(dense[-1])}."
            )
            break


def burdens(evidence: Evidence) -> Iterator[str]:
    """Those that a model can overcome."""
    model = evidence.model
    for name, layer in model.layers.items():
        rate = layer.config.get("p" if evidence.is_pytorch else "rate")
        if layer.role is LayerRole.DROPOUT and isinstance(rate, float) and rate >= _HEAVY_DROPOUT:
            yield (
                f"{spoken(name)} drops {rate:.0%} of its values. Lower its rate to between 0.1 and "
                "0.5."
            )
            break
    widths = {series.layer: series.units for series in evidence[ACTIVATION].series}
    for name in _dense_layers(evidence):
        units = widths.get(name)
        is_hidden = not model.is_output(name) and not model.is_bypassed(name)
        if is_hidden and units and units <= 2:
            yield (
                f"Everything has to pass through {spoken(name)}, whose width is {units}. Widen it."
            )
            break
    frozen = [name for name in _dense_layers(evidence) if name not in model.trained]
    if frozen and model.trained and not any(map(model.is_output, model.trained)):
        yield f"{frozen[-1]} is frozen. Make it trainable, and compile again."


def in_the_weights(evidence: Evidence) -> Iterator[str]:
    """Kernels that began as one constant, or that decay has taken away."""
    weights, model = evidence[WEIGHT], evidence.model
    kernels = evidence.is_kernel & (largest(weights["count"]) >= _ONE_OF_MANY)
    kernels &= ~np.isnan(largest(evidence.weight_gradients))
    spreads = first(weights["std"])
    # A second kernel sets a layer's units apart, as beside an adapter that starts at zero.
    varied = {weights.series[row].layer for row in where(evidence.is_kernel & (spreads > 0))}
    for row in where(kernels & (spreads == 0)):
        series, layer = weights.series[row], weights.series[row].layer
        if not (layer in varied or model.is_output(layer) or model.is_bypassed(layer)):
            yield (
                f"All of {series.name} starts at {number(first(weights['mean'])[row])}, so its "
                "units cannot come to differ. Use a random initializer, such as Glorot's."
            )
            break
    left = evidence.lately(weights.rms) / first(weights.rms)
    shrunk = where(kernels & (left < _SHRUNK))
    if shrunk and 2 * len(shrunk) >= kernels.sum():
        yield (
            f"{weights.series[shrunk[0]].name} has shrunk to {number(left[shrunk[0]])} of its "
            "first size. Lower the regularizer's factor or the weight decay a hundredfold."
        )


def oversized(evidence: Evidence) -> Iterator[str]:
    model, weights = evidence.model, evidence[WEIGHT]
    sizes = first(weights["std"])
    for row in () if evidence.first_weights.have_trained_base else where(evidence.is_kernel):
        series = weights.series[row]
        fan_in = series.weight.fan_in if series.weight else None
        is_dense = model.role(series.layer) is LayerRole.LINEAR
        if is_dense and fan_in and sizes[row] * fan_in**0.5 >= _OUT_OF_SCALE:
            yield (
                f"{series.name} starts with a spread of {number(sizes[row])}, where "
                f"{number(fan_in**-0.5)} suits its inputs. Use Glorot's or He's initializer."
            )
            break


def _dense_layers(evidence: Evidence) -> list[str]:
    model = evidence.model
    return [name for name in model.layers if model.role(name) is LayerRole.LINEAR]


def _is_linear(evidence: Evidence) -> bool:
    """Whether nothing bends the signal before the last layer, as far as layers tell."""
    model = evidence.model
    inner = [name for name in model.layers if name not in model.holders]
    if any(model.role(name) in _NEVER_LINEAR for name in model.layers):
        return False
    return all(model.function(name) == LINEAR or model.is_output(name) for name in inner)


def _only_feeds_the_loss(evidence: Evidence, name: str) -> bool:
    model = evidence.model
    later = model.layers_around(name, forward=True)
    is_last = model.traced and not any(model.layers[n].weights for n in later if n in model.layers)
    return is_last and bool(model.outputs_of(name))
