"""The device kernel: it reduces a tensor to a summary of bounded size, which the host finishes.

The device does only what takes all values: counts, extremes and sums. Binning looks at no more
than `BIN_ALL_UP_TO` values, so those cross and the host's own code bins them. That keeps the bins
equal to the host's, and sorting and searching out of the compiled step.
"""

import functools
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

from tb_layerlens.capture.device import sampling
from tb_layerlens.capture.device.ops import Kind, Ops, Source, Term
from tb_layerlens.records.binning import BIN_ALL_UP_TO
from tb_layerlens.records.device import layout
from tb_layerlens.records.measurement import NEAR_ONE, NEAR_ZERO
from tb_layerlens.records.numpy_kernel import MOST_UNITS


def _totals(ops: Ops, source: Source, sample: Any, unit_axis: int | None) -> Sequence[Any]:
    """The part of a large tensor's summary that takes all its values. It reads them three times."""
    half_center = _half_center(ops, sample)
    low, high, *counts = ops.reduce(functools.partial(_extremes_and_counts, ops), source)
    scale = _scale(ops, low, high, half_center)
    sums = ops.reduce(functools.partial(_sums, ops, half_center, scale), source)
    with ops.after(sums):
        by_unit = _unit_counts(ops, source, unit_axis)
    parts = ops.numbers([len(counts[0])])
    return [parts, low, high, half_center, scale, *sums, *chain(*counts), by_unit]


def summarize(ops: Ops, source: Source, unit_axis: int | None = None) -> Any:
    """One vector of floats. `unit_axis` is as in a `Task`."""
    rank = len(source.tensor.shape)
    unit_axis = None if unit_axis is None or rank < 2 else unit_axis % rank
    return ops.choose(
        math.prod(ops.shape(source.tensor)) <= BIN_ALL_UP_TO,
        lambda: ops.join(parts_of_small(ops, source, unit_axis)),
        lambda: _large(ops, source, unit_axis),
    )


def parts_of_small(ops: Ops, source: Source, unit_axis: int | None = None) -> list[Any]:
    """Joined, they are its summary. `unit_axis` counts from the first."""
    shape = ops.shape(source.tensor)
    masks = [] if source.mask is None else [ops.floats(source.mask)]
    mask_rank = len(masks[0].shape) if masks else 0
    axis = layout.NO_AXIS if unit_axis is None else unit_axis
    head = layout.Small(layout.SMALL, len(shape), mask_rank, axis)
    return [ops.numbers([*head, *shape]), _values(ops, source), *masks]


def _large(ops: Ops, source: Source, unit_axis: int | None) -> Any:
    shape = list(ops.shape(source.tensor))
    examples, positions, places = 0, 0, None
    if unit_axis is not None:
        examples, positions, places = sampling.spread_places(ops, shape)
        if source.mask is not None:
            unit_axis = len(shape) - 1 if len(source.mask.shape) < len(shape) else None
    size, drawn = sampling.draw(ops, source, places)
    head = layout.Large(layout.LARGE, int(source.mask is not None), size, examples, positions)
    return ops.join([ops.numbers(head), *_totals(ops, source, drawn[:size], unit_axis), drawn])


def _half_center(ops: Ops, sample: Any) -> Any:
    """Around the sample's mean, the variance loses no digits to the square of the mean."""
    share = 1 / BIN_ALL_UP_TO

    def terms(piece: Source) -> Sequence[Term]:
        return [
            (Kind.SUM, lambda: ops.finite_or(piece.tensor * (share / 2), 0.0)),
            (Kind.COUNT, lambda: abs(piece.tensor) < math.inf),
        ]

    total, parts = ops.reduce(terms, Source(sample))
    return total / (sum(parts[1:], parts[0]) * share + 1e-30)  # Zero, if none is finite.


def _extremes_and_counts(ops: Ops, piece: Source) -> Sequence[Term]:
    values = _kept_values(ops, piece)
    return [
        (Kind.MIN, lambda: ops.finite_or(values, math.inf)),
        (Kind.MAX, lambda: ops.finite_or(values, -math.inf)),
        (Kind.COUNT, lambda: abs(values) < math.inf),
        (Kind.COUNT, lambda: _among_kept(ops, piece, values != values)),
        (Kind.COUNT, lambda: abs(values) == math.inf),
        (Kind.COUNT, lambda: values == 0),
    ]


def _scale(ops: Ops, low: Any, high: Any, half_center: Any) -> Any:
    """It brings the values near 1, since floats hold the square of neither 1e30 nor 1e-30."""
    reach = ops.larger(ops.larger(-low, high), abs(half_center))
    # The bounds keep the scale itself from being subnormal or infinite.
    return 1 / (reach / 16 + (1e-290 if ops.is_double else 1e-30))


def _sums(ops: Ops, half_center: Any, scale: Any, piece: Source) -> Sequence[Term]:
    offsets = _kept_values(ops, piece) * 0.5  # The difference of two large values can overflow.
    offsets -= half_center
    offsets *= scale
    offsets = ops.finite_or(offsets, 0.0)  # Last, so that a compiler cannot square the scale alone.
    return [(Kind.SUM, lambda: offsets), (Kind.SUM, lambda: offsets * offsets)]


def _unit_counts(ops: Ops, source: Source, axis: int | None) -> Any:
    def terms(piece: Source) -> Sequence[Term]:
        values = _kept_values(ops, piece)
        return [
            (Kind.COUNT, lambda: _among_kept(ops, piece, values != 0)),
            (Kind.COUNT, lambda: abs(values) > NEAR_ONE),
            (Kind.COUNT, lambda: values < NEAR_ZERO),
        ]

    def counted() -> Any:
        parts = list(zip(*ops.reduce(terms, source, axis), strict=True))
        return ops.join([ops.numbers(layout.UnitCounts(len(parts), units)), *chain(*parts)])

    units = 0 if axis is None else ops.shape(source.tensor)[axis]
    is_counted = axis is not None and units <= MOST_UNITS
    return ops.choose(is_counted, counted, lambda: ops.numbers(layout.UnitCounts(0, 0)))


def _values(ops: Ops, source: Source) -> Any:
    values = ops.floats(source.tensor)
    return values if source.minus is None else values - ops.floats(source.minus)


def _kept_values(ops: Ops, source: Source) -> Any:
    """With NaN for those that the mask leaves out."""
    values = _values(ops, source)
    return values if source.mask is None else ops.where(_wide_mask(ops, source), values, math.nan)


def _among_kept(ops: Ops, source: Source, hits: Any) -> Any:
    return hits if source.mask is None else hits & _wide_mask(ops, source)


def _wide_mask(ops: Ops, source: Source) -> Any:
    shape = ops.shape(source.mask)
    return ops.reshape(source.mask, [*shape, *[1] * (len(source.tensor.shape) - len(shape))])
