"""Named columns of numbers, each stored in the narrowest type that keeps it exact."""

import functools
import struct
from collections.abc import Mapping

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


def pack_columns(columns: Mapping[str, Array]) -> bytes:
    directory, data = [], []
    for name, values in columns.items():
        code = _narrowest(values)
        directory.append(_ENTRY.pack(code, len(values), len(name)) + name.encode())
        data.append(values.astype(_TYPES[code]).tobytes())
    head = b"".join(directory)
    return b"".join([_SIZE.pack(len(head)), head, *data])


def unpack_columns(payload: bytes) -> dict[str, Array]:
    """Views into `payload`, in the types they were stored in."""
    try:
        head = payload[_SIZE.size : _SIZE.size + _SIZE.unpack_from(payload)[0]]
        if len(head) > _MAX_DIRECTORY_BYTES:
            raise ValueError("too many columns")
        return {name: np.frombuffer(payload, *place) for name, place in _directory(head).items()}
    except (struct.error, KeyError, ValueError) as error:
        raise DamagedError("its columns do not fit it") from error


@functools.lru_cache(maxsize=256)  # Most steps of a run share one directory.
def _directory(head: bytes) -> dict[str, tuple[np.dtype[np.generic], int, int]]:
    places, at, offset = {}, 0, _SIZE.size + len(head)
    while at < len(head):
        code, count, length = _ENTRY.unpack_from(head, at)
        at += _ENTRY.size + length
        places[head[at - length : at].decode()] = (_TYPES[code], count, offset)
        offset += count * _TYPES[code].itemsize
    return places


def _narrowest(values: Array) -> bytes:
    if values.dtype == np.uint8 or not len(values):
        return b"B"
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            same = (values.astype(np.float32) == values) | np.isnan(values)
        return b"f" if same.all() else b"d"
    low, high = int(values.min()), int(values.max())
    return next(code for code, info in _INTEGERS if info.min <= low and high <= info.max)
