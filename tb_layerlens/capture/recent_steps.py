"""The steps in an observer's history, by their numbers, and replays that are checked."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import History

# Under XLA and on a GPU a replay repeats a step only to rounding.
_SAME_LOSS = 1e-3


class RecentSteps:
    """The history must have been restarted before the step `first`."""

    def __init__(self, history: History, first: int) -> None:
        self.history = history
        self.first = first
        self._losses: list[Sequence[float]] = []

    def add(self, stop: int, losses: Sequence[float]) -> None:
        """Takes the losses of the steps that have just run, up to `stop`."""
        if not self.history.obstacle and self.history.steps != stop - self.first:
            self.history.give_up("several steps run in one execution")
        self._losses.append(losses)

    def restart(self, step: int) -> None:
        self.first, self._losses = step, []
        self.history.restart()

    def restart_later(self, step: int) -> Callable[[], None] | None:
        """As the history's. Call the function before a step from `step` on is added."""
        move_on = self.history.restart_later()

        def restart() -> None:
            if move_on and move_on():
                self.first, self._losses = step, []

        return restart if move_on else None

    def replay(
        self, log_from: int, thoroughly: bool = False
    ) -> Generator[tuple[int, ObservedStep], None, None]:
        """Ends early at a step that comes out differently. Closing it undoes every effect."""
        if self.history.obstacle:
            return
        with closing(self.history.replay(log_from - self.first, thoroughly)) as steps:
            for step, (losses, again) in enumerate(
                zip(self._losses, steps, strict=False), self.first
            ):
                if again.fetch:
                    again.fetch(again)
                if not all(map(_is_same, again.losses, losses)):
                    return
                yield step, again


def _is_same(loss: float, other: float) -> bool:
    if not (math.isfinite(loss) or math.isfinite(other)):
        return True
    return math.isclose(loss, other, rel_tol=_SAME_LOSS, abs_tol=1e-6)
