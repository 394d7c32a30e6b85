"""Counting and finding a mask's true places. That takes a sort, so a large mask goes in pieces."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tb_layerlens.capture.device.ops import Ops, Size

_PIECE = 2**19
"""Each of its places takes up to 32 bytes."""


def count_true(ops: Ops, mask: Any) -> Any:
    def add(piece: Any, _: Any, count: Any) -> Sequence[Any]:
        return [count + ops.count_true(piece)]

    return ops.choose(
        _size(ops, mask) <= _PIECE,
        lambda: ops.count_true(mask),
        lambda: _fold(ops, mask, add, [ops.integers(0)])[0],
    )


def true_places(ops: Ops, mask: Any, ranks: Any) -> Any:
    """Where the flattened mask is true for these times, from 0. Further ranks get any place."""

    def find(piece: Any, places: Any, before: Any, found: Any) -> Sequence[Any]:
        own = ops.take(places, ops.take(ops.true_first(piece), (ranks - before) % _PIECE))
        return before + ops.count_true(piece), ops.where(ranks >= before, own, found)

    return ops.choose(
        _size(ops, mask) <= _PIECE,
        lambda: ops.take(ops.true_first(mask), ranks),
        lambda: _fold(ops, mask, find, [ops.integers(0), ranks])[1],
    )


def _fold(ops: Ops, mask: Any, function: Callable[..., Sequence[Any]], first: Sequence[Any]) -> Any:
    """`function` takes a piece, its places and what it gave last. The last is filled with false."""
    size = _size(ops, mask)

    def step(index: Size, carried: Sequence[Any]) -> Sequence[Any]:
        places, end = ops.arange(_PIECE) + ops.integers(index) * _PIECE, ops.integers(size)
        is_within = places < end
        places %= end
        return function(ops.take(mask, places) & is_within, places, *carried)

    return ops.fold(step, (size + _PIECE - 1) // _PIECE, first)


def _size(ops: Ops, mask: Any) -> Size:
    return math.prod(ops.shape(mask))
