"""The places of the host kernel's samples, worked out on the device where they depend on it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tb_layerlens.capture.device import masks
from tb_layerlens.capture.device.ops import Ops, Size, Source
from tb_layerlens.records.binning import BIN_ALL_UP_TO, SAMPLE_SIZE, sample_indices, sample_points
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.numpy_kernel import SPREAD_EXAMPLES, SPREAD_POSITIONS

_MOST_INT32 = 2**31 - 1
_DIGIT = 2**15
"""The product of two such digits fits into int32."""
_DIGITS = 4


def draw(ops: Ops, source: Source, spread_places: Any) -> tuple[int, Any]:
    """The sample's size, and a vector: the sample, the values at those places, their mask."""
    more = [] if spread_places is None else [spread_places]
    if source.mask is not None:
        spread = [_values_at(ops, source, places) for places in more]
        kept = [ops.floats(_kept_at(ops, source, places)) for places in more]
        return BIN_ALL_UP_TO, ops.join([_masked_sample(ops, source), *spread, *kept])
    parts = [_sample_places(ops, math.prod(ops.shape(source.tensor)), SAMPLE_SIZE), *more]
    is_known = all(isinstance(part, np.ndarray) for part in parts)
    places = np.concatenate(parts) if is_known else ops.join(list(map(ops.integers, parts)))
    return SAMPLE_SIZE, _values_at(ops, source, places)


def _values_at(ops: Ops, source: Source, places: Any) -> Any:
    values = ops.floats(ops.take(source.tensor, places))
    return values if source.minus is None else values - ops.floats(ops.take(source.minus, places))


def _masked_sample(ops: Ops, source: Source) -> Any:
    """The kept values that are to be binned, and then infinities. NaN would trip `debug_nans`."""
    places, is_used = masked_places(ops, source)
    return ops.where(is_used, _values_at(ops, source, places), math.inf)


def masked_places(ops: Ops, source: Source) -> tuple[Any, Any]:
    """Those of a masked tensor's sample, and which of them are used. It reads only the mask."""
    size = math.prod(ops.shape(source.tensor))
    if isinstance(size, int) and size > _MOST_INT32:  # Its kept values cannot be numbered.
        places = sample_indices(size, BIN_ALL_UP_TO)
        return places, _kept_at(ops, source, places)
    width = _values_per_position(ops, source)
    count = masks.count_true(ops, source.mask) * width
    ranks = ops.arange(BIN_ALL_UP_TO)
    is_sampled = count > BIN_ALL_UP_TO
    is_used = ranks < ops.where(is_sampled, ops.integers(SAMPLE_SIZE), count)
    sampled = ops.take(_scaled_points(ops, count, SAMPLE_SIZE), ranks % SAMPLE_SIZE)
    ranks = ops.where(is_sampled, sampled, ranks)
    return masks.true_places(ops, source.mask, ranks // width) * width + ranks % width, is_used


def spread_places(ops: Ops, shape: list[Size]) -> tuple[Size, Size, Any]:
    """How many examples and positions the spread across examples looks at, and their places."""
    if all(isinstance(size, int) for size in shape):
        return _known_spread_places(shape)
    width = math.prod(shape[1:])
    examples = ops.smaller(shape[0], SPREAD_EXAMPLES)
    positions = ops.smaller(width, SPREAD_POSITIONS)
    if isinstance(width, int):
        columns = ops.integers(_spread_columns(width))
    else:
        sampled = _sample_places(ops, width, SPREAD_POSITIONS)[:positions]
        columns = ops.where(width > SPREAD_POSITIONS, sampled, ops.arange(positions))
    places = ops.arange(examples)[:, None] * ops.integers(width) + columns
    return examples, positions, ops.reshape(places, [-1])


def known_places(shape: Sequence[int], has_units: bool) -> tuple[int, int, Array]:
    """As `spread_places`, but with all the places that `draw` takes of a tensor without a mask."""
    sample = sample_indices(math.prod(shape), SAMPLE_SIZE)
    examples, positions, more = _known_spread_places(shape) if has_units else (0, 0, sample[:0])
    return examples, positions, np.concatenate([sample, more])


def _known_spread_places(shape: Sequence[int]) -> tuple[int, int, Array]:
    examples, width = min(shape[0], SPREAD_EXAMPLES), math.prod(shape[1:])
    columns = _spread_columns(width)
    return examples, len(columns), (np.arange(examples)[:, None] * width + columns).ravel()


def _spread_columns(width: int) -> Array:
    return sample_indices(width, SPREAD_POSITIONS) if width > SPREAD_POSITIONS else np.arange(width)


def _kept_at(ops: Ops, source: Source, places: Any) -> Any:
    width = _values_per_position(ops, source)
    if not isinstance(width, int) and isinstance(places, np.ndarray):
        places = ops.integers(places)
    return ops.take(source.mask, places // width)


def _values_per_position(ops: Ops, source: Source) -> Any:
    width = math.prod(ops.shape(source.tensor)[len(source.mask.shape) :])
    return width if isinstance(width, int) else ops.integers(width)


def _sample_places(ops: Ops, count: Size, size: int) -> Any:
    if isinstance(count, int):
        return sample_indices(count, size)
    return _scaled_points(ops, ops.integers(count), size)


def _scaled_points(ops: Ops, count: Any, size: int) -> Any:
    """`sample_indices(count, size)` by long multiplication, which needs no 64-bit type."""
    upper, lower = count // _DIGIT, count % _DIGIT
    first, *others = map(ops.integers, _point_digits(size))
    carry = first * upper + first * lower // _DIGIT
    for digits in others:
        carry = digits * upper + carry // _DIGIT + (digits * lower + carry % _DIGIT) // _DIGIT
    return carry


@functools.cache
def _point_digits(size: int) -> list[Array]:
    """The least significant first."""
    fixed = (sample_points(size) * float(_DIGIT**_DIGITS)).astype(np.int64)
    return [fixed // _DIGIT**place % _DIGIT for place in range(_DIGITS)]
