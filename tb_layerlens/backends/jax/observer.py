"""The core's `Observer` for JAX's steps, which take the state and give a new one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax

from tb_layerlens.backends.jax.arrays import JaxArrays, copy_of
from tb_layerlens.backends.jax.executions import Execution, batch_at
from tb_layerlens.backends.jax.history import JaxHistory
from tb_layerlens.backends.jax.jitting import Jitting, as_in_fit
from tb_layerlens.backends.jax.processes import processes
from tb_layerlens.backends.jax.twins import Look, Step, Twin, checked_twins
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.dense.observer import DenseObserver, Late, Seen, unseen
from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.keras.stale_traces import DifferentTraceError
from tb_layerlens.backends.keras.tree import variables_within
from tb_layerlens.capture.device.shortage import (
    CannotRunError,
    MadeRoomError,
    NoExamplesError,
    TooLargeError,
)
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import cause_of
from tb_layerlens.records.sharing import Sharing

T = TypeVar("T")

_MOST_TRIES = 4


class JaxObserver(DenseObserver):
    """`step` is the Python function; `groups` gives the variables of each part of its state."""

    def __init__(
        self,
        settings: Settings,
        step: Step,
        groups: Callable[[], Sequence[Any]],
        is_jitted: bool,
        jitting: Callable[[Any, Any], Jitting] = as_in_fit,
    ) -> None:
        super().__init__(settings, JaxArrays(self.value_of))
        everyone = processes()
        self.worker, self.workers = everyone.index(jax.process_index()), len(everyone)
        self.sharing = Sharing(is_mirrored=self.workers > 1)
        self._step, self._groups, self._is_jitted = step, groups, is_jitted
        self._jitting = jitting
        model = settings.names.model
        self._kept = JaxHistory(model, is_jitted, self.arrays, self._run_again, self._end_replay)
        self.history = self._kept
        self._own: Step = step
        self._places: dict[int, tuple[int, int]] = {}
        self._sizes: list[int] = []
        self._state: Any = None
        """The training's, while a step is being dealt with."""
        self._is_held = False
        self._met: set[int] = set()
        self._latest: Any = None
        self._twins: dict[object, Twin] = {}
        self._executions: dict[object, Execution | None] = {}
        self._failed: dict[object, tuple[Exception, int]] = {}

    def hold(self, state: Any) -> None:
        """Takes the state before a step, and None once the session has dealt with that step."""
        if state is not None and not self._places:
            self._find_places()
        self._state, self._is_held = state, state is not None

    def forget_places(self) -> None:
        """Before a step whose state has other groups."""
        self._places = {}

    def value_of(self, variable: Any) -> Any:
        """Between the steps of an epoch, Keras' variables are empty or out of date."""
        state, value = self._state, private.value_of(variable)
        if state is None and (value is None or value.is_deleted()):
            state = self._latest
        return value if state is None else self._value_in(state, variable)

    def send_for(self, tensor: Any) -> Callable[[], float]:
        own = copy_of(tensor)  # The next step may take over the original's memory.
        own.copy_to_host_async()
        return lambda: self.total(own)

    def run(self, own: Step, state: Any, data: Any) -> tuple[Any, Any]:
        """`own` is the user's function for one step."""
        self._own = own
        self._keep(state, data)
        logs, self._latest, self._observed = self._observe(state, data, self._is_logged, False)
        self._kept.check_python_state()
        return logs, self._latest

    def run_several(self, own: Step, own_loop: Step, state: Any, stacked: Any) -> tuple[Any, Any]:
        """Unlogged steps in one execution. Of `own_loop`, the user's, only the mean loss shows."""
        self._own = own
        if execution := self._execution(state, stacked, is_stacked=True):
            self._keep(state, stacked, is_stacked=True)
            logs, self._state, numbers = self._giving_way(execution, state, stacked, ObservedStep())
            self._observed = execution.observed(numbers, stacked, self.arrays)
        else:
            totals = self.loss_totals()
            logs, self._state = self._giving_way(own_loop, state, stacked, ObservedStep())
            self._observed = self._complete(ObservedStep(), unseen("", False), (), logs, totals)
        self._latest = self._state
        return logs, self._latest

    def _find_places(self) -> None:
        groups = self._groups()
        self._places = {id(v): (k, at) for k, own in enumerate(groups) for at, v in enumerate(own)}
        self._sizes = list(map(len, groups))

    def _value_in(self, state: Any, variable: Any) -> Any:
        place = self._places.get(id(variable))
        return state[place[0]][place[1]] if place else private.value_of(variable)

    def _keep(self, state: Any, data: Any, is_stacked: bool = False) -> None:
        try:
            self._kept.add(state, data, self._latest, is_stacked)
        except Exception as error:
            self._kept.give_up("LayerLens had failed shortly before")
            self._report(error)

    def _execution(self, state: Any, data: Any, is_stacked: bool) -> Execution | None:
        if (key := (_kind_of(data), is_stacked)) not in self._executions:
            self._executions[key], model = None, self.settings.names.model
            try:
                batch = batch_at(data, 0) if is_stacked else data
                twin = self._twin(state, batch, logged=False, thoroughly=False)
                if isinstance(twin, Twin):
                    execution = Execution(twin, model, self.optimizers, self._value_in, is_stacked)
                    execution.try_out(state, data)
                    self._executions[key] = execution
            except Exception as error:
                self._report(error)
        return self._executions[key]

    def _run_again(
        self, state: Any, data: Any, logged: bool, thoroughly: bool
    ) -> tuple[Any, ObservedStep]:
        _, state, observed = self._observe(state, data, logged, thoroughly, is_again=True)
        if isinstance(observed, Exception):
            raise observed
        observed.read_numbers(self.arrays.to_numpy)
        return state, observed

    def _end_replay(self) -> None:
        self._state = self._latest if self._is_held else None

    def _observe(
        self, state: Any, data: Any, logged: bool, thoroughly: bool, is_again: bool = False
    ) -> tuple[Any, Any, ObservedStep | Exception]:
        """The step's result, and what was seen or why nothing was."""
        self._state, twin, totals = state, None, None
        if self._is_jitted and not logged and (execution := self._execution(state, data, False)):
            room = None if is_again else ObservedStep()
            logs, self._state, numbers = self._giving_way(execution, state, data, room)
            return logs, self._state, execution.observed(numbers, data, self.arrays)
        try:
            found = self._twin(state, data, logged, thoroughly) if self._is_jitted else None
            if isinstance(found, Twin):
                self._take_note_of(found.seen)
            observed = self._before(logged, is_again, all_weights=thoroughly)
            if isinstance(found, Exception):
                why = cause_of(found)
                self._keep_from_own(observed)
            elif not (twin := found):
                look = self._look(logged, thoroughly)._replace(step=self._own)
            is_training = not (self.settings.is_validation or self.settings.is_probe)
            if is_training and not (twin and twin.has_loss):
                totals = self.loss_totals()
        except Exception as error:
            logs, self._state = self._own(state, data)
            return logs, self._state, error
        see: Callable[[], Seen]
        if twin:
            if logged and not is_again:
                logs, self._state, seen, own = self._run_with_care(twin, state, data, observed)
                totals = own or totals
            else:
                room = None if is_again else observed
                logs, self._state, seen = self._giving_way(twin, state, data, room)
            see = lambda: seen  # noqa: E731
        elif self._is_jitted:
            logs, self._state = self._giving_way(self._own, state, data, observed)
            see = lambda: unseen(why, logged)  # noqa: E731
        else:
            (logs, self._state), see = look.run(state, data, is_twin=False, is_again=is_again)
        try:
            seen = see()
            if not twin:
                self._take_note_of(seen)
                if self._places and list(map(len, self._state)) != self._sizes:
                    self._find_places()
                    self._kept.lacks_state = True
            return logs, self._state, self._complete(observed, seen, data, logs, totals)
        except Exception as error:
            return logs, self._state, error

    def _take_note_of(self, seen: Seen) -> None:
        """The step may call further layers, and leave the model's optimizer idle."""
        self.optimizers = seen.optimizers or self.optimizers
        for layer in seen.layers:
            if id(layer) not in self._met and variables_within(layer):
                self._met.add(id(layer))
                self.add_model(layer)

    def _giving_way(
        self, step: Callable[[Any, Any], T], state: Any, data: Any, observed: ObservedStep | None
    ) -> T:
        """Runs the user's computation. If what we keep leaves it no room, that goes."""
        try:
            return step(state, data)
        except Exception as error:
            if not (observed and self.arrays.is_out_of_memory(error)) or _is_lost(state):
                raise
        self._make_room(observed)
        result = step(state, data)  # If this raises too, the error was the step's own.
        self._report(MadeRoomError())
        return result

    def _run_with_care(
        self, twin: Twin, state: Any, data: Any, observed: ObservedStep
    ) -> tuple[Any, Any, Seen, Late | None]:
        """A first run shows whether the twin compiles and fits. A later one must fit beforehand."""
        undo = self._kept.undoing(state) if twin.takes_state and not twin.has_run else None
        found: Any = None
        failure: Exception | None = None
        try:
            if undo or twin.fits(state, data):
                found = twin(state, data)
                if not twin.has_run:
                    jax.block_until_ready(found[:2])
                twin.has_run = True
                return found[0], found[1], found[2], None
        except Exception as error:
            is_full = self.arrays.is_out_of_memory(error)
            if (twin.has_run and not is_full) or (_is_lost(state) and not undo):
                raise
            failure = None if is_full else CannotRunError(error)
        del found
        if not failure:
            self._make_room(observed)
            failure = self._do_with_less(data) if twin.is_on_device else TooLargeError()
        self._state = state = undo() if undo and _is_lost(state) else state
        key = next(key for key, one in self._twins.items() if one is twin)
        del self._twins[key]
        if not isinstance(failure, NoExamplesError):
            self._failed[key] = failure, _MOST_TRIES
        self._keep_from_own(observed)
        totals = self.loss_totals()
        logs, self._state = self._own(state, data)  # If this raises too, the error was its own.
        self._report(failure)
        return logs, self._state, unseen(cause_of(failure), True), totals

    def _keep_from_own(self, observed: ObservedStep) -> None:
        """The user's own function takes over the memory of the weights, even on the host."""
        if not self.arrays.has_devices:
            observed.weights_before = copy_of(observed.weights_before)

    def _look(self, logged: bool, thoroughly: bool) -> Look:
        settings, arrays = self.settings, self.arrays
        if not (arrays.has_devices and any(map(arrays.device_of, jax.tree.leaves(self._state)))):
            settings = replace(settings, on_device=False)
        if thoroughly:
            settings = replace(settings, layers=None, traces_nan=True)
        return Look(
            self._step, [v for own in self._groups() for v in own], settings, arrays, logged
        )

    def _twin(self, state: Any, data: Any, logged: bool, thoroughly: bool) -> Twin | Exception:
        batch = _kind_of(data)
        key = batch, logged, logged and thoroughly
        if key in self._twins:
            return self._twins[key]
        error, tries = self._failed.get(key, (Exception(), 0))
        if tries < _MOST_TRIES:
            try:
                look = self._look(logged, thoroughly)._replace(jitting=self._jitting(state, data))
                twin, light = checked_twins(look, self._own, state, data)
            except Exception as new:
                if sum(map(len, self._groups())) > len(jax.tree.leaves(state)):
                    return LayerLensError("the step built variables, as some metrics do at first")
                error, tries = (
                    new,
                    _MOST_TRIES if isinstance(new, DifferentTraceError) else tries + 1,
                )
                self._failed[key] = error.with_traceback(None), tries
            else:
                self._twins.setdefault((batch, False, False), light)
                if light.program.effects:
                    self._kept.forbid("the step has a side effect that must not happen twice")
                return self._twins.setdefault(key, twin)
        self._report(error)
        return error


def _kind_of(data: Any) -> tuple[object, ...]:
    arrays, tree = jax.tree.flatten(data)
    return (tree, *((x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in arrays))


def _is_lost(state: Any) -> bool:
    """Whether a step has taken over its memory."""
    return any(one.is_deleted() for one in jax.tree.leaves(state))
