"""Answers as bytes: JSON, or a packed form when they hold arrays or non-finite numbers.

The packed form is a little-endian uint32, a JSON header of that length, then the arrays, each
aligned to 8 bytes. The header lists by path what JSON cannot carry, so no name or config from a
log can be mistaken for a marker. `frontend/src/lib/wire.ts` reads it.
"""

import dataclasses
import json
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

JSON_TYPE = "application/json"
PACKED_TYPE = "application/x-layerlens"

Path = tuple[str | int, ...]


def encode(answer: object) -> tuple[bytes, str]:
    """The body and its content type. Arrays arrive flat, in C order."""
    header, data = _split(answer)
    if not header["arrays"] and not header["numbers"]:
        return _dump(header["value"]), JSON_TYPE
    return _joined(header, data), PACKED_TYPE


def pack(answer: object) -> bytes:
    """The packed form, whether or not the answer needs it."""
    return _joined(*_split(answer))


def encode_json(answer: object) -> bytes:
    """Plain JSON for scripts: arrays as nested lists, non-finite numbers as strings."""

    def spell_out(value: Any, path: Path) -> object:
        if isinstance(value, np.ndarray):
            return _plain(_typed(value).tolist(), path, spell_out)
        return json.dumps(value)

    return _dump(_plain(answer, (), spell_out))


def _split(answer: object) -> tuple[dict[str, object], bytearray]:
    arrays: list[tuple[Path, str, int, int]] = []
    numbers: list[tuple[Path, str]] = []
    data = bytearray()

    def set_aside(value: Any, path: Path) -> None:
        if isinstance(value, np.ndarray):
            array = _typed(value)
            arrays.append((path, array.dtype.name, len(data), array.size))
            data.extend(array.tobytes() + bytes(-array.nbytes % 8))
        else:
            numbers.append((path, json.dumps(value)))

    value = _plain(answer, (), set_aside)
    return {"value": value, "arrays": arrays, "numbers": numbers}, data


def _joined(header: object, data: bytearray) -> bytes:
    text = _dump(header)
    text += b" " * (-(4 + len(text)) % 8)
    return struct.pack("<I", len(text)) + text + data


def _plain(value: Any, path: Path, special: Callable[[Any, Path], object]) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else special(value, path)
    if isinstance(value, np.ndarray):
        return special(value, path)
    if isinstance(value, np.generic):
        return _plain(value.item(), path, special)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(k): _plain(item, (*path, str(k)), special) for k, item in value.items()}
    return [_plain(item, (*path, index), special) for index, item in enumerate(value)]


def _typed(array: np.ndarray) -> np.ndarray:
    """`array` in a type that JavaScript has an array for."""
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if array.dtype.kind in "iu" or array.dtype.name in ("float32", "float64"):
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    return array.astype("<f4", casting="same_kind")


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
