"""Plain, unlogged and logged steps take turns within one training, and are timed on a device."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

from benchmarks.pairs import steady_state, with_range
from tb_layerlens.capture.schedule import Schedule

SIDES = ("plain", "unlogged", "logged")
_FEWEST_STEPS = 3


class Turns:
    """Iterating gives the side of each step. `wait` returns once the device has done its work.

    It is called only around a whole turn, so that the host runs ahead as it does in a training.
    """

    rounds, seconds_of_a_turn = 7, 0.5

    def __init__(self, wait: Callable[[], object]) -> None:
        self.side, self._wait = "logged", wait
        self.seconds: dict[str, list[float]] = {side: [] for side in SIDES}

    def __iter__(self) -> Iterator[str]:
        yield from self.warm_up()
        guesses = {side: own.pop() for side, own in self.seconds.items()}
        for at in range(self.rounds):
            for side in SIDES[:: -1 if at % 2 else 1]:
                steps = math.ceil(self.seconds_of_a_turn / guesses[side])
                yield from self.turn(side, max(steps, _FEWEST_STEPS))

    def warm_up(self) -> Iterator[str]:
        for side in reversed(SIDES):
            self.side = side
            yield side
            yield from self.turn(side, _FEWEST_STEPS)

    def turn(self, side: str, steps: int) -> Iterator[str]:
        self.side = side
        yield side  # It still bears what the side before has left.
        self._wait()
        began = time.perf_counter()
        yield from [side] * steps
        self._wait()
        self.seconds[side].append((time.perf_counter() - began) / steps)

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[None]:
        """Within it the turns say which steps are logged, and none has a snapshot."""
        with (
            mock.patch.object(Schedule, "is_due", lambda *_: self.side == "logged"),
            mock.patch.object(Schedule, "wants_snapshot", lambda *_: False),
        ):
            yield

    def __str__(self) -> str:
        plain = self.seconds["plain"]
        unlogged, logged = (
            [ours / theirs for ours, theirs in zip(self.seconds[side], plain, strict=True)]
            for side in SIDES[1:]
        )
        steady = list(map(steady_state, unlogged, logged))
        return (
            f"plain step {statistics.median(plain) * 1e3:.1f} ms, logged {with_range(logged)}, "
            f"unlogged {with_range(unlogged, 3)}, steady state {with_range(steady, 3)}"
        )
