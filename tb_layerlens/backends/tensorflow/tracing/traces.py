"""What we know of a trace of the user's function, and the record of its ops."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.tracing.eager_ops import EagerOp, as_graph
from tb_layerlens.graphs.op_graph import pack_trace
from tb_layerlens.records import format
from tb_layerlens.records.step import Document

# Beyond this many traces of one function, only their number and size are written.
MOST_GRAPHS = 20
_MOST_SIGNATURE_LENGTH = 300
_BACKWARD_SCOPE = re.compile("gradient_tape/|gradients/")


class Trace:
    """Kept on the concrete function itself, so that it lives exactly as long."""

    def __init__(self, concrete: Any, function: Any = None) -> None:
        self.concrete = concrete
        self._function_id = id(function)
        self.twins: dict[object, Any] = {}
        self.with_losses: Any = None
        """The function itself, giving out its losses as well, once a twin has shown them."""

    @staticmethod
    def of(function: Any, concrete: Any) -> "Trace | None":
        """None unless it is one of the function's traces. Only the first look is slow."""
        trace: Trace | None = getattr(concrete, "layerlens_trace", None)
        if trace is None and any(concrete is own for own in private.traces_of(function)):
            trace = concrete.layerlens_trace = Trace(concrete, function)
        return trace if trace and trace._function_id == id(function) else None

    @cached_property
    def op_types(self) -> Counter[str]:
        return self._census[0]

    @cached_property
    def is_noisy(self) -> bool:
        return self._census[1]

    @cached_property
    def takes_gradients(self) -> bool:
        return self._census[2]

    @cached_property
    def _census(self) -> tuple[Counter[str], bool, bool]:
        nodes = list(_nodes(self.concrete.graph.as_graph_def()))
        goes_back = any(_BACKWARD_SCOPE.search(node.name) for node in nodes)
        return Counter(node.op for node in nodes), any(map(draws_noise, nodes)), goes_back


def draws_noise(node: Any) -> bool:
    """Whether the op keeps a random stream in its kernel, of which each trace has its own."""
    if "seed2" not in node.attr or not private.is_stateful(node.op):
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
    arguments = graph.inputs[: private.argument_count(trace.concrete)]
    signature = ", ".join(f"{one.dtype.name}{one.shape}".replace(" ", "") for one in arguments)
    body = {
        "function": function,
        "index": index,
        "ops": trace.op_types.total(),
        "signature": signature[:_MOST_SIGNATURE_LENGTH],
    }
    if index >= MOST_GRAPHS:
        return Document(format.TRACE, {**body, "graph": False})
    by_handle = {}
    for variable in graph.variables:
        for part in private.parts_of(variable):
            with contextlib.suppress(AttributeError, ValueError):
                by_handle[id(part.handle)] = name_of(variable) or variable.name.partition(":")[0]
    names = {
        inner.op.name: by_handle[id(outer)]
        for outer, inner in graph.captures
        if id(outer) in by_handle
    }
    data = graph.as_graph_def(add_shapes=True).SerializeToString()
    return Document(format.TRACE, body, pack_trace(data, names))


def eager_document(
    ops: Sequence[EagerOp], known: Sequence[Any], name_of: Callable[[Any], str | None]
) -> Document:
    """The ops that an eager step ran, in the form of a trace. `known` are its variables."""
    parts = ((part, name_of(one)) for one in known for part in private.parts_of(one))
    names_by_handle = {private.tensor_id(part.handle): name for part, name in parts if name}
    graph, variables = as_graph(ops, names_by_handle)
    body = {"function": "eager step", "index": 0, "ops": len(graph.node), "signature": ""}
    return Document(format.TRACE, body, pack_trace(graph.SerializeToString(), variables))
