"""Which result of a program is the new value of which argument, as `w - rate * g` is of `w`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

_MIXING = ("dot_general", "conv_general_dilated", "add_any")
"""They make activations and gradients, which may happen to have a weight's shape."""


class _Origin(NamedTuple):
    ops: int
    """How many lie between."""
    argument: int


def successors(program: Any) -> dict[int, int]:
    """By an argument's place, that of the nearest result that is made from it value by value.

    One that the batch has had a part in comes first, since a step may also give out the old value.
    """
    given = [_Origin(0, at) for at in range(len(program.invars))]
    results = enumerate(zip(_origins(program, given), _are_unmixed(program), strict=True))
    found = sorted((is_unmixed, one, at) for at, (one, is_unmixed) in results if one)
    return {origin.argument: at for _, origin, at in reversed(found)}


def _are_unmixed(program: Any) -> list[bool]:
    """Of each result, whether it depends only on single numbers and arguments of its shape."""
    shapes = {one: {_shape_of(one)} for one in program.invars}

    def of(tensor: Any) -> set[Any]:
        return shapes.get(tensor, set()) if isinstance(tensor, Var) else set()

    for equation in program.eqns:
        shapes |= dict.fromkeys(equation.outvars, set().union(*map(of, equation.invars)))
    return [of(one) <= {_shape_of(one), ()} for one in program.outvars]


def _origins(program: Any, given: Sequence[_Origin | None]) -> list[_Origin | None]:
    """Of each result. A branch's index comes before its arguments, so those align at the end."""
    known = dict(zip(reversed(program.invars), reversed(given), strict=False))

    def of(tensor: Any) -> _Origin | None:
        return known.get(tensor) if isinstance(tensor, Var) else None

    for equation in program.eqns:
        inputs = list(map(of, equation.invars))
        inner = [_origins(one, inputs) for one in _programs_in(equation)]
        for at, result in enumerate(equation.outvars):
            ways = [one[at] for one in inner]
            if not (inner or equation.primitive.name in _MIXING):
                ways = [
                    origin._replace(ops=origin.ops + 1)
                    for origin, tensor in zip(inputs, equation.invars, strict=True)
                    if origin and _shape_of(tensor) == _shape_of(result)
                ]
            known[result] = min(filter(None, ways), key=lambda one: one.ops, default=None)
    return list(map(of, program.outvars))


def _programs_in(equation: Any) -> Iterator[Any]:
    """Those whose results are the equation's."""
    own = (equation.params.get(name) for name in ("jaxpr", "call_jaxpr", "body_jaxpr"))
    for one in filter(None, (*own, *equation.params.get("branches", ()))):
        program = getattr(one, "jaxpr", one)
        if len(program.outvars) == len(equation.outvars):
            yield program


def _shape_of(tensor: Any) -> Any:
    return getattr(tensor.aval, "shape", None)
