"""Named columns of numbers, each stored in the narrowest type that keeps it exact."""

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tb_layerlens.records.format import DamagedError
from tb_layerlens.records.measurement import Array

_TYPES = {
    code.encode(): np.dtype("<" + name)
    for code, name in zip("BHIhqfd", ("u1", "u2", "u4", "i2", "i8", "f4", "f8"), strict=True)
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_INTEGERS = [(t, np.iinfo(t).min, np.iinfo(t).max) for t in _TYPES.values() if t.kind != "f"]
_SIZE = struct.Struct("<H")
_ENTRY = struct.Struct("<cIB")
_MAX_DIRECTORY_BYTES = 2_048

_Place = tuple[np.dtype[np.generic], int, int]


def pack_columns(columns: Mapping[str, Array]) -> bytes:
    return pack_narrow_columns({name: narrowed(values) for name, values in columns.items()})


def pack_narrow_columns(columns: Mapping[str, Array]) -> bytes:
    """For columns that `narrowed` gave, or slices of them."""
    head = b"".join(
        _ENTRY.pack(_CODES[values.dtype], len(values), len(name)) + name.encode()
        for name, values in columns.items()
    )
    return b"".join([_SIZE.pack(len(head)), head, *columns.values()])  # type: ignore[list-item, unused-ignore]


def narrowed(values: Array) -> Array:
    if values.dtype == np.uint8 or not len(values):
        return np.ascontiguousarray(values, np.uint8)
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            single = values.astype(_TYPES[b"f"])
        is_exact = not np.count_nonzero((single != values) & ~np.isnan(values))
        return single if is_exact else values.astype(_TYPES[b"d"])
    low, high = values.item(values.argmin()), values.item(values.argmax())
    return values.astype(next(t for t, least, most in _INTEGERS if least <= low and high <= most))


class Columns(Mapping[str, Array]):
    """Views into a payload, in the types they were stored in. Made only when asked for."""

    def __init__(self, payload: bytes) -> None:
        try:
            self.directory = payload[_SIZE.size : _SIZE.size + _SIZE.unpack_from(payload)[0]]
            self._places, size = _parse_directory(self.directory)
        except (struct.error, KeyError, ValueError) as error:
            raise DamagedError("its list of columns cannot be read") from error
        if size > len(payload):
            raise DamagedError("its columns do not fit it")
        self.payload = payload

    def __getitem__(self, name: str) -> Array:
        return np.frombuffer(self.payload, *self._places[name])

    def raw(self, name: str) -> bytes:
        dtype, count, offset = self._places[name]
        return self.payload[offset : offset + count * dtype.itemsize]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def stacked(alike: Sequence[Columns], name: str) -> Array:
    """One column of several payloads that have the same directory, as the rows of one array."""
    dtype, count, offset = layout(alike[0].directory)[name]
    part = slice(offset, offset + count * dtype.itemsize)
    joined = b"".join([columns.payload[part] for columns in alike])
    return np.frombuffer(joined, dtype).reshape(len(alike), count)


def layout(directory: bytes) -> Mapping[str, _Place]:
    """Each column's type, length and offset."""
    return _parse_directory(directory)[0]


@functools.lru_cache(maxsize=256)  # Most steps of a run share one directory.
def _parse_directory(directory: bytes) -> tuple[dict[str, _Place], int]:
    if len(directory) > _MAX_DIRECTORY_BYTES:
        raise ValueError("too many columns")
    places, at, offset = {}, 0, _SIZE.size + len(directory)
    while at < len(directory):
        code, count, length = _ENTRY.unpack_from(directory, at)
        at += _ENTRY.size + length
        places[directory[at - length : at].decode()] = (_TYPES[code], count, offset)
        offset += count * _TYPES[code].itemsize
    return places, offset
