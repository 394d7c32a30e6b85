"""A large tensor's summary, as in `records/device/layout.py`, in two launches on CUDA.

`reduce_tiles` reads the tensor once, and takes the device kernel's totals for each tile, around
that tile's own center. `finish` adds them up in a fixed order, so that results are repeatable.
`tiling` says what the arguments mean.
"""

import triton
import triton.language as tl

from tb_layerlens.records import binning, measurement
from tb_layerlens.records.device import layout

_INF = tl.constexpr(float("inf"))
_NEAR_ONE, _NEAR_ZERO = tl.constexpr(measurement.NEAR_ONE), tl.constexpr(measurement.NEAR_ZERO)
_LARGE, _SAMPLE_SIZE = tl.constexpr(layout.LARGE), tl.constexpr(binning.SAMPLE_SIZE)
_MASKED_SAMPLE_SIZE = tl.constexpr(binning.BIN_ALL_UP_TO)
_PARTS, _CARRY = tl.constexpr(2), tl.constexpr(2**22)
_BLOCK = tl.constexpr(1_024)
# The rows of `by_tile`.
_LOW, _HIGH, _HALF_CENTER, _SCALE, _TOTAL, _SQUARES, _FINITE = map(tl.constexpr, range(7))
_TILE_NUMBERS = tl.constexpr(_FINITE.value + layout.COUNTS)
# Where a summary's totals, its `UnitCounts` and its arrays begin.
_TOTALS = tl.constexpr(len(layout.Large._fields) + 1)
_UNITS = tl.constexpr(_TOTALS.value + _FINITE.value + layout.COUNTS * _PARTS.value)
_ARRAYS = tl.constexpr(_UNITS.value + len(layout.UnitCounts._fields))


def scratch_size(tiles: int, units: int) -> int:
    """Of `by_tile`. The units' counts follow behind its rows, and must begin as zeros."""
    return int(tiles * _TILE_NUMBERS.value + 3 * units)


def summary_size(units: int, drawn: int) -> int:
    return int(_ARRAYS.value + _PARTS.value * 3 * units + drawn)


