"""The steps whose loss is not finite but whose weights stay so, as under a loss scaler."""

from collections.abc import Callable
from dataclasses import replace

from tb_layerlens.capture.nan_watch import Discovery
from tb_layerlens.records.origin import STUCK_AFTER, Origin

_MOST_WATCHED = 100
"""A PyTorch loop logs each of them, as it cannot know beforehand that the weights are spared."""


class SparedSteps:
    """Only the first is traced, and a row of them that does not end."""

    def __init__(self) -> None:
        self._first: Origin | None = None
        self._count = self._in_a_row = self._row_from = 0

    @property
    def are_too_many(self) -> bool:
        return self._count >= _MOST_WATCHED

    @property
    def unrecovered(self) -> Discovery | None:
        """The first, if no loss has been finite since. Any harm is then its doing."""
        return Discovery(self._first) if self._first and self._count == self._in_a_row else None

    def add(self, step: int, trace: Callable[[], Discovery]) -> Discovery | None:
        """`trace` looks at the earliest step of the row that can still be seen."""
        self._row_from = self._row_from if self._in_a_row else step
        self._count, self._in_a_row = self._count + 1, self._in_a_row + 1
        if self._first is None:
            self._first, record = trace()
            return Discovery(replace(self._first, spared_weights=True), record)
        if self._in_a_row < STUCK_AFTER:
            return None
        if first := self.unrecovered:
            return first
        found, record = trace()
        if found.first_step > self._row_from:  # A later step of the row stands in for its first.
            found = replace(found, first_step=self._row_from, last_step=self._row_from, examples=())
        return Discovery(found, record)

    def note_finite_loss(self) -> None:
        self._in_a_row = 0
