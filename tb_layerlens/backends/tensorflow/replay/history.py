"""What it takes to run recent steps again: the variables once, and the batches since."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.backends.tensorflow import arrays, private
from tb_layerlens.backends.tensorflow.arrays import ARRAYS
from tb_layerlens.backends.tensorflow.replay import state
from tb_layerlens.backends.tensorflow.replay.state import Handle, State
from tb_layerlens.backends.tensorflow.tracing.traces import Trace
from tb_layerlens.backends.tensorflow.tracing.twins import Invocation
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import Steps

# Stateful ops whose only effects are on variables, and so can be undone.
_UNDOABLE_PREFIXES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "Cudnn")
_UNDOABLE = frozenset(
    {
        *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "ResourceStridedSliceAssign"),
        *("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead", "RngReadAndSkip"),
        *("If", "While", "Case", "StatefulPartitionedCall", "Assert", "CheckNumerics"),
        *("LookupTableFindV2", "LookupTableSizeV2"),
    }
)
_CALLS_PYTHON = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
_NO_MEMORY = "the device ran out of memory"


@dataclass(frozen=True)
class _Variables:
    all: list[Handle]
    small: list[Handle]
    """Those that are kept anew after an epoch."""
    settings: list[Handle]
    """The scalars that the step only reads."""
    batch_bytes: int | None
    """The size of a batch, if the trace takes only one size."""
    state_bytes: int
    small_bytes: int


class _Kept(NamedTuple):
    call: Invocation
    settings: State
    """The variables that Python may have set before it, such as the rate."""
    steps: int = 1
    call_at: Callable[[int], Invocation] | None = None
    """For an execution of several steps like `call`, the one that each amounts to."""


class TracedHistory:
    """The `History` of a traced step. `observe` runs one call again: logged, and thoroughly."""

    def __init__(self, observe: Callable[[Invocation, bool, bool], ObservedStep]) -> None:
        self.is_new_epoch = self.is_short_of_memory = self._has_seen_a_step = False
        self.steps_per_execution = 1
        self._observe, self._largest_batch = observe, 0
        self._variables: dict[Trace, _Variables | str] = {}
        self.give_up("the watch is off")

    def restart(self) -> None:
        self.give_up("")

    def restart_later(self) -> None:
        """It never holds a second copy of the variables."""

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.is_full, self.steps, self._bytes = obstacle, False, 0, 0
        self._checkpoint: State = []
        self._is_on_device = False
        self._calls: list[_Kept] = []
        self._saved: set[Trace] = set()

    @property
    def holds_device_memory(self) -> bool:
        kept = (one.call_at or _is_on_a_device(one.call) for one in self._calls[:-1])
        return self._is_on_device or (ARRAYS.has_devices and any(kept))

    def make_room(self) -> None:
        """From now on it keeps no batch that lies on a device."""
        self.is_short_of_memory = True
        self.give_up(_NO_MEMORY)

    def add_execution(self, call: Invocation) -> bool:
        """Before steps like `call` run in one loop. Gives whether that is to keep its batches."""
        if self.obstacle:
            return False
        # A loop that runs out of memory cannot be run again, so there must be room to spare.
        if ARRAYS.has_devices and (
            self.is_short_of_memory or not replay_limits.has_spare_room(ARRAYS.memory())
        ):
            self.give_up("the device had no room to keep the batches")
        self.add(call, self.steps_per_execution)
        return not self.obstacle

    def end_execution(self, steps: int, call_at: Callable[[int], Invocation]) -> None:
        self._calls[-1] = self._calls[-1]._replace(steps=steps, call_at=call_at)
        self.steps += steps - 1

    def add(self, call: Invocation, batches: int = 1) -> None:
        """Call it before the step runs."""
        if self.obstacle:
            return None
        if self.is_short_of_memory and _is_on_a_device(call):
            return self.give_up(_NO_MEMORY)
        variables = self._variables.get(call.trace)
        if variables is None:
            variables = self._variables[call.trace] = _obstacle(call.trace) or _variables_of(call)
        if isinstance(variables, str):
            return self.give_up(variables)
        size = variables.batch_bytes or sum(map(private.size_in_bytes, call.inputs))
        self._largest_batch = max(self._largest_batch, size)
        size = size if batches == 1 else batches * self._largest_batch
        if obstacle := replay_limits.batch_obstacle(size, variables.state_bytes):
            return self.give_up(obstacle)
        if call.trace not in self._saved:
            self._saved.add(call.trace)
            known = {id(handle.resource) for handle, _ in self._checkpoint}
            stays = self._may_stay_on_device(variables.state_bytes)
            self._checkpoint += state.save(
                (one for one in variables.all if id(one.resource) not in known), stays
            )
            self._is_on_device |= stays
            self._has_seen_a_step = True
        patched = variables.settings
        if self.is_new_epoch and self._calls:
            patched, self._bytes = variables.small, self._bytes + variables.small_bytes
        self._calls.append(_Kept(call, [(one, one.read()) for one in patched]))
        self.is_new_epoch, self.steps, self._bytes = False, self.steps + 1, self._bytes + size
        if self.steps_per_execution > 1:
            execution = self.steps_per_execution * self._largest_batch
            size = replay_limits.next_bytes(size, execution, variables.state_bytes)
        self.is_full = replay_limits.is_full(self._bytes, size)
        return None

    def state_before(self, call: Invocation) -> State | None:
        """What undoes a call that is about to run. None if that would break the cap."""
        if len(self._calls) == 1 and self._calls[0].call is call and not self._is_on_device:
            return self._checkpoint
        handles = state.handles_among([*call.inputs, *call.captures])
        kept = sum(private.size_in_bytes(value) for _, value in self._checkpoint)
        if replay_limits.state_obstacle(kept + state.size_in_bytes(handles)):
            return None
        return state.save(handles)

    def setting(self, resource: Any) -> Any:
        """What a variable held before the latest step, if that was kept."""
        settings = self._calls[-1].settings if self._calls else ()
        return next((value for handle, value in settings if handle.resource is resource), None)

    def replay(self, log_from: int, thoroughly: bool = False) -> Steps:
        now = state.save(handle for handle, _ in self._checkpoint)
        try:
            state.restore(self._checkpoint)
            indexes = itertools.count()
            for call, settings, steps, call_at in self._calls:
                state.restore(settings)
                for own in map(call_at, range(steps)) if call_at else [call]:
                    yield self._observe(own, next(indexes) >= log_from, thoroughly)
        finally:
            state.restore(now)

    def _may_stay_on_device(self, state_bytes: int) -> bool:
        if not (self._has_seen_a_step and ARRAYS.has_devices) or self.is_short_of_memory:
            return False
        return replay_limits.may_stay_on_device(state_bytes, ARRAYS.memory())


def _is_on_a_device(call: Invocation) -> bool:
    return any(map(arrays.device_of, call.inputs))


def _obstacle(trace: Trace) -> str:
    if trace.is_noisy:
        return "the step draws from tf.random, which would give other numbers in a replay"
    for op_type in trace.op_types:
        if op_type.startswith("Iterator"):
            return "the step draws its own batches, which are gone"
        undoable = op_type in _UNDOABLE or op_type.startswith(_UNDOABLE_PREFIXES)
        if op_type in _CALLS_PYTHON or (private.is_stateful(op_type) and not undoable):
            return f"the step has a side effect ({op_type}) that must not happen twice"
    return ""


def _variables_of(call: Invocation) -> _Variables | str:
    if any(tensor.dtype == tf.resource for tensor in call.inputs):
        return "the step takes variables as arguments"
    handles = state.handles_among(call.captures)
    values = [handle.read() for handle in handles]
    sizes = list(map(private.size_in_bytes, values))
    if obstacle := replay_limits.state_obstacle(sum(sizes)):
        return obstacle
    scalars = [h for h, value in zip(handles, values, strict=True) if math.prod(value.shape) == 1]
    placeholders = {id(outer): inner for outer, inner in call.trace.concrete.graph.captures}
    settings = [h for h in scalars if not _is_assigned(placeholders.get(id(h.resource)))]
    places = replay_limits.small_state(sizes)
    small, small_bytes = [handles[at] for at in places], sum(sizes[at] for at in places)
    return _Variables(handles, small, settings, _batch_bytes(call), sum(sizes), small_bytes)


def _batch_bytes(call: Invocation) -> int | None:
    placeholders = call.trace.concrete.graph.inputs[: len(call.inputs)]
    is_fixed = all(one.shape.is_fully_defined() and one.dtype != tf.string for one in placeholders)
    return sum(map(private.size_in_bytes, call.inputs)) if is_fixed else None


def _is_assigned(placeholder: Any) -> bool:
    consumers = placeholder.consumers() if placeholder is not None else ()
    return any(op.type.startswith(("Assign", "ResourceApply")) for op in consumers)
