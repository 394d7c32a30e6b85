"""The user's own traced function, op for op, with its losses as further outputs."""

import secrets
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.tracing.fingerprints import Route

Term = tuple[Route, int]
"""A tensor that is part of a loss, and its type."""


class WithLosses:
    """It runs on the steps that are not logged. `losses` has the terms of each."""

    def __init__(self, trace: Any, losses: Sequence[Sequence[Term]], trained: frozenset[int]):
        self.trained = trained
        self._sizes = list(map(len, losses))
        terms, suffix = [term for own in losses for term in own], f"_{secrets.token_hex(4)}"
        definitions = _giving_out(trace.name, terms, suffix)
        self._function = private.WithMoreOutputs(trace, definitions, suffix)
        self.packed, self.run_graph = self._function.packed, self._function.run_graph
        self.result_types, loss_types = self._split(self._function.types)
        self.loss_types = [own[0] for own in loss_types]

    def __call__(self, inputs: list[Any]) -> tuple[Any, list[list[Any]]]:
        """The result, and the terms of each loss."""
        results, losses = self._split(self._function(inputs))
        return self.packed(results), losses

    def in_graph(self, inputs: list[Any]) -> tuple[list[Any], list[list[Any]]]:
        """The same within another trace, where the result is not yet `packed`."""
        return self._split(self._function.in_graph(inputs))

    def _split(self, outputs: list[Any]) -> tuple[list[Any], list[list[Any]]]:
        rest = iter(outputs)
        results = list(islice(rest, self._function.results))
        return results, [list(islice(rest, size)) for size in self._sizes]


def _giving_out(name: Any, terms: Sequence[Term], suffix: str) -> list[Any]:
    """Copies of the functions on the way to `terms`, and last the one called `name`."""
    definition, inner = private.definition_of(name), []
    definition.signature.name += suffix
    for at, (first, group) in enumerate(groupby(terms, lambda term: term[0][0])):
        own = list(group)
        tensors = [first] * len(own)
        if len(own[0][0]) > 1:
            node = next(node for node in definition.node_def if node.name == first)
            callee, types = node.attr["f"].func, node.attr["Tout"].list.type
            rest = [(route[1:], dtype) for route, dtype in own]
            inner += _giving_out(callee.name, rest, f"{suffix}{at}")
            callee.name = inner[-1].signature.name
            tensors = [f"{first}:output:{len(types) + index}" for index in range(len(own))]
            types.extend(dtype for _, dtype in own)
            node.attr.pop("_output_shapes", None)
        for tensor, (_, dtype) in zip(tensors, own, strict=True):
            output = f"layerlens_loss_{len(definition.ret)}"
            definition.signature.output_arg.add(name=output, type=dtype)
            definition.ret[output] = tensor
    return [*inner, definition]
