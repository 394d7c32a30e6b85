"""What we know of a trace of the user's function, and the record of its ops."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tb_layerlens.capture import private_tf
from tb_layerlens.capture.eager_ops import EagerOp, as_graph
from tb_layerlens.graphs.op_graph import pack_trace
from tb_layerlens.records import format
from tb_layerlens.records.step import Document

# Beyond this many traces of one function, only their number and size are written.
_MOST_GRAPHS = 20
_MOST_SIGNATURE_LENGTH = 300


class _Census(NamedTuple):
    op_types: Counter[str]
    random_ops: frozenset[tuple[str, int, int]]
    marks: Counter[object]


class Trace:
    """Kept on the concrete function itself, so that it lives exactly as long."""

    def __init__(self, concrete: Any, function: Any = None) -> None:
        self.concrete = concrete
        self._function_id = id(function)
        self.twins: dict[object, Any] = {}

    @staticmethod
    def of(function: Any, concrete: Any) -> "Trace | None":
        """None unless it is one of the function's traces. Only the first look is slow."""
        trace: Trace | None = getattr(concrete, "layerlens_trace", None)
        if trace is None and any(concrete is own for own in private_tf.traces_of(function)):
            trace = concrete.layerlens_trace = Trace(concrete, function)
        return trace if trace and trace._function_id == id(function) else None

    @property
    def op_types(self) -> Counter[str]:
        return self._census.op_types

    @cached_property
    def random_ops(self) -> frozenset[tuple[str, int, int]]:
        return self._census.random_ops

    def does_all_of(self, other: "Trace") -> bool:
        """Whether it has the other's random streams, constants and writes to variables."""
        ours, theirs = self._census, other._census
        return ours.random_ops == theirs.random_ops and ours.marks >= theirs.marks

    @cached_property
    def _census(self) -> _Census:
        graph_def = self.concrete.graph.as_graph_def()
        nodes = list(_nodes(graph_def))
        random = (node for node in nodes if draws_noise(node))
        seeds = ((node.op, node.attr["seed"].i, node.attr["seed2"].i) for node in random)
        marks: Counter[object] = Counter()
        for node in graph_def.node:
            if node.op.startswith(("Assign", "ResourceScatter", "ResourceApply")):
                marks[node.op] += 1
            elif node.op == "Const" and node.attr["dtype"].type in private_tf.FLOATS:
                marks[hash(node.attr["value"].tensor.SerializeToString())] = 1
        return _Census(Counter(node.op for node in nodes), frozenset(seeds), marks)


def draws_noise(node: Any) -> bool:
    """Whether the op keeps a random stream in its kernel, of which each trace has its own."""
    if "seed2" not in node.attr or not private_tf.is_stateful(node.op):
        return False
    return "dropout" not in node.attr or bool(node.attr["dropout"].f)


def _nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def trace_document(
    trace: Trace, function: str, index: int, name_of: Callable[[Any], str | None]
) -> Document:
    """`name_of` gives a variable's readable name, if it has one."""
    graph = trace.concrete.graph
    arguments = graph.inputs[: private_tf.argument_count(trace.concrete)]
    signature = ", ".join(f"{one.dtype.name}{one.shape}".replace(" ", "") for one in arguments)
    body = {
        "function": function,
        "index": index,
        "ops": trace.op_types.total(),
        "signature": signature[:_MOST_SIGNATURE_LENGTH],
    }
    if index >= _MOST_GRAPHS:
        return Document(format.TRACE, {**body, "graph": False})
    by_handle = {}
    for variable in graph.variables:
        for part in getattr(variable, "values", None) or [variable]:
            with contextlib.suppress(AttributeError, ValueError):
                by_handle[id(part.handle)] = name_of(variable) or variable.name.partition(":")[0]
    names = {
        inner.op.name: by_handle[id(outer)]
        for outer, inner in graph.captures
        if id(outer) in by_handle
    }
    data = graph.as_graph_def(add_shapes=True).SerializeToString()
    return Document(format.TRACE, body, pack_trace(data, names))


def eager_document(ops: Sequence[EagerOp], names_by_handle: dict[int, str]) -> Document:
    """The ops that an eager step ran, in the form of a trace."""
    graph, variables = as_graph(ops, names_by_handle)
    body = {"function": "eager step", "index": 0, "ops": len(graph.node), "signature": ""}
    return Document(format.TRACE, body, pack_trace(graph.SerializeToString(), variables))
