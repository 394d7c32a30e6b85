"""The stored form of a trace: a compressed GraphDef with nothing private left in it."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Final

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import graph_pb2, types_pb2

from tb_layerlens.graphs.limits import MAX_GRAPH_BYTES, GraphError, check_limit

VARIABLE_ATTR: Final = "_layerlens_variable"
"""On a resource placeholder: the readable name of the variable that it stands for."""

# Any other text could be a path, a format string or a vocabulary.
_HARMLESS_TEXT: Final = frozenset(
    {"data_format", "direction", "equation", "method", "mode", "padding", "reduction", "rnn_mode"}
)
_KEPT_PRIVATE: Final = frozenset({"_output_shapes", "_user_specified_name", VARIABLE_ATTR})
# TensorFlow names a constant after the argument it fills. Other short vectors could be labels.
_GEOMETRY: Final = re.compile(
    r"/(shape|perm|axis|dims?|reduction_indices|multiples|paddings|begin|size|stack)(_\d+)?$"
)
_MOST_GEOMETRY_VALUES: Final = 16


def pack_trace(graph_def_bytes: bytes, variable_names: Mapping[str, str]) -> bytes:
    """A serialized GraphDef, made fit for a log directory.

    Constants keep their shape and type, but their values only when they are single numbers or
    describe geometry. `variable_names` maps the node names of resource placeholders to the names
    that people know the variables by.
    """
    graph = parse(graph_pb2.GraphDef, graph_def_bytes, "The trace")
    graph.DiscardUnknownFields()
    graph.ClearField("debug_info")
    _drop_uncalled_functions(graph)
    for node in graph.node:
        _strip(node)
        if node.name in variable_names:
            node.attr[VARIABLE_ATTR].s = variable_names[node.name].encode()
    for function in graph.library.function:
        function.ClearField("attr")
        for argument in function.arg_attr.values():
            for key in set(argument.attr) - _KEPT_PRIVATE:
                del argument.attr[key]
        for node in function.node_def:
            _strip(node)
    return zlib.compress(graph.SerializeToString(deterministic=True))


def unpack_trace(packed: bytes) -> Any:
    """The GraphDef that `pack_trace` stored."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed, MAX_GRAPH_BYTES + 1)
    except zlib.error as error:
        raise GraphError(f"The stored trace is damaged: {error}.") from error
    check_limit(len(data), MAX_GRAPH_BYTES, "bytes")
    if not inflater.eof:
        raise GraphError("The stored trace is cut short.")
    return parse(graph_pb2.GraphDef, data, "The stored trace")


def parse(message_type: Any, data: bytes, what: str) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise GraphError(f"{what} is not a valid {message_type.DESCRIPTOR.name}.") from error


def _called(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func.name
        for function in value.list.func:
            yield function.name


def _drop_uncalled_functions(graph: Any) -> None:
    """Taking a loop's gradient rewrites its body, and leaves the first version behind."""
    functions = graph.library.function
    uncalled = {function.signature.name: function for function in functions}
    bodies = [graph.node]
    while bodies and uncalled:
        for node in bodies.pop():
            bodies += [uncalled.pop(name).node_def for name in _called(node) if name in uncalled]
    for index in reversed(range(len(functions))):
        if functions[index].signature.name in uncalled:
            del functions[index]


def _strip(node: Any) -> None:
    node.ClearField("experimental_debug_info")
    node.ClearField("experimental_type")
    for key in list(node.attr):
        value = node.attr[key]
        has_text = value.s or value.list.s or value.list.tensor
        if (key.startswith("_") and key not in _KEPT_PRIVATE) or (
            has_text and key not in _HARMLESS_TEXT and key not in _KEPT_PRIVATE
        ):
            del node.attr[key]
        elif value.HasField("tensor") and not _is_harmless(value.tensor, node.name):
            for field, _ in value.tensor.ListFields():
                if field.name not in ("dtype", "tensor_shape"):
                    value.tensor.ClearField(field.name)


def _is_harmless(tensor: Any, name: str) -> bool:
    if tensor.dtype in (types_pb2.DT_STRING, types_pb2.DT_VARIANT, types_pb2.DT_RESOURCE):
        return False
    count = 1
    for dim in tensor.tensor_shape.dim:
        count *= dim.size
    return not tensor.tensor_shape.dim or (
        tensor.dtype in (types_pb2.DT_INT32, types_pb2.DT_INT64)
        and count <= _MOST_GEOMETRY_VALUES
        and _GEOMETRY.search(name) is not None
    )
