"""The bookkeeping of a `History`: what is kept, within its caps."""

from typing import Any

from tb_layerlens.backends.keras.dense.python_state import PythonState
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.protocols import Arrays


class KeptSteps:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._lasting_obstacle, self._has_seen_a_step = arrays, "", False
        self.give_up("the watch is off")

    @property
    def is_full(self) -> bool:
        has_new_seed = bool(self.python and self.python.has_new_seed)
        return (
            has_new_seed or self.lacks_state or replay_limits.is_full(self._bytes, self._next_bytes)
        )

    def restart(self) -> None:
        self.give_up(self._lasting_obstacle)

    def forbid(self, obstacle: str) -> None:
        """Gives up for good."""
        self._lasting_obstacle = obstacle
        self.give_up(obstacle)

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.steps, self._bytes, self._next_bytes = obstacle, 0, 0, 0
        self.lacks_state = False
        """Whether a step has shown variables that the checkpoint does not have."""
        self.checkpoint: Any = []
        self.kept: list[Any] = []
        self.python: PythonState | None = None
        """Of the checkpoint, unless the step is compiled."""

    def check_python_state(self) -> None:
        """Call it after a step."""
        if self.steps == 1 and self.python and self.python.has_changed:
            self.forbid("the step changes Python state, which a replay might change twice")

    def keep(self, step: Any, size: int, state_size: int) -> None:
        """`size` is the batch's, and `state_size` that of any variables kept with it."""
        self.kept.append(step)
        if self.python:
            self.python.add_step()
        self._has_seen_a_step = True
        self.steps, self._bytes = self.steps + 1, self._bytes + size + state_size
        self._next_bytes = size

    def may_stay_on_device(self, state_bytes: int) -> bool:
        is_known = self._has_seen_a_step and self._arrays.has_devices
        return is_known and replay_limits.may_stay_on_device(state_bytes, self._arrays.memory())

    def has_room_for(self, batch_bytes: int, state_bytes: int) -> bool:
        """Gives up if not."""
        if obstacle := replay_limits.state_obstacle(state_bytes):
            self.forbid(obstacle)
        elif obstacle := replay_limits.batch_obstacle(batch_bytes, state_bytes):
            self.give_up(obstacle)
        return not self.obstacle
