"""What the Graph view needs of a run: its traces, and which ops are a layer's."""

from collections.abc import Sequence
from dataclasses import dataclass

from tb_layerlens.errors import NotLoggedError, listing
from tb_layerlens.graphs.op_diagram import OpMap
from tb_layerlens.reading.data import LoggedDocument
from tb_layerlens.records.structure import Structure


@dataclass(frozen=True)
class Trace:
    step: int
    function: str
    ops: int
    signature: str
    has_graph: bool


def traces(documents: Sequence[LoggedDocument]) -> list[Trace]:
    return [
        Trace(
            document.step,
            str(document.body.get("function", "")),
            ops if isinstance(ops := document.body.get("ops"), int) else 0,
            str(document.body.get("signature", "")),
            document.body.get("graph") is not False,
        )
        for document in documents
    ]


def fingerprint(structure: Structure) -> str:
    """Changes when the layer diagram would, so the page need not ask for it at each new step."""
    calls = tuple(layer.calls for layer in structure.layers)
    return f"{hash((structure.nodes, structure.edges, calls)):x}" if structure.nodes else ""


def layer_ops(ops: OpMap, structure: Structure, name: str) -> set[int]:
    """The ops of a layer with all inside it, or of one of its calls (`conv#2`)."""
    known = {layer.name: layer for layer in structure.layers}
    calls = [(layer, call) for layer in structure.layers for call in layer.calls]
    layer = known.get(name) or next((layer for layer, call in calls if call.name == name), None)
    if layer is None:
        raise NotLoggedError(f"There is no layer {name!r}. Layers: {listing([*known])}.")
    scopes = {call.scope for call in layer.calls if call.name == name and call.scope}
    weights = {
        weight.name
        for other in structure.layers
        if other is layer or other.name.startswith(f"{layer.name}/")
        for weight in other.weights
    }
    chosen = ops.of_layer(scopes or ops.scopes_named(layer.name), weights)
    if not chosen:
        raise NotLoggedError(
            f"No op of this trace lies in the name scope of {name!r}. It may compute nothing, or "
            "run in another trace, or be a tap outside any tf.name_scope."
        )
    return chosen
