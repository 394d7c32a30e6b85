"""The undoing of what a pass of ours does to the Python attributes of the user's layers."""

import contextlib
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

Undo = Callable[[], object]

MOST_COPIED_BYTES = 4 * 2**20
"""A larger array is taken for data or a table, which no pass changes."""
_MOST_PARTS = 1_000
_SET_BY_CALLBACKS = ("stop_training",)
"""Keras may run them on another thread meanwhile."""


@contextlib.contextmanager
def attributes_kept(
    stores: Iterable[Any], undoing_own: Callable[[Any], Undo | None] = lambda _: None
) -> Iterator[None]:
    """Each store is a layer's `vars`. Its collections, arrays and generators are put back too.

    `undoing_own` takes the values that are none of these, for those of the framework's types.
    """
    undos: list[Undo | None] = []
    for store in stores:
        undos.append(_undoing_entries(store, _SET_BY_CALLBACKS))
        for value in store.values():
            is_short = isinstance(value, list | tuple) and len(value) <= _MOST_PARTS
            parts = value if is_short else ()
            undos += (_undoing(one) or undoing_own(one) for one in (value, *parts))
    try:
        yield
    finally:
        for undo in filter(None, undos):
            undo()


def _undoing(value: Any) -> Undo | None:
    if isinstance(value, list):  # Not through Keras' subclass, which would track the items anew.
        return partial(list.__setitem__, value, slice(None), list(value))
    if isinstance(value, dict) and not isinstance(value, OrderedDict):  # Hooks are kept in those.
        return _undoing_entries(value)
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= MOST_COPIED_BYTES:
        return partial(np.copyto, value, value.copy())
    return None


def _undoing_entries(store: Any, but: Iterable[str] = ()) -> Undo:
    earlier = dict(store)

    def undo() -> None:
        for key in {*store.keys()}.difference(earlier, but):
            del store[key]
        for key, value in earlier.items():
            if key not in but and (key not in store or store[key] is not value):
                store[key] = value

    return undo
