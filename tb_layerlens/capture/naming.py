"""Gives layers, taps and weights their names, in order of first use."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tb_layerlens.capture import private_keras
from tb_layerlens.records.measurement import FROZEN, NOT_REQUESTED, STATE, Absence
from tb_layerlens.records.names import WEIGHT, Key, owner, unique


@dataclass(frozen=True, eq=False)
class NamedLayer:
    name: str
    layer: Any
    """A Keras layer, or a tap's name."""
    parent: "NamedLayer | None"


@dataclass(frozen=True, eq=False)
class NamedWeight:
    name: str
    layer_name: str
    variable: Any
    """TensorFlow's own."""
    holder: Any = None
    declared: Any = None
    """The variable as `holder` knows it."""
    is_state: bool = False

    @property
    def why_no_gradient(self) -> Absence:
        if self.is_state:
            return STATE
        parts = (self.variable, self.declared, self.holder)
        return NOT_REQUESTED if all(getattr(p, "trainable", True) for p in parts) else FROZEN


class Names:
    """`model` is the root: it has no name, and its layers' paths start below it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._holders: dict[int, list[Any]] = defaultdict(list)
        self._adopted: dict[int, Any] = {}
        self._layers: dict[int | str, NamedLayer] = {}
        self._weights: dict[int, NamedWeight] = {}
        self._layer_names: set[str] = set()
        self._weight_names: set[str] = set()
        if model is not None:
            self._adopt(model)

    def layer(self, layer: Any, enclosing: Any = None) -> NamedLayer:
        """`enclosing` is the layer that called it, if any."""
        key = layer if isinstance(layer, str) else id(layer)
        if key not in self._layers:
            if isinstance(layer, str):
                name, parent = layer, None
            else:
                parent = self._parent(layer, enclosing)
                name = f"{parent.name}/{layer.name}" if parent else layer.name
                self._adopt(layer)
            name = unique(name, self._layer_names)
            self._layer_names.add(name)
            self._layers[key] = NamedLayer(name, layer, parent)
        return self._layers[key]

    def all_layers(self) -> list[NamedLayer]:
        """Also those that were never called. Use after a step, so that called ones come first."""
        for layer in list(self._adopted.values()):
            if layer is not self.model:
                self.layer(layer)
        return list(self._layers.values())

    def weights_of(self, named: NamedLayer | None) -> list[NamedWeight]:
        """A layer's own weights, or the root's. A shared one stays with its first layer."""
        holder = named.layer if named else self.model
        found = []
        for declared, variable, is_state in own_variables(holder):
            if id(variable) not in self._weights:
                short = declared.name.partition(":")[0].rpartition("/")[2]
                name = self._weight_name(f"{named.name}/{short}" if named else short)
                self._weights[id(variable)] = NamedWeight(
                    name, named.name if named else name, variable, holder, declared, is_state
                )
            if self._weights[id(variable)].holder is holder:
                found.append(self._weights[id(variable)])
        return found

    def weight(self, variable: Any) -> NamedWeight:
        """One that no layer claims keeps its own name, with the name scope it was made in."""
        if id(variable) not in self._weights:
            name = self._weight_name(variable.name.partition(":")[0])
            self._weights[id(variable)] = NamedWeight(name, owner(Key(name, WEIGHT)), variable)
        return self._weights[id(variable)]

    def known_weight(self, variable: Any) -> NamedWeight | None:
        return self._weights.get(id(variable))

    def _weight_name(self, wanted: str) -> str:
        name = unique(wanted, self._weight_names)
        self._weight_names.add(name)
        return name

    def _parent(self, layer: Any, enclosing: Any) -> NamedLayer | None:
        holders = self._holders[id(layer)]
        in_doubt = not holders or any(holder is enclosing for holder in holders)
        parent = enclosing if in_doubt else holders[0]
        return None if parent is None or parent is self.model else self.layer(parent)

    def _adopt(self, layer: Any) -> None:
        if id(layer) in self._adopted:
            return
        self._adopted[id(layer)] = layer
        inner = private_keras.inner_layers(layer)
        for one in inner:
            if id(one) not in self._adopted or self._holders[id(one)]:  # Else a link back up.
                self._holders[id(one)].append(layer)
        for one in inner:
            self._adopt(one)


def own_variables(layer: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each of a layer's own weights as declared, TensorFlow's variable, and whether it is state."""
    if private_keras.is_layer(layer):
        for weights, is_state in zip(private_keras.own_weights(layer), (False, True), strict=True):
            for declared in weights:
                variable = private_keras.backing(declared)
                if hasattr(variable, "read_value"):  # Not a lookup table.
                    yield declared, variable, is_state


def layers_within(layer: Any) -> list[Any]:
    """`layer` and all below it."""
    found, waiting = {}, [layer] if private_keras.is_layer(layer) else []
    while waiting:
        if id(one := waiting.pop()) not in found:
            found[id(one)] = one
            waiting += private_keras.inner_layers(one)
    return list(found.values())
