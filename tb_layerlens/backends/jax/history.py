"""What it takes to run recent steps again: the state once, and the batches since."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import numpy as np

from tb_layerlens.backends.jax.arrays import copy_of, is_local
from tb_layerlens.backends.jax.executions import batch_at, count_of
from tb_layerlens.backends.jax.kernel import vector_of
from tb_layerlens.backends.keras.dense.history import KeptSteps
from tb_layerlens.backends.keras.dense.python_state import PythonState
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.device.placement import is_small
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import Arrays, Steps


@dataclass
class _Restart:
    """What was kept before it, and the state that it begins with, once a step has brought that."""

    kept: int
    steps: int
    bytes: int
    checkpoint: Sequence[tuple[Any, Any]] = ()


class JaxHistory(KeptSteps):
    """The `History` of a model's step. A replay has a state of its own, and undoes all else.

    `observe` takes a state and a batch, and whether to log and thoroughly. It gives the new state.
    """

    def __init__(
        self,
        model: Any,
        is_jitted: bool,
        arrays: Arrays,
        observe: Callable[..., tuple[Any, ObservedStep]],
        done: Callable[[], None],
    ) -> None:
        super().__init__(arrays)
        self._model, self._is_jitted, self._observe, self._done = model, is_jitted, observe, done
        self._steps_per_execution = getattr(model, "steps_per_execution", 1)
        self._state_bytes, self._is_on_device = 0, False

    def give_up(self, obstacle: str) -> None:
        super().give_up(obstacle)
        self._next: _Restart | None = None

    def restart_later(self) -> Callable[[], bool] | None:
        both = 2 * self._state_bytes
        if self.obstacle or not self._is_jitted or replay_limits.state_obstacle(both):
            return None
        if not self.may_stay_on_device(both):
            return None
        self._next = _Restart(len(self.kept), self.steps, self._bytes)
        return self._move_on

    def _move_on(self) -> bool:
        later, self._next = self._next, None
        if later:
            self.checkpoint, self._is_on_device = later.checkpoint, True
            self.kept, self.steps = self.kept[later.kept :], self.steps - later.steps
            self._bytes -= later.bytes
        return bool(later)

    def add(self, state: Any, data: Any, latest: Any, is_stacked: bool) -> None:
        """Call it before the steps run. `latest` is the state that the step before gave."""
        if self.obstacle:
            return
        changed, size = {}, sum(getattr(one, "nbytes", 0) for one in jax.tree.leaves(data))
        if self._next and not self._next.checkpoint:
            self._next.checkpoint = self._copies(jax.tree.leaves(state), on_device=True)
        if not self.steps or state is not latest:
            arrays, self._tree = jax.tree.flatten(state)
            self._state_bytes = sum(one.nbytes for one in arrays)
            if not self.steps and self.has_room_for(size, self._state_bytes):
                self._is_on_device = self.may_stay_on_device(self._state_bytes)
                self.checkpoint = self._copies(arrays, self._is_on_device)
                self.python = None if self._is_jitted else PythonState(self._model)
            elif self.steps:
                changed = self._set_from_outside(arrays, latest)
        if self.has_room_for(size, self._state_bytes):
            changed_bytes = sum(arrays[at].nbytes for at in changed)
            self.keep((_lasting(data), is_stacked, changed), size, changed_bytes)
            if is_stacked:
                self.steps += count_of(data) - 1
            elif self._steps_per_execution > 1:
                execution = size * self._steps_per_execution
                self._next_bytes = replay_limits.next_bytes(size, execution, self._state_bytes)

    def undoing(self, state: Any) -> Callable[[], Any] | None:
        """What gives back a state whose memory a step has taken. None if that breaks the cap."""
        arrays, tree = jax.tree.flatten(state)
        if self.steps == 1 and not self._is_on_device:
            kept = self.checkpoint
        elif replay_limits.state_obstacle(sum(x.nbytes for x in arrays) * (1 + bool(self.steps))):
            return None
        else:
            kept = _on_host(arrays)
        return lambda: jax.tree.unflatten(tree, [_placed(*one) for one in kept])

    def replay(self, log_from: int, thoroughly: bool = False) -> Steps:
        arrays = [_placed(*one) for one in self.checkpoint]
        with contextlib.ExitStack() as scope:
            scope.callback(self._done)
            if python := self.python:
                scope.enter_context(python.replaying())
            for index, (data, changed) in enumerate(self._single_steps()):
                if python:
                    python.go_to_step(index)
                for at, value in changed.items():
                    arrays[at] = _placed(*value)
                state = jax.tree.unflatten(self._tree, arrays)
                state, observed = self._observe(state, data, index >= log_from, thoroughly)
                arrays = jax.tree.leaves(state)
                yield observed

    def _single_steps(self) -> Iterator[tuple[Any, dict[int, Any]]]:
        for data, is_stacked, changed in self.kept:
            for at in range(count_of(data) if is_stacked else 1):
                yield batch_at(data, at) if is_stacked else data, {} if at else changed

    def _set_from_outside(self, arrays: Sequence[Any], latest: Any) -> dict[int, tuple[Any, Any]]:
        """Such as a new learning rate. A callback may set one before every step."""
        known = dict(enumerate(jax.tree.leaves(latest)))
        new = [at for at, one in enumerate(arrays) if one is not known.get(at)]
        small = [new[at] for at in replay_limits.small_state([arrays[at].nbytes for at in new])]
        copies = self._copies([arrays[at] for at in small], self._arrays.has_devices)
        return dict(zip(small, copies, strict=True))

    def _copies(self, arrays: Sequence[Any], on_device: bool) -> list[tuple[Any, Any]]:
        if not on_device:
            return _on_host(arrays)
        is_on_one = [len(own) for own in {frozenset(one.devices()) for one in arrays}] == [1]
        copies = _packed(arrays) if is_on_one else self._arrays.copies(arrays)
        return [(copy, one.sharding) for copy, one in zip(copies, arrays, strict=True)]


def _lasting(data: Any) -> Any:
    """A loader may fill the same NumPy array again."""
    if not any(isinstance(one, np.ndarray) for one in jax.tree.leaves(data)):
        return data
    return jax.tree.map(lambda one: one.copy() if isinstance(one, np.ndarray) else one, data)


class _Packed(NamedTuple):
    """A small array, within a vector of all those of its type."""

    vector: Any
    start: int
    shape: Sequence[int]

    def copy(self) -> Any:
        """By way of the host, which takes no compiling."""
        own = np.asarray(self.vector)[self.start : self.start + math.prod(self.shape)]
        return own.reshape(self.shape).copy()


def _packed(arrays: Sequence[Any]) -> list[Any]:
    """Copies. Most variables are small, and a host takes long for each array that it makes."""
    small: dict[Any, list[int]] = defaultdict(list)
    shapes, large = [one.shape for one in arrays], list[int]()
    for at, shape in enumerate(shapes):
        (small[arrays[at].dtype] if is_small(shape) else large).append(at)
    copies, vectors = _copy_and_join(
        [arrays[at] for at in large], [[arrays[at] for at in own] for own in small.values()]
    )
    found: dict[int, Any] = dict(zip(large, copies, strict=True))
    for own, vector in zip(small.values(), vectors, strict=True):
        starts = accumulate((math.prod(shapes[at]) for at in own), initial=0)
        found |= {at: _Packed(vector, x, shapes[at]) for at, x in zip(own, starts, strict=False)}
    return [found[at] for at in range(len(arrays))]


@jax.jit
def _copy_and_join(arrays: Sequence[Any], groups: Sequence[Sequence[Any]]) -> Any:
    return copy_of((arrays, list(map(vector_of, groups))))


def _on_host(arrays: Sequence[Any]) -> list[tuple[Any, Any]]:
    for one in arrays:
        one.copy_to_host_async()
    return [(np.array(one) if is_local(one) else _OwnShards(one), one.sharding) for one in arrays]


class _OwnShards:
    """What this process holds of an array, on the host."""

    def __init__(self, array: Any) -> None:
        shards = {repr(one.index): one.data for one in array.addressable_shards}
        self._parts = {index: np.array(data) for index, data in shards.items()}
        self._shape = array.shape

    def placed(self, sharding: Any) -> Any:
        return jax.make_array_from_callback(self._shape, sharding, self._copy_of)

    def _copy_of(self, index: Any) -> Any:
        return self._parts[repr(index)].copy()


def _placed(array: Any, sharding: Any) -> Any:
    """A copy, since the step takes over its memory. Naming one device would compile it anew."""
    if isinstance(array, _OwnShards):
        return array.placed(sharding)
    return jax.device_put(array.copy(), sharding if len(sharding.device_set) > 1 else None)
