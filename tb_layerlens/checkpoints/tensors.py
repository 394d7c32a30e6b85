"""The ways in which files store a tensor, and how to go through a large one in blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from tb_layerlens.checkpoints.entries import Array, Region, Tensor, whole
from tb_layerlens.checkpoints.files import File
from tb_layerlens.records.format import DamagedError
from tb_layerlens.records.framing import checksum, masked
from tb_layerlens.records.snapshots import StoredTensor, array_checksum

BLOCK_VALUES = 2**19
_MOST_WASTED_BYTES = 4 * 2**20


def extent(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def block_regions(shape: tuple[int, ...], most: int = BLOCK_VALUES) -> Iterator[Region]:
    """Regions of at most `most` values that cover the tensor in C order."""
    if prod(shape) <= most:
        yield whole(shape)
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    stride = most // prod(shape[axis + 1 :])
    for outer in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], stride):
            along = slice(start, min(start + stride, shape[axis]))
            yield (*(slice(at, at + 1) for at in outer), along, *whole(shape[axis + 1 :]))


def blocks(tensor: Tensor) -> Iterator[Array]:
    """All values in C order, as flat arrays. Raises at the end if a stored checksum fails."""
    if isinstance(tensor, Decoded | Sliced) and tensor.decodes_whole:
        tensor = np.asarray(tensor[whole(tensor.shape)], tensor.dtype)
    # A tensor of one block is checked by reading it.
    checked = (
        tensor if isinstance(tensor, Contiguous) and prod(tensor.shape) > BLOCK_VALUES else None
    )
    crc = 0
    for region in block_regions(tensor.shape):
        block = np.asarray(tensor[region], tensor.dtype).reshape(-1)
        if checked and checked.crc is not None:
            crc = checksum(block.tobytes(), crc)
        yield block
    if checked:
        checked.require_checksum(crc)


def read_region(stored: StoredTensor, region: Region) -> Array:
    """Reads whole rows, but not so many at once that a narrow region would fill memory."""
    size = extent(region)
    if not region or not prod(size):
        return stored.read() if not region else np.empty(size, stored.dtype)
    row_bytes = stored.nbytes // stored.shape[0]
    if (row_bytes - prod(size[1:]) * stored.dtype.itemsize) * size[0] <= _MOST_WASTED_BYTES:
        return np.ascontiguousarray(stored[region])
    values, rows = np.empty(size, stored.dtype), region[0]
    stride = max(1, _MOST_WASTED_BYTES // row_bytes)
    for at in range(0, size[0], stride):
        first = rows.start + at
        if stride == 1:
            offset = stored.offset + first * row_bytes
            row = StoredTensor(stored.location, offset, stored.shape[1:], stored.dtype)
            values[at] = read_region(row, region[1:])
        else:
            values[at : at + stride] = stored[
                (slice(first, min(first + stride, rows.stop)), *region[1:])
            ]
    return values


@dataclass(frozen=True)
class Contiguous:
    """Little-endian values in C order, one after another."""

    file: File
    name: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    crc: int | None = None

    def __getitem__(self, region: Region) -> Array:
        file = self.file
        stored = StoredTensor(file.holder, file.start + self.offset, self.shape, self.dtype)
        try:
            with file.unchanged():
                values = read_region(stored, region)
        except DamagedError as error:
            raise file.error(f"was cut short while {self.name!r} was read.") from error
        if self.crc is not None and values.shape == self.shape:
            self.require_checksum(array_checksum(values))
        return values

    def require_checksum(self, crc: int) -> None:
        if self.crc not in (None, masked(crc)):
            raise self.file.error(f"is corrupt: {self.name!r} fails its checksum.")


@dataclass(frozen=True)
class Decoded:
    """Values that can only be decoded all at once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    decode: Callable[[], Array]
    decodes_whole = True

    def __getitem__(self, region: Region) -> Any:
        return self.decode()[region]


@dataclass(frozen=True)
class Unreadable:
    """A tensor that is listed, so that it costs the file's others nothing."""

    file: File
    name: str
    why: str
    shape: tuple[int, ...] = ()
    type_name: str = "unknown"
    dtype = np.dtype(object)

    def __getitem__(self, region: Region) -> Array:
        raise self.file.error(f"{self.name!r} {self.why}.")


class Sliced:
    """A partitioned variable, put together from the regions that were saved apart."""

    def __init__(
        self, file: File, name: str, shape: tuple[int, ...], parts: Sequence[tuple[Region, Tensor]]
    ) -> None:
        if not parts or sum(prod(part.shape) for _, part in parts) != prod(shape):
            raise file.error(f"is incomplete: the slices of {name!r} do not add up to {shape}.")
        self.shape, self.dtype = shape, parts[0][1].dtype
        self.decodes_whole = isinstance(parts[0][1], Decoded)
        self._parts = parts
        self._overlap = file.error(f"is corrupt: the slices of {name!r} overlap.")

    def __getitem__(self, region: Region) -> Array:
        values, filled = np.empty(extent(region), self.dtype), np.zeros(extent(region), bool)
        for place, part in self._parts:
            shared = tuple(
                slice(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(region, place, strict=True)
            )
            if min(extent(shared), default=1) > 0:
                values[_within(shared, region)] = part[_within(shared, place)]
                filled[_within(shared, region)] = True
        if not filled.all():
            raise self._overlap.with_traceback(None)
        return values


class Transposed:
    """A tensor with its axes in another order, as `np.transpose` takes it."""

    def __init__(self, tensor: Tensor, order: Sequence[int]) -> None:
        self._tensor, self._order = tensor, order
        self.shape, self.dtype = tuple(tensor.shape[axis] for axis in order), tensor.dtype

    def __getitem__(self, region: Region) -> Array:
        own = tuple(region[at] for at in np.argsort(self._order))
        return np.transpose(self._tensor[own], self._order)


def _within(inner: Region, outer: Region) -> Region:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
