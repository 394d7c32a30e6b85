"""The number of batches that an optimizer has seen, with the steps that a loss scaler skipped.

No checkpoint holds that number, so the skipped steps are logged, and read back when resuming.
"""

import contextlib
import math
from collections.abc import Hashable
from typing import NamedTuple

from tb_layerlens import storage
from tb_layerlens.capture.protocols import Counts, LossScale
from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.index import RunIndex
from tb_layerlens.records import format
from tb_layerlens.records.start import NEW_COMPILE
from tb_layerlens.records.step import Document


class Skip(NamedTuple):
    """A scaler's state right after it skipped a step."""

    applied: int
    scale: float
    skipped: int
    """In all, up to then."""

    def to_document(self) -> Document:
        return Document(format.SKIP, self._asdict())


def logged_skips(location: str) -> list[Skip]:
    found = []
    for one in _logged(location).documents(format.SKIP):
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            body = one.body
            found.append(Skip(int(body["applied"]), float(body["scale"]), int(body["skipped"])))
    return found


def resumed_step(location: str, counted: int, from_epoch: int) -> int:
    """An optimizer that was new at a later start, as for fine-tuning, has counted only since."""
    firsts = [0]
    for step, start in _logged(location).starts.items():
        if NEW_COMPILE in start.reasons or step + counted == from_epoch:
            firsts.append(step)
    # In a tie the later one, which hides fewer of the logged steps.
    return counted + min(reversed(firsts), key=lambda first: abs(first + counted - from_epoch))


def batches_seen(counts: Counts, scale: LossScale | None, skips: list[Skip]) -> dict[Hashable, int]:
    """`counts`, with the steps added that were skipped on the way to this state."""
    skipped = 0
    if scale and scale.now > 0:
        applied = min(counts.values(), default=0)
        passed = (one for one in skips if (one.applied, -one.scale) <= (applied, -scale.now))
        halvings = round(math.log2(scale.initial / scale.now))  # At least so many, without logs.
        skipped = max(0, halvings, *(one.skipped for one in passed))
    return {key: count + skipped for key, count in counts.items()}


def _logged(location: str) -> RunData:
    return RunIndex(storage.join(location, format.FOLDER)).view()
