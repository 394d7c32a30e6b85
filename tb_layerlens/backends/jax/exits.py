"""A tensor belongs to the trace that made it, and can leave that only as one of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tb_layerlens.backends.keras.sightings import SeenCall, SeenInput, SeenLoss, SeenTerm

Arrived = Callable[[Sequence[Any]], None]
"""Takes the outer values of what a trace gave out."""


class Exits:
    """Follows the tensors of sightings out of the traces of gradients and checkpoints."""

    def __init__(self) -> None:
        self._outer: dict[int, tuple[Any, Any]] = {}
        """By a tensor's id: itself, which keeps the id its own, and its value where we are now."""

    def outer(self, tensor: Any) -> Any:
        return self._outer.get(id(tensor), (None, tensor))[1]

    def leave(self, seen: Sequence[Any], results: Sequence[Any] = ()) -> tuple[list[Any], Arrived]:
        """What a trace must give out behind its own `results`, which are not given out twice."""
        inner: dict[int, tuple[Any, Any]] = {}
        _replace(seen, lambda one: inner.setdefault(id(one), (one, self.outer(one)))[0])
        given = set(map(id, results))
        more = list({id(now): now for _, now in inner.values() if id(now) not in given}.values())

        def arrived(values: Sequence[Any]) -> None:
            outer = dict(zip(map(id, (*results, *more)), values, strict=True))
            self._outer.update({key: (one, outer[id(now)]) for key, (one, now) in inner.items()})

        return more, arrived

    def take_outer(self, seen: Sequence[Any]) -> None:
        _replace(seen, self.outer)


def _replace(seen: Sequence[Any], new: Callable[[Any], Any]) -> None:
    """Of all in the sightings that an outline reads."""

    def one_of(tensor: Any) -> Any:
        return new(tensor) if isinstance(tensor, jax.core.Tracer) else tensor

    for one in seen:
        if isinstance(one, SeenCall) and one.is_reachable:
            for port in (*one.inputs, *one.outputs):
                port.tensor = port.values = one_of(port.tensor)
                port.mask = one_of(port.mask)
            one.attention = [type(own)(*map(one_of, own)) for own in one.attention]
        elif isinstance(one, SeenInput):
            one.tensor = one_of(one.tensor)
        elif isinstance(one, SeenTerm):
            one.targets, one.predictions = one_of(one.targets), one_of(one.predictions)
        elif isinstance(one, SeenLoss):
            one.targets, one.scale = list(map(one_of, one.targets)), one_of(one.scale)
