"""Documents: compressed JSON, with room for bytes behind it."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tb_layerlens.records.format import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_VALUES, DamagedError

_SIZE = struct.Struct("<I")
_BYTES_PER_VALUE = 80


class Unpacked(NamedTuple):
    body: dict[str, Any]
    attachment: bytes
    memory: int
    """About how many bytes `body` takes."""


def pack_document(body: Mapping[str, Any], attachment: bytes = b"") -> bytes:
    try:
        text = _json(body)
    except ValueError:  # JSON has no NaN or infinity, and a layer's config may.
        text = _json(json.loads(json.dumps(body), parse_constant=str))
    if len(text) > MAX_DOCUMENT_BYTES or _values(text) > MAX_DOCUMENT_VALUES:
        raise ValueError(
            f"A document of {len(text):,} bytes and {_values(text):,} values is over the limits "
            f"of {MAX_DOCUMENT_BYTES:,} and {MAX_DOCUMENT_VALUES:,}."
        )
    packed = zlib.compress(text)
    return _SIZE.pack(len(packed)) + packed + attachment


def unpack_document(payload: bytes) -> Unpacked:
    end = _SIZE.size + int.from_bytes(payload[: _SIZE.size], "little")
    text = _inflate(payload[_SIZE.size : end])
    try:
        body = parse_json(text)
    except ValueError as error:
        raise DamagedError(f"it is not JSON that we read: {error}") from error
    if not isinstance(body, dict):
        raise DamagedError("it is not a JSON object")
    return Unpacked(body, payload[end:], len(text) + _BYTES_PER_VALUE * _values(text))


def parse_json(text: bytes) -> Any:
    """For a stranger's JSON, where three bytes can become an object of eighty."""
    if _values(text) > MAX_DOCUMENT_VALUES:
        raise ValueError(f"it has more values than the limit of {MAX_DOCUMENT_VALUES:,}")
    try:
        return json.loads(text.decode(), parse_constant=str)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(data, MAX_DOCUMENT_BYTES + 1)
    except zlib.error as error:
        raise DamagedError("it does not decompress") from error
    if len(plain) > MAX_DOCUMENT_BYTES:
        raise DamagedError(f"it expands past the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    if not inflater.eof:
        raise DamagedError("it is cut short")
    return plain


def _json(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()


def _values(text: bytes) -> int:
    """An upper bound."""
    return 1 + text.count(b",") + text.count(b"[") + text.count(b"{")
