"""Finds many copies of one op on the same inputs: the mark of ops made inside a training loop."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Final

from tb_layerlens.graphs.flow import sources_first
from tb_layerlens.graphs.op_text import holds_values
from tb_layerlens.graphs.ops import Op

MANY: Final = 5
"""Gradient code takes the shape of one tensor up to four times, which is nobody's mistake."""


def originals(ops: Sequence[Op], places: Sequence[tuple[str, ...]]) -> list[int]:
    """For each op, the one that stands for it: itself, unless it is one of many copies.

    Ops on copies are copies too, so a whole repeated chain folds. Only ops in the same place fold,
    but for the counter that TensorFlow adds to a repeated name scope.
    """
    first: dict[Hashable, int] = {}
    same_as = list(range(len(ops)))
    fed_by = [[source.op for source in op.inputs] or op.controls for op in ops]
    for index in sources_first(fed_by):
        op = ops[index]
        if op.type == "Const":
            if not holds_values(op.node):
                continue
            place: Hashable = None
        elif not fed_by[index]:
            continue
        elif all(ops[source].type == "Const" for source in fed_by[index]):
            place = places[index]  # Or all initialisers of one shape would be copies.
        else:
            place = tuple(re.sub(r"_\d+$", "", scope) for scope in places[index])
        inputs = tuple(same_as[source] for source in fed_by[index])
        ports = tuple((source.port, source.within) for source in op.inputs)
        key = (op.type, place, inputs, ports, _attributes(op))
        same_as[index] = first.setdefault(key, index)
    counts = Counter(same_as)
    return [
        original if counts[original] >= MANY and ops[index].type != "Const" else index
        for index, original in enumerate(same_as)
    ]


def _attributes(op: Op) -> Hashable:
    attr = op.node.attr
    return frozenset((key, attr[key].SerializeToString()) for key in attr if key[:1] != "_")
