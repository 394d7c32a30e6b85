"""Data over steps, in a bounded number of columns, of which a refresh sends only the new ones.

A column spans a power-of-two number of logged steps, so it stays as it is while the run grows. The
cursor names the finished columns and fingerprints their records. When a client hands it back and
it still holds, those columns are neither read nor sent again.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.fingerprints import fingerprints
from tb_layerlens.records.format import MAX_STEP
from tb_layerlens.records.measurement import Array

_CELLS_AT_ONCE = 500_000

Fill = Callable[[Sequence[int], int], dict[str, Array]]
"""From steps and the number of them in a column, to arrays with a row for each column."""


@dataclass(frozen=True)
class Window:
    """What a client asks of a timeline."""

    columns: int
    first: int = 0
    last: int = MAX_STEP
    cursor: str = ""


@dataclass(frozen=True)
class Timeline:
    head: Mapping[str, Any] | None
    arrays: Mapping[str, Array]
    kept: int
    cursor: str


def timeline(
    data: RunData,
    window: Window,
    head: Mapping[str, Any],
    fill: Fill,
    *,
    rows: int = 1,
    depends_on: Array | None = None,
) -> Timeline:
    """`rows` is how many values `fill` reads a step; `depends_on` fingerprints its other input."""
    chosen = slice(bisect_left(data.steps, window.first), bisect_right(data.steps, window.last))
    steps = data.steps[chosen]
    stride = 1 << max(0, -(-len(steps) // window.columns) - 1).bit_length()
    prints = fingerprints(data)[chosen]
    if depends_on is not None:
        prints = prints ^ (depends_on[chosen] << 1)
    described = repr((head, stride)).encode(errors="backslashreplace")

    def cursor(columns: int) -> str:
        digest = hashlib.blake2b(described + prints[: columns * stride].tobytes(), digest_size=8)
        return f"{columns}-{digest.hexdigest()}"

    finished = len(steps) // stride
    claimed = window.cursor.partition("-")[0][:12]
    kept = int(claimed) if claimed.isdecimal() else 0
    if kept > finished or window.cursor != cursor(kept):
        kept = 0

    new = steps[kept * stride :]
    at_once = stride * max(1, _CELLS_AT_ONCE // (stride * max(1, rows)))
    # The unfinished column is asked for alone, and so stays cached for the next refresh.
    whole = len(new) - len(new) % stride
    cuts = [*range(0, whole, at_once), whole, len(new)]
    parts = [fill(new[a:b], stride) for a, b in pairwise(cuts) if a < b] or [fill(new, stride)]
    ends = np.minimum(np.arange(0, len(new), stride) + stride, len(new)) - 1
    numbers = np.array(new, np.float64)
    arrays = {"first": numbers[::stride], "last": numbers[ends]}
    arrays |= {name: _joined([part[name] for part in parts]) for name in parts[0]}
    return Timeline(None if kept else head, arrays, kept, cursor(finished))


def padded(rows: Sequence[Array], dtype: type[np.generic]) -> Array:
    """Rows of different lengths as one array, filled up with zeros."""
    block = np.zeros((len(rows), max(map(len, rows), default=0)), dtype)
    for target, row in zip(block, rows, strict=True):
        target[: len(row)] = row
    return block


def _joined(parts: Sequence[Array]) -> Array:
    if len({part.shape[1:] for part in parts}) > 1:
        return padded([row for part in parts for row in part], parts[0].dtype.type)
    return np.concatenate(parts)
