"""The ways to reduce a large tensor in little memory: fused by a compiler, or piece by piece.

float32 counts exactly only up to 2 ** 24, so all give a count as a list of parts to be added.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from tb_layerlens.capture.device.ops import (
    FusingOps,
    Kind,
    Ops,
    PiecewiseOps,
    Size,
    Source,
    Term,
    Terms,
)

LEAST_BUDGET = 32_000_000
"""The bytes of temporary memory that measuring may take, or a quarter of the tensor."""

_STARTS = {Kind.COUNT: 0.0, Kind.SUM: 0.0, Kind.MIN: math.inf, Kind.MAX: -math.inf}
_MOST_COUNTED = 2**24
_CARRY = 2**22
_ROWS_OF_A_BLOCK, _FEWEST_FIRST_ROWS = 4_096, 12
# Below either, what XLA stores is within the budget.
_LEAST_STORED_ROWS, _LEAST_STORED_VALUES = 640, LEAST_BUDGET // 24


def fused(ops: FusingOps, terms: Terms, source: Source, keep: int | None) -> list[Any]:
    """One pass over the tensor as it is, so that a sharded one stays where it is.

    Even counts are floats throughout: each conversion would be one more kernel to compile.
    """
    shape, wanted = ops.shape(source.tensor), _unshared(ops, terms, source)
    if keep is not None:
        return [_counts_by_unit(ops, [make() for _, make in wanted], keep)]
    is_short = _is_short(shape)
    kinds, operands, starts, lengths = [kind for kind, _ in wanted], [], [], []
    zeros = ops.zeros_like(ops.floats(source.tensor))
    for kind, make in wanted:
        is_pair = kind is Kind.SUM or (kind is Kind.COUNT and not is_short)
        operands += [ops.floats(make()), *[zeros] * is_pair]
        starts += [_STARTS[kind]] * (1 + is_pair)
        lengths.append(1 + is_pair)

    def grouped(flat: Sequence[Any]) -> list[list[Any]]:
        rest = iter(flat)
        return [list(islice(rest, length)) for length in lengths]

    def combine(ones: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        triples = zip(kinds, grouped(ones), grouped(others), strict=True)
        return [part for triple in triples for part in _combined(ops, *triple)]

    found = grouped(ops.reduce_together(operands, starts, combine, _axes(shape, None)))
    return [own if kind is Kind.COUNT else own[0] for kind, own in zip(kinds, found, strict=True)]


def _unshared(ops: FusingOps, terms: Terms, source: Source) -> Sequence[Term]:
    """Each term gets a difference of its own. For a GPU, XLA would store one that they share."""
    wanted = terms(source)
    if source.minus is None:
        return wanted
    minus, ones = ops.floats(source.minus), ops.disguised(ops.numbers([1] * len(wanted)))
    return [terms(source._replace(minus=minus * ones[at]))[at] for at in range(len(wanted))]


def _counts_by_unit(ops: FusingOps, hits: Sequence[Any], axis: int) -> list[Any]:
    """The counts go side by side like further units, as exactly two float32.

    A GPU's shared memory holds no more for a unit, so XLA would store the operands or fail to
    compile. On a CPU it stores the operand of a reduction that has only one.
    """
    shape, add = ops.shape(hits[0]), functools.partial(_carried, ops.singles)
    first = _first_axis(ops, shape, axis)
    blanks = _blanks(ops, shape, axis) if first is None else 0
    wide = ops.singles(ops.with_blanks(ops.stack(hits, axis), blanks))
    parts: Sequence[Any] = [wide, ops.zeros_like(wide)]
    if first is not None:
        parts = ops.reduce_together(parts, [0.0, 0.0], add, [first + 1 + (first > axis)])
        axis -= first < axis
    axes = [one for one in range(len(parts[0].shape)) if one not in (axis + 1, axis + 2)]
    return list(map(ops.floats, ops.reduce_together(parts, [0.0, 0.0], add, axes)))


def _first_axis(ops: FusingOps, shape: Sequence[Size], unit_axis: int) -> int | None:
    """One that a stack is reduced over first, which is fast however it lies in memory.

    If reduced and kept axes take turns there, a GPU gives all values of a unit to one thread.
    """
    axes = _axes(shape, unit_axis) if ops.stack_height > 1 and len(shape) > 2 else []
    fitting = [one for one in axes if _FEWEST_FIRST_ROWS <= shape[one] < _LEAST_STORED_ROWS]
    return max(fitting, key=shape.__getitem__, default=None)


def _blanks(ops: FusingOps, shape: Sequence[Size], axis: int) -> Size:
    """How many times to count nothing besides, so that a GPU has rows enough to share them out.

    Else XLA gives all rows of a unit to one block, and stores the operand to spare that block work.
    """
    rows = math.prod(shape[one] for one in _axes(shape, axis))
    values = math.prod(shape) * ops.stack_height
    matters = ops.smaller(rows // _LEAST_STORED_ROWS, values // _LEAST_STORED_VALUES)
    return ops.smaller(matters, 1) * (_ROWS_OF_A_BLOCK // _larger(ops, rows, 1))


def _combined(ops: Ops, kind: Kind, one: Sequence[Any], other: Sequence[Any]) -> list[Any]:
    a, b = one[0], other[0]
    if kind in (Kind.MIN, Kind.MAX):
        return [ops.where(a < b if kind is Kind.MIN else a > b, a, b)]
    if kind is Kind.COUNT:
        return [a + b] if len(one) == 1 else _carried(ops.floats, one, other)
    # A compiler may add a billion values in a row, so each sum carries what rounding took from it.
    added = b + (one[1] + other[1])
    total = a + added
    return [total, added - (total - a)]


def _carried(floats: Callable[[Any], Any], one: Sequence[Any], other: Sequence[Any]) -> list[Any]:
    """The sum of two counts in two parts."""
    carry = floats(one[0] + other[0] >= _CARRY) * _CARRY
    return [one[0] + other[0] - carry, one[1] + other[1] + carry]


def in_pieces(ops: PiecewiseOps, terms: Terms, source: Source, keep: int | None) -> list[Any]:
    """The pieces are slices, since flattening would copy a tensor that is not contiguous."""
    shape = ops.shape(source.tensor)
    extents = _extents(ops, shape, keep)
    counts = [(size + extent - 1) // extent for size, extent in zip(shape, extents, strict=True)]
    kinds: list[Kind] = []

    def reduce_piece(piece: Source) -> list[Any]:
        wanted = terms(piece)
        kinds[:] = [kind for kind, _ in wanted]
        found: list[Any] = []
        for kind, make in wanted:
            with ops.after(found):
                found.append(ops.reduce_one(kind, make(), _axes(shape, keep)))
        return found

    def piece_at(index: Size) -> Source:
        starts = [at * extent for at, extent in zip(unravel(index, counts), extents, strict=True)]
        sizes = [ops.smaller(e, s - at) for e, s, at in zip(extents, shape, starts, strict=True)]
        return Source(*(_slice(ops, one, starts, sizes) for one in source))

    def total(kind: Kind, stack: Any) -> Any:
        if kind is not Kind.COUNT:
            return ops.reduce_one(kind, stack, [0])
        if _is_short(shape):
            return [ops.reduce_one(Kind.SUM, stack, [0])]
        return _pair(ops, ops.reduce_one(Kind.SUM, ops.integers(stack), [0]))

    if _is_short(shape) and math.prod(counts) == 1:
        pairs = zip(reduce_piece(source), kinds, strict=True)
        return [[one] if kind is Kind.COUNT else one for one, kind in pairs]
    stacks = ops.map(lambda index: reduce_piece(piece_at(index)), math.prod(counts))
    return list(map(total, kinds, stacks))


def unravel(places: Any, shape: Sequence[Size]) -> list[Any]:
    """The index on each axis, for places in the flattened tensor."""
    indexes = []
    for size in reversed(shape[1:]):
        indexes.append(places % size)
        places = places // size
    return [places, *reversed(indexes)]


def _extents(ops: PiecewiseOps, shape: Sequence[Size], keep: int | None) -> list[Size]:
    """The shape of a piece. It spans the axis `keep`, and then the last axes as far as they fit."""
    live_bytes = math.ceil(ops.live_floats * (8 if ops.is_double else 4))
    by_size = math.prod(shape) // math.ceil(4 * live_bytes / ops.item_size)
    room = ops.smaller(_larger(ops, by_size, LEAST_BUDGET // live_bytes), _MOST_COUNTED)
    extents = list(shape)
    room = room if keep is None else room // shape[keep]
    for axis in reversed(_axes(shape, keep)):
        extents[axis] = ops.smaller(shape[axis], room)
        room //= extents[axis]
    return extents


def _larger(ops: Ops, one: Size, other: Size) -> Size:
    return -ops.smaller(-one, -other)


def _is_short(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= _MOST_COUNTED


def _slice(ops: PiecewiseOps, tensor: Any, starts: Sequence[Size], sizes: Sequence[Size]) -> Any:
    if tensor is None:
        return None
    rank = len(tensor.shape)
    return ops.slice(tensor, starts[:rank], sizes[:rank])


def _axes(shape: Sequence[Size], keep: int | None) -> list[int]:
    return [axis for axis in range(len(shape)) if axis != keep]


def _pair(ops: Ops, count: Any) -> list[Any]:
    rest = count % _CARRY
    return [ops.floats(count - rest), ops.floats(rest)]
