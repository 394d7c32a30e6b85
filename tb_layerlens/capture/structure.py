"""A step's structure: its layers, and the data flow between them."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tb_layerlens.capture.named_outline import NamedCall, NamedOutline
from tb_layerlens.capture.observed import Argument, Feed, Input, loss_name
from tb_layerlens.capture.protocols import Arrays, ModelTree
from tb_layerlens.records.catalog import weave
from tb_layerlens.records.facts import LayerRole
from tb_layerlens.records.names import unique
from tb_layerlens.records.structure import Call, Edge, Layer, Node, Shape, Structure, Weight


def describe(named: NamedOutline, tree: ModelTree, arrays: Arrays) -> Structure:
    layers = tuple(_layers(named, tree, arrays))
    nodes, edges = _graph(named, {layer.name for layer in layers})
    framework = tree.framework(has_layers=not all(layer.is_tap for layer in named.layers))
    return Structure(layers, nodes, edges, framework)


def combine(old: Structure, new: Structure) -> Structure:
    """For steps that take different branches: all that either one ran."""
    layers = {layer.name: layer for layer in new.layers}
    for layer in old.layers:
        if layer.name not in layers or len(layer.calls) >= max(len(layers[layer.name].calls), 1):
            layers[layer.name] = layer
    called, uncalled = (
        [one.name for one in old.layers if bool(one.calls) is c] for c in (True, False)
    )
    order = dict.fromkeys([*weave(called, (layer.name for layer in new.layers)), *uncalled])
    nodes = {node.name: node for node in (*new.nodes, *old.nodes)}
    edges = {(edge.source, edge.target): edge for edge in (*new.edges, *old.edges)}
    node_order = weave([node.name for node in old.nodes], (node.name for node in new.nodes))
    return Structure(
        tuple(layers[name] for name in order),
        tuple(nodes[name] for name in node_order),
        tuple(edges.values()),
        old.framework,
    )


def _layers(named: NamedOutline, tree: ModelTree, arrays: Arrays) -> Iterator[Layer]:
    calls, weights = defaultdict(list), defaultdict(list)
    for call in named.calls:
        calls[call.layer].append(_call(named, call))
    for one in named.weights:
        shape, dtype, _ = arrays.describe(one.variable)
        is_trainable = not (one.own.is_state or one.own.is_frozen)
        weights[one.layer_name].append(Weight(one.name, shape, dtype, is_trainable))
    for layer in named.layers:
        yield replace(
            Layer("", "tap", role=LayerRole.CUSTOM) if layer.is_tap else tree.describe(layer.layer),
            name=layer.name,
            weights=tuple(weights.pop(layer.name, ())),
            calls=tuple(calls[layer]),
            parent=layer.parent.name if layer.parent else None,
        )
    for name, loose in weights.items():
        yield Layer(name, "Variable", weights=tuple(loose), role=LayerRole.CUSTOM)


def _call(named: NamedOutline, call: NamedCall) -> Call:
    inputs = zip(*([port.shape for port in one.inputs] for one in call.replicas), strict=True)
    return Call(
        call.name,
        tuple(map(named.shape, inputs)),
        tuple(named.output_shape(call, at) for at in range(len(call.first.outputs))),
        call.output_names,
        call.first.scope,
    )


class _Feeder(NamedTuple):
    name: str
    shape: Shape | None
    input: Hashable = None
    """For an input of the step, what tells it from others of the same name."""


def _feeders(
    named: NamedOutline, feeds: Mapping[int, Sequence[Feed]], index: int
) -> Iterator[_Feeder]:
    """As a closure that calls itself, this would hold the step's tensors in a cycle."""
    for origin, output in feeds.get(index, ()):
        if isinstance(origin, Argument):
            yield _Feeder(origin.name, None, origin)
        elif call := named.call_at.get(origin):
            output = min(output, len(call.first.outputs) - 1)
            yield _Feeder(call.name, named.output_shape(call, output))
        elif isinstance(event := named.outline.events[origin], Input):
            layers = [one for one in _feeders(named, feeds, origin) if not one.input]
            yield from layers or [_Feeder(event.name, named.shape([event.shape]), (origin,))]


def _graph(named: NamedOutline, taken: set[str]) -> tuple[tuple[Node, ...], tuple[Edge, ...]]:
    events = named.outline.events
    feeders = functools.partial(_feeders, named, named.outline.feeds())
    inputs: dict[Hashable, str] = {}
    nodes: dict[str, Node] = {}
    edges: dict[tuple[str, str], Edge] = {}
    for index, call in named.call_at.items():
        if call.first.is_leaf and not events[index].replica:
            within = tuple(around.name for around in named.calls_around(call))
            nodes.setdefault(call.name, Node(call.name, "layer", call.layer.name, within))
            for source, shape, step_input in feeders(index):
                if step_input:
                    source = inputs.setdefault(step_input, unique(source, taken))
                if source != call.name:
                    edges.setdefault((source, call.name), Edge(source, call.name, shape))
    for count, indexes in enumerate(named.outline.losses()):
        name = unique(loss_name(count), taken)
        for source, shape, step_input in feeders(min(indexes, key=lambda at: events[at].replica)):
            # Inputs that only the loss takes, such as labels, are left out.
            if step_input in inputs or (not step_input and source in nodes):
                source = inputs.get(step_input, source)
                edges.setdefault((source, name), Edge(source, name, shape))
        nodes[name] = Node(name, "loss")
    input_nodes = [Node(name, "input") for name in dict.fromkeys(inputs.values())]
    return (*input_nodes, *nodes.values()), tuple(edges.values())
