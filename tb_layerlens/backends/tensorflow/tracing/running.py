"""The running of traced functions: as their twin where there is one, and else untouched."""

import contextlib
import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.keras.stale_traces import DifferentTraceError
from tb_layerlens.backends.tensorflow import arrays, fusing, private
from tb_layerlens.backends.tensorflow.replay import state
from tb_layerlens.backends.tensorflow.tracing.twins import (
    Invocation,
    Shapes,
    Twin,
    trace_twin,
)
from tb_layerlens.capture.device.shortage import (
    CannotRunError,
    NoExamplesError,
    NotUndoneError,
    TooLargeError,
    examples_take_much,
)

# What our own part of a twin can raise without XLA: a kernel is missing or fails, or lacks memory.
_OUR_OP_ERRORS: tuple[Any, ...] = (
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
    tf.errors.ResourceExhaustedError,
)
_NO_KERNEL = re.compile("No OpKernel was registered|Cannot assign a device")
"""These come as an invalid argument, like the errors that a user's data causes."""
_MOST_TRIES = 4
_RUNS_BEFORE_COMPILING = 32
"""Their launches have by then taken about as long as another twin and its kernels do."""


class _Failed(NamedTuple):
    error: Exception
    tries: int


class TwinRunner:
    """The twins for one set of settings. `report` hears why a function has none."""

    def __init__(self, settings: Settings, report: Callable[[Exception], None]) -> None:
        self._settings = settings
        self._report = report
        self.wants_examples = True
        """Whether the next logged step may get a snapshot."""

    def twin_of(self, call: Invocation) -> Twin | None:
        twins, key = call.trace.twins, self._key(call)
        known = twins.get(key, _NOT_TRIED)
        if isinstance(known, _Failed) and known.tries < _MOST_TRIES:
            try:
                twins[key] = trace_twin(call, self._settings_for(call))
            except Exception as error:
                self._fail(call, error, known.tries + 1)
        if isinstance(known := twins[key], _Failed):
            self._report(known.error)
            return None
        twin: Twin | None = known
        if twin and twin.too_large and _covers(_shapes(call), twin.too_large):
            self._report(TooLargeError())
            return None
        if twin and (refusal := twin.refused.get(_shapes(call))):
            self._report(refusal)
            return None
        return twin and (self._faster(twin, call) or twin)

    def run(
        self,
        twin: Twin,
        call: Invocation,
        is_logged: bool,
        state_before: Callable[[Invocation], state.State | None],
        make_room: Callable[[], None],
    ) -> tuple[Any, Twin | None, list[Any]]:
        """The result, the twin that really ran, and its tensors.

        Only running it shows whether a twin can run, and has room for a batch larger than all
        before. If not, the step is undone and done again.
        """
        twin.switch(is_logged, is_logged and self.wants_examples)
        shapes, ours = _shapes(call), _OUR_OP_ERRORS if not twin.has_run else _OUR_OP_ERRORS[-1:]
        is_new = not any(_covers(own, shapes) for own in twin.largest)
        kept = state_before(call) if is_new and (is_logged or not twin.has_run) else None
        if private.is_xla(call.function) and shapes not in twin.logged_runs:
            ours = (tf.errors.OpError,)  # It compiles now, and may fail in any way.
        try:
            result, tensors = twin.run(call)
        except tf.errors.OpError as error:
            if not isinstance(error, ours) and (
                twin.has_run or not _NO_KERNEL.search(error.message)
            ):
                raise
            failure: Exception = error.with_traceback(None)
        else:
            twin.logged_runs[shapes] += is_logged
            if is_new and is_logged:
                twin.largest = [shapes, *(s for s in twin.largest if not _covers(shapes, s))]
            return result, twin, tensors
        state.restore(kept or [])
        if twin.is_faster:  # Compiled, the kernel can take more memory.
            slower = call.trace.twins[self._key(call)]
            slower.faster[shapes] = None
            if kept is not None:
                return self.run(slower, call, is_logged, state_before, make_room)
        key = self._key(call)
        marks = self._settings, call.trace.twins[key], twin.too_large, dict(twin.refused)
        try:
            return self._run_with_less(twin, call, is_logged, kept, failure, make_room)
        except Exception:  # The error was the step's own, so the twin is not to blame.
            self._settings, call.trace.twins[key], twin.too_large, twin.refused = marks
            raise

    def _run_with_less(
        self,
        twin: Twin,
        call: Invocation,
        is_logged: bool,
        kept: state.State | None,
        failure: Exception,
        make_room: Callable[[], None],
    ) -> tuple[Any, Twin | None, list[Any]]:
        shapes, is_xla = _shapes(call), private.is_xla(call.function)
        is_out_of_memory = arrays.ARRAYS.is_out_of_memory(failure)
        if is_out_of_memory:
            make_room()
        may_shrink = (
            is_out_of_memory and not call.trace.is_noisy and self._settings_for(call).on_device
        )
        may_watch_less = twin.watches and kept is not None and not twin.largest
        may_suit_others = not call.trace.is_noisy and (
            twin.largest or (is_xla and not (is_out_of_memory or may_watch_less))
        )
        if may_shrink and examples_take_much(self._settings.examples, shapes):
            self._settings, failure = replace(self._settings, examples=0), NoExamplesError()
        elif may_suit_others and is_out_of_memory:
            twin.too_large, failure = shapes, TooLargeError()
        elif may_suit_others:
            twin.refused[shapes] = failure = CannotRunError(failure)
        else:
            self._fail(call, failure, _MOST_TRIES)
            if may_watch_less:
                modest = TwinRunner(replace(self._settings, watches=False), lambda _: None)
                call.trace.twins[self._key(call)] = _NOT_TRIED
                if other := modest.twin_of(call):
                    return self.run(other, call, is_logged, lambda _: kept, make_room)
        result = call.run_untouched()
        self._report(failure)
        if kept is None and is_out_of_memory:
            self._report(NotUndoneError())
        return result, None, []

    def _faster(self, twin: Twin, call: Invocation) -> Twin | None:
        """A noisy trace must keep its one twin."""
        shapes = _shapes(call)
        is_due = twin.logged_runs[shapes] >= _RUNS_BEFORE_COMPILING
        if is_due and not twin.faster and not call.trace.is_noisy:
            twin.faster[shapes], rows = None, next((one[0] for one in shapes if one), 0)
            settings = replace(self._settings, watches=twin.watches, compiled_rows=rows)
            with contextlib.suppress(Exception):  # The slower twin gives the same.
                if fusing.prepare(twin.outlined.forms, rows):
                    twin.faster[shapes] = trace_twin(call, settings)
        return twin.faster.get(shapes)

    def _settings_for(self, call: Invocation) -> Settings:
        if self._settings.on_device and not arrays.runs_on_device([*call.inputs, *call.captures]):
            return replace(self._settings, on_device=False)
        return self._settings

    def _fail(self, call: Invocation, error: Exception, tries: int) -> None:
        """A noisy step that has once run untouched must go on so, or its noise would start over."""
        is_final = isinstance(error, DifferentTraceError) or call.trace.is_noisy
        failed = _Failed(error.with_traceback(None), _MOST_TRIES if is_final else tries)
        call.trace.twins[self._key(call)] = failed

    def _key(self, call: Invocation) -> object:
        """A trace with random ops has one twin for good, since each has streams of its own."""
        if call.trace.is_noisy:
            return "noisy"
        # One trace serves all variables of a shape that are passed to it, but an outline names one.
        variables = tuple(private.tensor_id(one) for one in call.inputs if one.dtype == tf.resource)
        settings = self._settings
        examples = settings.examples, settings.snapshot_bytes if settings.on_device else None
        options = (settings.layers, examples, settings.on_device, settings.traces_nan)
        return (id(settings.names.model), variables, options)


def _shapes(call: Invocation) -> Shapes:
    return tuple(tuple(one.shape) for one in call.inputs)


def _covers(shapes: Shapes, others: Shapes) -> bool:
    """Whether no axis of the others is longer."""
    return all(
        len(shape) == len(other) and all(map(operator.ge, shape, other))
        for shape, other in zip(shapes, others, strict=True)
    )


_NOT_TRIED = _Failed(Exception(), 0)
