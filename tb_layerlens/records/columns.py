"""Named columns of numbers, each stored in the narrowest type that keeps it exact."""

import functools
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from tb_layerlens.records.format import DamagedError
from tb_layerlens.records.measurement import Array

_TYPES = {
    code.encode(): np.dtype("<" + name)
    for code, name in zip("BHIhqfd", ("u1", "u2", "u4", "i2", "i8", "f4", "f8"), strict=True)
}
_INTEGERS = [(code, np.iinfo(dtype)) for code, dtype in _TYPES.items() if dtype.kind != "f"]
_SIZE = struct.Struct("<H")
_ENTRY = struct.Struct("<cIB")
_MAX_DIRECTORY_BYTES = 2_048

_Place = tuple[np.dtype[np.generic], int, int]


def pack_columns(columns: Mapping[str, Array]) -> bytes:
    directory, data = [], []
    for name, values in columns.items():
        code = _narrowest(values)
        directory.append(_ENTRY.pack(code, len(values), len(name)) + name.encode())
        data.append(values.astype(_TYPES[code]).tobytes())
    head = b"".join(directory)
    return b"".join([_SIZE.pack(len(head)), head, *data])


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
        self._payload = payload

    def __getitem__(self, name: str) -> Array:
        return np.frombuffer(self._payload, *self._places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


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


def _narrowest(values: Array) -> bytes:
    if values.dtype == np.uint8 or not len(values):
        return b"B"
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            same = (values.astype(np.float32) == values) | np.isnan(values)
        return b"f" if same.all() else b"d"
    low, high = int(values.min()), int(values.max())
    return next(code for code, info in _INTEGERS if info.min <= low and high <= info.max)
