"""Documents: compressed JSON, with room for bytes behind it."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

from tb_layerlens.records.format import MAX_DOCUMENT_BYTES, DamagedError

_SIZE = struct.Struct("<I")


def pack_document(body: Mapping[str, Any], attachment: bytes = b"") -> bytes:
    text = json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"A document of {len(text):,} bytes is over the limit of {MAX_DOCUMENT_BYTES:,}."
        )
    packed = zlib.compress(text)
    return _SIZE.pack(len(packed)) + packed + attachment


def unpack_document(payload: bytes) -> tuple[dict[str, Any], bytes]:
    try:
        end = _SIZE.size + _SIZE.unpack_from(payload)[0]
        body = json.loads(inflate(payload[_SIZE.size : end]))
    except (struct.error, ValueError, RecursionError) as error:
        raise DamagedError("it is not JSON") from error
    if not isinstance(body, dict):
        raise DamagedError("it is not a JSON object")
    return body, payload[end:]


def inflate(data: bytes, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise DamagedError("it does not decompress") from error
    if len(plain) > limit:
        raise DamagedError(f"it expands past the limit of {limit:,} bytes")
    if not inflater.eof:
        raise DamagedError("it is cut short")
    return plain
