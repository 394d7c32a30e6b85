"""Looks at the gradients that backward passes have left on the weights."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import islice
from typing import Any

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.backends.torch.arrays import send_for
from tb_layerlens.backends.torch.modules.sightings import Marks, Sparse
from tb_layerlens.backends.torch.modules.tree import ModuleTree, Weight
from tb_layerlens.backends.torch.reducing import Reducer

_SMALL = 2**16
_WITNESSES = 4


def measured(
    tree: ModuleTree,
    gradients: Mapping[Weight, Any],
    reducer: Reducer,
    scale: Any,
    helpers: Executor,
) -> dict[Weight, Any]:
    """At once, since clipping and unscaling change them in place."""
    found: dict[Weight, Any] = dict.fromkeys(gradients)
    dense = {}
    for weight, gradient in gradients.items():
        if gradient is None or gradient.is_complex():
            continue
        if gradient.is_sparse:
            rows = gradient.detach().coalesce()
            found[weight] = Sparse(rows.values().clone(), rows.indices()[0].clone())
        else:
            dense[weight] = tree.local_value(weight, gradient.to_dense())
    return found | dict(
        zip(dense, reducer.wholes(list(dense.values()), scale, helpers), strict=True)
    )


def left_over(parameters: Iterable[Any]) -> list[Callable[[], float]]:
    """For a few of them, whether they hold a gradient other than zero."""
    return [send_for(_values(one).any()) for one in islice(_gradients(parameters), _WITNESSES)]


def marks(parameters: Iterable[Any]) -> Marks:
    return {_mark_of(one): weakref.ref(one) for one in _gradients(parameters)}


def unless_left_over(gradient: Any, earlier: Marks) -> Any:
    """None for one that no pass has added to, such as a teacher's from its own training."""
    known = earlier.get(_mark_of(gradient))  # A new one may have the id of one that was freed.
    return None if known and known() is gradient else gradient


def sum_of_first(parameters: Iterable[Any]) -> Any:
    """A NaN made in the backward pass flows back to the first layer. None if none is small."""
    first = next((one for one in _gradients(parameters) if one.numel() <= _SMALL), None)
    if first is None or first.is_complex():
        return None
    return _values(first).sum(dtype=torch.float64 if first.is_cpu else torch.float32)


class Accumulation:
    """Made after a backward pass, it tells later whether its gradients have been zeroed."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._witness = _mark_of(next(_gradients(parameters), None))

    def was_dropped(self, parameters: Iterable[Any]) -> bool:
        if self._witness is None:  # Sharded weights get theirs only after the last micro-batch.
            return False
        gradients = list(_gradients(parameters))
        if gradients and not gradients[0].is_cpu and _mark_of(gradients[0]) == self._witness:
            return False
        return not any(_values(one).any() for one in gradients)


def _gradients(parameters: Iterable[Any]) -> Iterator[Any]:
    return (one.grad for one in parameters if one.grad is not None)


def _values(gradient: Any) -> Any:
    gradient = private.local_part(gradient).detach()
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _mark_of(gradient: Any) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), private.version_of(gradient))
