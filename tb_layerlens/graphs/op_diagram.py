"""The diagram of a graph's ops: all of them, or those of one layer."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Final

from tb_layerlens.graphs import op_text
from tb_layerlens.graphs.copies import originals
from tb_layerlens.graphs.diagram import GROUP, Box, Diagram, Link, Nest
from tb_layerlens.graphs.grouping import subdivide
from tb_layerlens.graphs.limits import GraphError
from tb_layerlens.graphs.ops import Op, Output, expand, scopes_of
from tb_layerlens.graphs.parts import FORWARD, GRADIENT, OPTIMIZER, split
from tb_layerlens.graphs.places import METRICS, SET_UP, places

_MOST_OPS_UNGROUPED: Final = 3
_MOST_LISTED_INPUTS: Final = 100
_MOST_IDENTITIES: Final = 8
_BODY_KINDS: Final = {"body": "loop body", "condition": "loop condition"}


class OpMap:
    """A graph's ops, each with its place among the parts and name scopes."""

    def __init__(self, graph_defs: Sequence[Any]) -> None:
        graph = expand(graph_defs)
        if not graph.ops:
            raise GraphError(
                "This trace is empty: no tf.function ran while it was recorded. Call one between "
                "tf.summary.trace_on() and trace_export()."
            )
        self.ops = graph.ops
        self._bodies = graph.bodies
        self._parts = split(self.ops)
        self._places = places(self.ops, self._parts)
        self._originals = originals(self.ops, self._places)

    @cached_property
    def whole(self) -> dict[str, Any]:
        """The diagram of all ops as JSON; a large one takes seconds to arrange."""
        return self.diagram().to_json()

    def diagram(self, chosen: Collection[int] | None = None) -> Diagram:
        """Constants are left to the details of the op that reads them."""
        wanted = range(len(self.ops)) if chosen is None else sorted(chosen)
        drawn = [index for index in wanted if _is_drawn(self.ops[index])] or list(wanted)
        copies = Counter(self._originals[index] for index in drawn)
        nest = Nest()
        for part in (FORWARD, GRADIENT, OPTIMIZER) if GRADIENT in self._parts.part else ():
            nest.group([part]).detail = "part"
        boxes = {index: self._box(index, count, nest) for index, count in copies.items()}
        for path, group in nest.groups.items():
            if path[-1:] in ((SET_UP,), (METRICS,)):
                group.detail = "aside"
            elif any(path[outer:] in self._bodies for outer in range(3)):
                group.detail = _BODY_KINDS.get(path[-1], "branch")
        nest.root.children = [b for b in nest.root.children if b.children or b.role != GROUP]
        _tidy(nest.root)
        links = self._links(drawn, boxes)
        subdivide(nest.root, links, of_layers=False)
        return Diagram(nest.root, links)

    def of_layer(self, scopes: Collection[str], weights: Collection[str]) -> set[int]:
        """The ops in a layer's name scopes, their gradients, and its weights with their updates."""
        prefixes = {scopes_of(f"{scope.strip('/')}/") for scope in scopes if scope}
        chosen = set()
        for index, op in enumerate(self.ops):
            if op.variable in weights or self._parts.weight.get(index) in weights:
                chosen.add(index)
            elif self._parts.part[index] != OPTIMIZER and op.variable is None:
                paths = (op.scope, scopes_of(op.name))
                if any(path[: len(prefix)] == prefix for path in paths for prefix in prefixes):
                    chosen.add(index)
        return chosen

    def scopes_named(self, layer: str) -> set[str]:
        """The name scopes that end in a layer's path: for calls whose own scope is not known."""
        path = tuple(layer.split("/"))
        return {
            "/".join(scope[:end])
            for scope in {op.scope for op in self.ops}
            for end in range(len(path), len(scope) + 1)
            if scope[end - len(path) : end] == path
        }

    def describe(self, index: int) -> dict[str, Any]:
        op = self.ops[index]
        return {
            "name": op.name,
            "type": op.type,
            "device": op.node.device,
            "attributes": op_text.attributes(op.node),
            "inputs": [self._input(source) for source in op.inputs[:_MOST_LISTED_INPUTS]],
            "after": [self.ops[other].name for other in op.controls[:_MOST_LISTED_INPUTS]],
            "outputs": op_text.output_shapes(op.node)[:_MOST_LISTED_INPUTS],
        }

    def _input(self, source: Output) -> dict[str, Any]:
        op = self.ops[source.op]
        value = op_text.attributes(op.node).get("value") if op.type == "Const" else None
        return {
            "op": self._originals[source.op],
            "name": op.variable or op.name,
            "shape": self._shape(source),
            "value": value,
        }

    def _box(self, index: int, copies: int, nest: Nest) -> Box:
        op = self.ops[index]
        label = op.name.rpartition("/")[2]
        place = self._places[index]
        box = Box("/".join((*place, label)), label, "op", op.type, op=index, copies=copies)
        if op.variable is not None:
            box.role, box.label, box.detail = "variable", op.variable or label, "variable"
        elif op.type in ("Placeholder", "_Arg"):
            box.role = "input"
        nest.group(place).children.append(box)
        return box

    def _links(self, drawn: Sequence[int], boxes: dict[int, Box]) -> list[Link]:
        links: dict[tuple[Box, Box], Link] = {}
        for index in drawn:
            op, target = self.ops[index], boxes[self._originals[index]]
            # Beside data, orderings are TensorFlow's bookkeeping; the op's details list them.
            is_control = not op.inputs
            for source in op.inputs or [Output(other, 0) for other in op.controls]:
                box = self._drawn_source(source, boxes)
                if box is not None and box is not target and (box, target) not in links:
                    shape = "" if is_control else self._shape(source)
                    links[box, target] = Link(box, target, shape, is_control)
        return list(links.values())

    def _drawn_source(self, source: Output, boxes: dict[int, Box]) -> Box | None:
        """Keras hands all gradients to the optimizer through one IdentityN, which is no layer's."""
        for _ in range(_MOST_IDENTITIES):
            op = self.ops[source.op]
            box = boxes.get(self._originals[source.op])
            if box or op.type not in ("Identity", "IdentityN") or source.port >= len(op.inputs):
                return box
            source = op.inputs[source.port]
        return None

    def _shape(self, source: Output) -> str:
        op = self.ops[source.op]
        shapes = [] if op.variable else op_text.output_shapes(op.node)
        is_certain = not source.within or len(shapes) == 1
        return shapes[source.port] if is_certain and source.port < len(shapes) else ""


def _is_drawn(op: Op) -> bool:
    """Every function ends in a nameless NoOp, which only waits for its side effects."""
    return op.type != "Const" and op.name != "NoOp"


def _tidy(group: Box) -> None:
    """Dissolves name scopes that would cost a click and show next to nothing."""
    members: list[Box] = []
    for child in group.children:
        _tidy(child)
        inner = child.children
        is_small = len(inner) <= _MOST_OPS_UNGROUPED and all(b.role != GROUP for b in inner)
        if child.role != GROUP or child.detail or not (is_small or len(inner) == 1):
            members.append(child)
            continue
        for box in inner:
            if box.role != "variable":
                box.label = f"{child.label}/{box.label}"
        members += inner
    group.children = members
