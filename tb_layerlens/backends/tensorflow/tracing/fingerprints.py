"""What a traced function computes, as numbers that are equal for equal computations.

A tensor's number is a hash of its op, the op's settings and the numbers of its inputs. Names and
ops that nothing needs play no part, so a twin can be held against the user's own trace.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.tensorflow import private

_ALIASES = frozenset({"Identity", "IdentityN", "Snapshot", "StopGradient", "EnsureShape"})
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_READS = (
    "ReadVariableOp",
    "ResourceGather",
    "VariableShape",
    "VarIsInitializedOp",
    "LookupTableFind",
)
_DIFFER_BY_TRACE = frozenset({"token", "shared_name"})
_NAME_OPS = frozenset({"Assert", "CheckNumericsV2", "DebugIdentityV2", "DebugNumericSummaryV2"})
"""Their messages and settings name other ops."""
_LOOP_TURNS = 3  # Enough for each of a loop's values to reach the others.

Route = tuple[str, ...]
"""The nodes that call the function which holds a tensor, and then the tensor."""


class Fingerprint:
    """The numbers of one trace's outputs, and of its effects, such as writes to variables."""

    def __init__(self, trace: Any) -> None:
        self.effects: Counter[int] = Counter()
        self._nodes: dict[int, Route] = {}
        """Those outside loops and branches."""
        self._makers: dict[int, tuple[int, str]] = {}
        """For each tensor that is used, its node and which output it is."""
        self._versions: dict[int, int] = {}
        self._definition = functools.cache(private.definition_of)
        arguments = [hash(("argument", at)) for at in range(private.argument_count(trace))]
        self.outputs = self._call(trace.name, [*arguments, *_captures(trace)], 0, ())

    def computes(self, other: "Fingerprint") -> bool:
        """Whether it has just the other's effects, and begins with the other's outputs."""
        return self.effects == other.effects and self.outputs[: len(other.outputs)] == other.outputs

    def route_to(self, number: int, other: "Fingerprint") -> Route | None:
        """Where this trace computes a tensor that the other one uses."""
        node, output = other._makers.get(number, (0, ""))
        *calls, name = self._nodes.get(node, ("",))
        return (*calls, f"{name}:{output}") if name else None

    def _call(self, name: Any, inputs: Sequence[int], when: int, route: Route | None) -> list[int]:
        """`when` stands for the conditions under which the function runs."""
        definition = self._definition(name)
        given = dict(
            zip((one.name for one in definition.signature.input_arg), inputs, strict=False)
        )
        made: dict[str, int | list[int]] = {}

        def number(tensor: str) -> int:
            node, _, output = tensor.partition(":")
            if not output or node in given:
                return given.get(node, 0)
            own = made[node]
            if isinstance(own, list):
                return own[int(output.split(":")[1])]
            self._makers[hash((own, output))] = own, output
            return hash((own, output))

        for node in _inputs_first(definition.node_def):
            numbers = [number(tensor) for tensor in node.input if not tensor.startswith("^")]
            inner = None if route is None else (*route, node.name)
            made[node.name] = found = self._node(node, numbers, when, inner)
            if inner and isinstance(found, int):
                self._nodes.setdefault(found, inner)
        return [number(definition.ret[one.name]) for one in definition.signature.output_arg]

    def _node(
        self, node: Any, inputs: list[int], when: int, route: Route | None
    ) -> int | list[int]:
        op, attrs = node.op, node.attr
        if op in _ALIASES:
            return inputs
        if op in _CALLS:
            return self._call(attrs["f"].func.name, inputs, when, route)
        if op.endswith("While"):
            for _ in range(_LOOP_TURNS):
                when = hash((when, *self._call(attrs["cond"].func.name, inputs, when, None)))
                inputs = self._call(attrs["body"].func.name, inputs, when, None)
            return [hash((when, one)) for one in inputs]
        if op in ("If", "StatelessIf", "Case", "StatelessCase"):
            names = ("then_branch", "else_branch") if op.endswith("If") else ()
            branches = [attrs[name].func for name in names] or attrs["branches"].list.func
            outputs = [
                self._call(one.name, inputs[1:], hash((when, inputs[0], at)), None)
                for at, one in enumerate(branches)
            ]
            return [hash((inputs[0], *each)) for each in zip(*outputs, strict=False)]
        if op in _NAME_OPS:
            inputs, attrs = inputs[:1], {}
        wanted = (key for key in sorted(attrs) if key[0] != "_" and key not in _DIFFER_BY_TRACE)
        settings = {key: self._setting(attrs[key]) for key in wanted}
        if op == "XlaCallModule":
            settings["module"] = private.without_source_lines(attrs["module"].s)
        number = hash((op, node.device, *inputs, *settings.values()))
        if private.is_stateful(op):
            number = hash((number, *(self._versions.get(one, 0) for one in inputs)))
            if not op.startswith(_READS):
                self.effects[hash((when, number))] += 1
                self._versions.update(dict.fromkeys(inputs, number))
        return number

    def _setting(self, value: Any) -> object:
        if value.HasField("func"):
            return tuple(self._call(value.func.name, (), 1, None))
        return value.SerializeToString(deterministic=True)


def _captures(trace: Any) -> Iterator[int]:
    drawn = 0
    for one in private.captures_of(trace):
        if callable(one):
            yield hash(("drawn at call time", drawn := drawn + 1))
        elif tf.is_symbolic_tensor(one) or not (one.dtype.is_numeric or one.dtype.is_bool):
            yield hash(("tensor", private.tensor_id(one)))
        else:
            yield hash((one.dtype.name, tuple(one.shape), private.view(one).tobytes()))


def _inputs_first(nodes: Sequence[Any]) -> Iterator[Any]:
    """In the order in which they were made, but for inputs that were wired in later."""
    left = {node.name: node for node in nodes}
    for name in list(left):
        waiting = [name]
        while waiting and waiting[-1] in left:
            inputs = (tensor.partition(":")[0] for tensor in left[waiting[-1]].input)
            if missing := next((one for one in inputs if one in left), None):
                waiting.append(missing)
            else:
                yield left.pop(waiting.pop())
