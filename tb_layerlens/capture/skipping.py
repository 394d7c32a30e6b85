"""The batches that a loop skips because they are not finite, and what that does to the training."""

from collections.abc import Callable
from dataclasses import replace

from tb_layerlens.capture.nan_watch import NanWatch
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.records import origin as stages
from tb_layerlens.records.origin import STUCK_AFTER, Origin

Look = Callable[[], ObservedStep | None]
"""Gives a batch that no update followed, if it can still be seen."""

_STUCK = f"The loop then skipped at least {STUCK_AFTER} such batches, with no update in between."


class SkippedBatches:
    def __init__(self) -> None:
        self.count = 0
        self.harm: Origin | None = None
        """Set if the training is harmed all the same."""
        self._first: Origin | None = None
        self._in_a_row = self._row_from = 0

    @property
    def is_stuck(self) -> bool:
        return self._in_a_row >= STUCK_AFTER

    @property
    def origin(self) -> Origin | None:
        """Of the first one, with how many there have been."""
        more = f" and {self.count - 1:,} more with NaN or infinity" * (self.count > 1)
        return self._first and replace(self._first, aftermath=f"The loop skipped that batch{more}.")

    def add(self, nans: NanWatch, step: int, look: Look, count: int) -> None:
        self._row_from = self._row_from if self._in_a_row else step
        self.count, self._in_a_row = self.count + count, self._in_a_row + count
        if self.harm:
            return
        # Before the first step, the weights are known only once a batch has been looked at.
        found = None if self._first else nans.trace_skipped(step, look())
        self._first, spoilt = self._first or found, nans.spoilt_weight()
        if not (spoilt or self.is_stuck):
            return
        found = found or nans.trace_skipped(step, look())
        if spoilt and found.stage in (stages.INPUT, stages.FORWARD) and not self.is_stuck:
            then = f"The loop skipped that batch, but its forward pass had spoilt {spoilt} already."
            found = replace(found, aftermath=then)
        elif self.is_stuck:  # The examples may be those of a later batch in the row.
            found = _moved(replace(found, examples=(), aftermath=_STUCK), self._row_from - step)
        self.harm = found

    def note_update(self) -> None:
        self._in_a_row = 0

    def begin_at(self, step: int) -> None:
        """Those before the first step were taken for step 0, as its number was not known yet."""
        self._first, self.harm = (one and _moved(one, step) for one in (self._first, self.harm))
        self._row_from = step


def _moved(origin: Origin, steps: int) -> Origin:
    first, last = (max(one + steps, 0) for one in (origin.first_step, origin.last_step))
    return replace(origin, first_step=first, last_step=last)
