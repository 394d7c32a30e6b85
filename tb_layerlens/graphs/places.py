"""The path of groups that each op is drawn in."""

import re
from collections.abc import Sequence
from typing import Final

from tb_layerlens.graphs.ops import Op
from tb_layerlens.graphs.parts import FORWARD, GRADIENT, Parts

SET_UP: Final = "variables and saving"
METRICS: Final = "metrics and the rest"

_MOST_LOOSE_OPS: Final = 8


def places(ops: Sequence[Op], parts: Parts) -> list[tuple[str, ...]]:
    if GRADIENT in parts.part:
        return _in_training_step(ops, parts)
    if len({op.call for op in ops} - {""}) > 1:
        return _in_saved_model(ops)
    return [op.scope for op in ops]


def _in_training_step(ops: Sequence[Op], parts: Parts) -> list[tuple[str, ...]]:
    found = [(part, *op.scope) for op, part in zip(ops, parts.part, strict=True)]
    for index, weight in parts.weight.items():
        found[index] = (parts.part[index], *weight.split("/"))
    for index, op in enumerate(ops):
        if op.type == "EmptyTensorList" and "while" in op.scope:
            found[index] = (*found[index][: op.scope.index("while") + 2], "kept for the gradient")
    # Keras updates its metrics outside any name scope, where they would bury the model.
    trained_scopes = {scope for index in parts.trained_on for scope in ops[index].scope[:1]}
    loose = [
        index
        for index, op in enumerate(ops)
        if parts.part[index] == FORWARD
        and index not in parts.trained_on
        and op.type != "Const"
        and (not op.scope or op.scope[0] not in trained_scopes)
    ]
    for index in loose if len(loose) > _MOST_LOOSE_OPS else ():
        found[index] = (FORWARD, METRICS, *ops[index].scope)
    return found


def _in_saved_model(ops: Sequence[Op]) -> list[tuple[str, ...]]:
    """Its top level only makes variables, and calls a function for each signature."""
    groups: dict[str, str] = {}
    for call in dict.fromkeys(op.call for op in ops if op.call):
        name = re.sub(r"^__inference_+|_+\d+$", "", call)
        groups[call] = f"{name}()" if f"{name}()" not in groups.values() else f"{call}()"
    found = []
    for op in ops:
        is_input = op.type == "Placeholder" and op.name != "saver_filename"
        outer = (groups[op.call],) if op.call else ()
        is_set_up = outer[0].startswith("traced_") if outer else not is_input
        found.append((SET_UP, *outer, *op.scope) if is_set_up else (*outer, *op.scope))
    for op, place in zip(ops, found, strict=True):
        for source in op.inputs if op.call and place[0] != SET_UP else ():
            if ops[source.op].variable and found[source.op][:1] == (SET_UP,):
                found[source.op] = place  # Beside its first reader, as in a trace.
    return found
