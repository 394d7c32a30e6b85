"""Keras' layers as the core's `ModelTree`."""

from collections.abc import Iterator, Sequence
from typing import Any

from tb_layerlens.backends.keras import facts, private, wrappers
from tb_layerlens.backends.keras.configs import config_of
from tb_layerlens.capture.protocols import OwnWeight
from tb_layerlens.records.structure import Layer


class KerasTree:
    """`underneath` is the framework that Keras runs on. `is_sharded` holds for every weight."""

    def __init__(self, underneath: str, is_sharded: bool = False) -> None:
        self._underneath, self._is_sharded = underneath, is_sharded

    def children(self, layer: Any) -> Sequence[Any]:
        return private.inner_layers(layer)

    def name(self, layer: Any) -> str:
        return str(layer.name)

    def describe(self, layer: Any) -> Layer:
        role, function = facts.role_of(layer), facts.function_of(layer)
        return Layer("", type(layer).__name__, config_of(layer), role=role, function=function)

    def weights(self, layer: Any) -> Iterator[OwnWeight]:
        inner = wrappers.inner_names(layer)
        for declared, variable, is_state in own_variables(layer):
            is_frozen = not all(getattr(p, "trainable", True) for p in (variable, declared, layer))
            name = declared.name.partition(":")[0].rpartition("/")[2]
            name = inner.get(id(declared)) or name
            about = is_state, is_frozen, None if inner else facts.weight_facts(layer, declared)
            yield OwnWeight(name, variable, *about, self._is_sharded, _is_overwritten(declared))

    def loose_weight(self, variable: Any) -> OwnWeight:
        return OwnWeight(variable.name.partition(":")[0], variable, False, not variable.trainable)

    def loops(self, layer: Any) -> bool:
        return private.loops_over_time(layer)

    def moving_average(self, layer: Any) -> tuple[float, float] | None:
        settings = getattr(layer, "momentum", None), getattr(layer, "epsilon", None)
        return settings if all(isinstance(one, int | float) for one in settings) else None  # type: ignore[return-value]

    def framework(self, has_layers: bool) -> str:
        return facts.FRAMEWORK if has_layers else self._underneath


def own_variables(layer: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each of a layer's own weights as declared, its variable, and whether it is state."""
    for weights, is_state in zip(private.own_weights(layer), (False, True), strict=True):
        for declared in weights:
            variable = private.backing(declared)
            if hasattr(variable, "assign_add"):  # Not a lookup table.
                yield declared, variable, is_state or _is_overwritten(declared)


def _is_overwritten(declared: Any) -> bool:
    return bool(getattr(declared, "overwrite_with_gradient", False))


def variables_within(layer: Any) -> list[Any]:
    return [own for one in layers_within(layer) for _, own, _ in own_variables(one)]


def layers_within(layer: Any) -> list[Any]:
    """`layer` and all below it."""
    found, waiting = {}, [layer] if private.is_layer(layer) else []
    while waiting:
        if id(one := waiting.pop()) not in found:
            found[id(one)] = one
            waiting += private.inner_layers(one)
    return list(found.values())
