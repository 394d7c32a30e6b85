"""A model as it ran: its layers, their weights and calls, and the data flow between them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tb_layerlens.records.facts import LayerRole

Shape = tuple[int | None, ...]


def known_size(shape: Shape) -> int:
    """How many values it holds, if an open or empty axis counts as one."""
    return math.prod(size or 1 for size in shape)


@dataclass(frozen=True)
class Weight:
    name: str
    shape: Shape
    dtype: str
    trainable: bool


@dataclass(frozen=True)
class Call:
    """One call of a layer within a step."""

    name: str
    """The layer's name, with `#2`, `#3`, … on later calls."""
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    outputs: tuple[str, ...]
    """The names that the outputs are logged under, in the order of `output_shapes`."""
    scope: str = ""
    """The TensorFlow name scope of the call's ops, where known."""


@dataclass(frozen=True)
class Layer:
    name: str
    class_name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    weights: tuple[Weight, ...] = ()
    """Its own weights; those of inner layers are listed there."""
    calls: tuple[Call, ...] = ()
    parent: str | None = None
    """The layer that holds this one."""
    role: LayerRole | None = None
    """None if the log does not say."""
    function: str | None = None
    """The activation function that it ends in, such as `relu` or `linear`; None if unknown."""

    @property
    def input_shapes(self) -> list[tuple[Shape, ...]]:
        """For each call, the shapes of its inputs."""
        return [call.input_shapes for call in self.calls]

    @property
    def output_shapes(self) -> list[tuple[Shape, ...]]:
        """For each call, the shapes of its outputs."""
        return [call.output_shapes for call in self.calls]


@dataclass(frozen=True)
class Node:
    """A call of an innermost layer, an input of the step, or a loss."""

    name: str
    role: str
    """`layer`, `input` or `loss`."""
    layer: str | None = None
    within: tuple[str, ...] = ()
    """The calls that were running around this one, outermost first."""


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    shape: Shape | None = None
    """Of the tensor that leaves `source`."""


@dataclass(frozen=True)
class Structure:
    layers: tuple[Layer, ...] = ()
    """In execution order: a layer that holds others follows them."""
    nodes: tuple[Node, ...] = ()
    edges: tuple[Edge, ...] = ()
    framework: str | None = None
    """What the model is written in: `keras`, `tensorflow`, `torch` or `jax`."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Structure":
        return Structure(
            tuple(map(_layer, data["layers"])),
            tuple(
                Node(str(n["name"]), str(n["role"]), _name(n["layer"]), _names(n["within"]))
                for n in data["nodes"]
            ),
            tuple(
                Edge(str(e["source"]), str(e["target"]), e["shape"] and shape_from_json(e["shape"]))
                for e in data["edges"]
            ),
            _name(data.get("framework")),
        )


def _layer(data: Mapping[str, Any]) -> Layer:
    weights = (
        Weight(str(w["name"]), shape_from_json(w["shape"]), str(w["dtype"]), bool(w["trainable"]))
        for w in data["weights"]
    )
    calls = (
        Call(
            str(c["name"]),
            tuple(map(shape_from_json, c["input_shapes"])),
            tuple(map(shape_from_json, c["output_shapes"])),
            _names(c["outputs"]),
            str(c["scope"]),
        )
        for c in data["calls"]
    )
    return Layer(
        str(data["name"]),
        str(data["class_name"]),
        dict(data["config"]),
        tuple(weights),
        tuple(calls),
        _name(data["parent"]),
        _role(data.get("role")),
        _name(data.get("function")),
    )


def _role(word: object) -> LayerRole | None:
    if word is None:
        return None
    return next((role for role in LayerRole if role.value == word), LayerRole.CUSTOM)


def shape_from_json(sizes: Iterable[Any]) -> Shape:
    return tuple(None if size is None else int(size) for size in sizes)


def _name(name: object) -> str | None:
    return None if name is None else str(name)


def _names(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, names))
