"""Which steps of a training are logged, and which get a snapshot."""

from dataclasses import dataclass

from tb_layerlens.options import Every
from tb_layerlens.records.schedule import next_logged, next_snapshot

# Dense starts are saved up: this many at most, and one more for each so many steps.
_MOST_SAVED = 4
_STEPS_FOR_ONE = 250


@dataclass
class Schedule:
    """The steps that are due. It goes on from one training of a model to the next."""

    every: Every = None
    dense_from: int = 0
    """The latest start under new conditions."""
    all_until: int = 0
    """Every step below this one is due, as after a spike."""
    last_logged: int | None = None
    _due: int = 0
    _update_due: int | None = None
    _snapshot_due: int = 0
    _epoch_has_begun: bool = False
    _saved: float = _MOST_SAVED

    def is_due(self, step: int) -> bool:
        is_regular = self._epoch_has_begun if self.every == "epoch" else step >= self._due
        return is_regular or step < self.all_until or step == self._update_due

    def wants_snapshot(self, step: int) -> bool:
        return step >= self._snapshot_due

    def begin_epoch(self) -> None:
        self._epoch_has_begun = True

    def note_logged(self, step: int, steps_to_update: int = 0) -> None:
        """An optimizer that accumulates, or skips turns, would else act only out of sight."""
        if self.every is None and step != self._update_due:
            self._update_due = step + steps_to_update if steps_to_update else None
        self.last_logged, self._epoch_has_begun = step, False
        self.go_to(step + 1)
        if self.wants_snapshot(step):
            self._snapshot_due = next_snapshot(step + 1)

    def go_to(self, step: int) -> None:
        if self.every != "epoch":
            self._due = next_logged(step, self.every, self.dense_from)

    def start_densely(self, step: int) -> bool:
        """Logs from here as from step 0, unless that has happened too often of late."""
        earned = max(step - self.dense_from, 0) / _STEPS_FOR_ONE
        saved = min(self._saved + earned, _MOST_SAVED)
        if saved >= 1:
            self._saved, self.dense_from, self._snapshot_due = saved - 1, step, step
            self.all_until = 0
            self.go_to(step)
        return saved >= 1