def finishing_programs(units: int, drawn: int) -> int:
    return int(2 + max(3 * units, drawn) // _BLOCK.value)


@triton.jit(do_not_specialize=["units", "inner"], do_not_specialize_on_alignment=["mask"])
def reduce_tiles(
    tensor: tl.tensor,
    minus: tl.tensor,
    mask: tl.tensor,
    under_one: tl.tensor,
    by_tile: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    inner: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    is_one_unit: tl.constexpr,
) -> None:
    """Each place of the `mask` stands for `under_one` values in a row."""
    tile, in_segment = tl.program_id(0), tl.cdiv(segment, columns)
    in_row = in_segment * (width // segment)
    own_segment, left = tile % in_row // in_segment, tile % in_segment * columns
    top, across = (tile // in_row).to(tl.int64) * rows, left + tl.arange(0, columns)
    start = own_segment.to(tl.int64) * segment
    places = ((top + tl.arange(0, rows)) * width + start)[:, None] + across[None, :]
    unit = own_segment if is_one_unit else across // inner % tl.maximum(units, 1)
    by_unit = _by_unit(by_tile, tl.num_programs(0))

    last = (top + rows - 1) * width + start + left + columns - 1
    is_plain = (left + columns <= segment) & (last < count) if mask is None else False
    if is_plain:  # Most tiles are full and finite, which spares most of the work.
        values = _values(tensor, minus, places, None)
        is_plain = tl.abs(_half_mean(values)) < _INF
        if is_plain:
            _reduce_tile(values, None, by_tile + tile, by_unit, unit, units)
    if not is_plain:
        is_there = (across < segment)[None, :] & (places < count)
        if mask is not None:
            is_there &= tl.load(mask + places // under_one, is_there, 0) != 0
        values = _values(tensor, minus, places, is_there)
        _reduce_tile(values, is_there, by_tile + tile, by_unit, unit, units)


@triton.jit
def _reduce_tile(
    values: tl.tensor,
    is_there: tl.tensor,
    out: tl.tensor,
    by_unit: tl.tensor,
    unit: tl.tensor,
    units: tl.tensor,
) -> None:
    """Without `is_there`, all values are there and are finite."""
    if is_there is None:
        is_finite: tl.constexpr = None
        counts = values.numel, 0, 0, _count(values == 0)
    else:
        is_finite = is_there & (tl.abs(values) < _INF)
        nan, inf = _count(values != values), _count(tl.abs(values) == _INF)
        counts = _count(is_finite), nan, inf, _count(is_there & (values == 0))
    low, high = tl.min(_or(values, is_finite, _INF)), tl.max(_or(values, is_finite, -_INF))
    half_center = _half_mean(_or(values, is_finite, 0.0))
    half_center *= values.numel / tl.maximum(counts[0], 1)
    # Between the extremes, so that a constant has no spread from rounding.
    half_center = tl.minimum(tl.maximum(half_center, low / 2), high / 2)
    half_center, scale = tl.where(low <= high, half_center, 0.0), _scale(low, high)
    offsets = _or((values * 0.5 - half_center) * scale, is_finite, 0.0)
    tiles = tl.num_programs(0)
    _store(out, tiles, (low, high, half_center, scale, tl.sum(offsets), tl.sum(offsets * offsets)))
    _store(out + _FINITE * tiles, tiles, counts)
    if units:
        _add_hits(by_unit + unit, values != 0)
        if (low >= -1) & (high <= 1):  # Else the host has no use for the others.
            _add_hits(by_unit + units + unit, tl.abs(values) > _NEAR_ONE)
            _add_hits(by_unit + 2 * units + unit, _or(values, is_there, 1.0) < _NEAR_ZERO)


@triton.jit(
    do_not_specialize=["units", "tiles", "drawn", "examples", "positions"],
    do_not_specialize_on_alignment=["mask"],
)
def finish(
    tensor: tl.tensor,
    minus: tl.tensor,
    mask: tl.tensor,
    under_one: tl.tensor,
    by_tile: tl.tensor,
    units: tl.tensor,
    summary: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    drawn: tl.tensor,
    examples: tl.tensor,
    positions: tl.tensor,
) -> None:
    if tl.program_id(0) == 0:
        is_masked: tl.constexpr = 0 if mask is None else 1
        sample: tl.constexpr = _SAMPLE_SIZE if mask is None else _MASKED_SAMPLE_SIZE
        _store(summary, 1, (_LARGE, is_masked, sample, examples, positions, _PARTS))
        _add_up(by_tile, tiles, summary + _TOTALS)
        _store(summary + _UNITS, 1, (_PARTS, units))
    else:
        at = (tl.program_id(0) - 1) * _BLOCK + tl.arange(0, _BLOCK)
        out, counted = summary + _ARRAYS + at, 3 * units
        counts = tl.load(_by_unit(by_tile, tiles) + at, at < counted, 0)
        tl.store(out, counts % _CARRY, at < counted)
        tl.store(out + counted, counts - counts % _CARRY, at < counted)
        own = tl.load(places + at, at < drawn, 0)
        if mask is None:
            values = _values(tensor, minus, own, at < drawn)
        else:  # A place of the sample that is not used is negative.
            values = tl.where(own < 0, _INF, _values(tensor, minus, own, own >= 0))
            is_spread = (at >= _MASKED_SAMPLE_SIZE) & (at < drawn)
            is_kept = tl.load(mask + own // under_one, is_spread, 0) != 0
            behind = out + _PARTS * counted + examples * positions
            tl.store(behind, is_kept.to(tl.float32), is_spread)
        tl.store(out + _PARTS * counted, values, at < drawn)


@triton.jit
def _add_up(by_tile: tl.tensor, tiles: tl.tensor, out: tl.tensor) -> None:
    """In float64, which every CUDA device has, and which costs nothing for so few numbers."""
    zeros, start = tl.zeros([_BLOCK], tl.float64), 0
    lows, highs, centers = zeros + _INF, zeros - _INF, zeros
    finite, nan, inf, zero = zeros, zeros, zeros, zeros
    while start < tiles:
        block = by_tile, tiles, start
        lows = tl.minimum(lows, _row(block, _LOW, _INF))
        highs = tl.maximum(highs, _row(block, _HIGH, -_INF))
        centers += _row(block, _FINITE, 0.0) * _row(block, _HALF_CENTER, 0.0)
        finite += _row(block, _FINITE, 0.0)
        nan += _row(block, _FINITE + 1, 0.0)
        inf += _row(block, _FINITE + 2, 0.0)
        zero += _row(block, _FINITE + 3, 0.0)
        start += _BLOCK
    low, high = tl.min(lows).to(tl.float32), tl.max(highs).to(tl.float32)
    half_center = (tl.sum(centers) / tl.maximum(tl.sum(finite), 1.0)).to(tl.float32)
    scale, total, squares, start = _scale(low, high), zeros, zeros, 0
    while start < tiles:  # Each tile's sums are moved to the center and the scale of all.
        block = by_tile, tiles, start
        shift = (_row(block, _HALF_CENTER, 0.0) - half_center) * scale
        ratio = scale / _row(block, _SCALE, 1.0)
        own, shifts = _row(block, _TOTAL, 0.0) * ratio, _row(block, _FINITE, 0.0) * shift
        total += own + shifts
        squares += _row(block, _SQUARES, 0.0) * ratio * ratio + (2 * own + shifts) * shift
        start += _BLOCK
    _store(out, 1, (low, high, half_center, scale, tl.sum(total), tl.sum(squares)))
    counts = finite, nan, inf, zero
    for at in tl.static_range(len(counts)):
        whole = tl.sum(counts[at]).to(tl.int64)
        _store(out + _FINITE + _PARTS * at, 1, (whole % _CARRY, whole - whole % _CARRY))


@triton.jit
def _by_unit(by_tile: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return (by_tile + tiles * _TILE_NUMBERS).to(tl.pointer_type(tl.int32))


@triton.jit
def _row(block: tl.tuple, row: tl.constexpr, beyond: tl.constexpr) -> tl.tensor:
    by_tile, tiles, start = block
    at = start + tl.arange(0, _BLOCK)
    return tl.load(by_tile + row * tiles + at, at < tiles, beyond).to(tl.float64)


@triton.jit
def _values(
    tensor: tl.tensor, minus: tl.tensor, places: tl.tensor, is_there: tl.tensor
) -> tl.tensor:
    other: tl.constexpr = None if is_there is None else 0.0
    values = tl.load(tensor + places, is_there, other).to(tl.float32)
    if minus is not None:
        values -= tl.load(minus + places, is_there, other).to(tl.float32)
    return values


@triton.jit
def _half_mean(values: tl.tensor) -> tl.tensor:
    """It overflows for no finite values."""
    return tl.sum(values * (0.5 / values.numel))


@triton.jit
def _scale(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return 1 / (tl.maximum(tl.maximum(-low, high), 0.0) / 16 + 1e-30)


@triton.jit
def _or(values: tl.tensor, is_kept: tl.tensor, fill: tl.constexpr) -> tl.tensor:
    return values if is_kept is None else tl.where(is_kept, values, fill)


@triton.jit
def _count(hits: tl.tensor) -> tl.tensor:
    return tl.sum(hits.to(tl.float32))


@triton.jit
def _add_hits(counts: tl.tensor, hits: tl.tensor) -> None:
    """`counts` points to one number for the tile, or to one for each of its columns."""
    own = tl.sum(hits.to(tl.float32), 0 if len(counts.shape) else None).to(tl.int32)
    tl.atomic_add(counts, own, own > 0, "relaxed")


@triton.jit
def _store(out: tl.tensor, stride: tl.tensor, numbers: tl.tuple) -> None:
    for at in tl.static_range(len(numbers)):
        tl.store(out + at * stride, numbers[at])
