"""The batches that a loop skips because they are not finite, and what that does to the training."""

from collections.abc import Callable
from dataclasses import replace

from tb_layerlens.capture.nan_watch import NanWatch
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.records import origin as stages
from tb_layerlens.records.origin import Origin

Look = Callable[[], ObservedStep | None]
"""Gives a batch that no update followed, if it can still be seen."""

STUCK_AFTER = 20
"""So many skipped batches without an update mean that the loop does not get over them."""


class SkippedBatches:
    def __init__(self) -> None:
        self.count = self.since_update = 0
        self._first: Origin | None = None

    def add(self, nans: NanWatch, step: int, look: Look, count: int) -> Origin | None:
        """Gives the origin if the training is harmed all the same."""
        self.count += count
        self.since_update += count
        spoilt, is_stuck = nans.spoilt_weight(step), self.since_update >= STUCK_AFTER
        if not (spoilt or is_stuck):
            self._first = self._first or nans.trace_skipped(step, look())
            return None
        found = nans.trace_skipped(step, look())
        if is_stuck:
            then = f"The loop skipped {self.since_update} such batches, with no update in between."
        elif found.stage in (stages.INPUT, stages.FORWARD):
            then = f"The loop skipped that batch, but its forward pass had spoilt {spoilt} already."
        else:  # The weight may be the cause, and not a victim.
            then = ""
        return replace(found, aftermath=then)

    @property
    def origin(self) -> Origin | None:
        """Of the first one, with how many there have been."""
        more = f" and {self.count - 1:,} more with NaN or infinity" * (self.count > 1)
        return self._first and replace(self._first, aftermath=f"The loop skipped that batch{more}.")
