"""Runs a step, logged or not, and hands back what was seen."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tensorflow as tf

from tb_layerlens.capture import hooks, private_tf, readings, state, twins
from tb_layerlens.capture.before import Before, Found
from tb_layerlens.capture.eager_ops import EagerOp, EagerOps
from tb_layerlens.capture.lineage import find_flows
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.plan import Plan
from tb_layerlens.capture.planning import make_plan
from tb_layerlens.capture.recording import Listener, Original, Recording, Settings
from tb_layerlens.capture.traces import Trace
from tb_layerlens.capture.twins import Invocation, Twin
from tb_layerlens.options import Options

T = TypeVar("T")

# What our own part of a twin can raise: a missing kernel or too little memory.
_OUR_OP_ERRORS: tuple[Any, ...] = (
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.ResourceExhaustedError,
)


@dataclass(frozen=True)
class Capture:
    """One run of a step. The variables must not change before it is measured."""

    plan: Plan
    payload: Sequence[Any]
    before: Before
    eager_ops: Sequence[EagerOp] = ()


class Observer:
    """Failures of its own never reach the step: they are left in `failure`."""

    def __init__(self, model: Any, options: Options) -> None:
        self.names = Names(model)
        self.settings = Settings(
            self.names, options.layers, options.examples, readings.has_accelerator()
        )
        self.failure: Exception | None = None
        self.new_traces: list[tuple[Trace, str, int]] = []
        """Each with its function's name, and which of that function's traces it is."""
        self.draws_noise = False
        self.before_call: Callable[[Invocation], None] = lambda _: None
        self._traces: set[Trace] = set()
        self._unwanted: set[int] = set()
        self._found = Found()
        self._function_hooks = hooks.Installed(private_tf.FUNCTION_TARGETS)

    def leave_out(self, variables: set[int]) -> None:
        """Takes the ids of those that are not logged."""
        if variables != self._unwanted:
            self._unwanted, self._found = variables, Found()

    def run_unlogged(self, step: Callable[[], T]) -> T:
        with self._function_hooks:
            return hooks.heard_by(self, step)

    def function_call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The one hook of an unlogged step."""
        if not tf.executing_eagerly():
            return original(function, *args, **kwargs)
        return twins.intercept(original, function, args, kwargs, self._call_unlogged)

    def run_logged(
        self,
        step: Callable[[], T],
        is_traced: bool,
        arguments: Sequence[tuple[str, Any]] = (),
        settings: Settings | None = None,
    ) -> tuple[T, Capture | None]:
        """`is_traced` says that the step does all its work in one `tf.function`."""
        before, eager_ops = Before(self._unwanted), EagerOps()
        run_function = functools.partial(self._call_logged, before)
        if settings and settings.is_probe:
            run_function = twins.run_nested  # type: ignore[assignment]
        recording = Recording(settings or self.settings, run_function, before.note)
        with contextlib.ExitStack() as scope:
            with recording.own_work():
                if is_traced:
                    before.begin_with(self._found)
                before.note(self.names.model)
            try:
                scope.enter_context(recording.active(only_functions=is_traced))
                if not is_traced:
                    scope.enter_context(private_tf.eager_ops_reported(eager_ops.report))
            except Exception as error:
                recording.failure = error
            result = step()
        capture = None
        with recording.own_work():
            if not recording.failure:
                flows = functools.partial(find_flows, arguments=arguments, eager_ops=eager_ops.ops)
                capture = Capture(*make_plan(recording, flows), before, eager_ops.ops)
        self.failure = self.failure or recording.failure
        return result, capture

    def _call_unlogged(self, call: Invocation) -> Any:
        twin = self._prepare(call, is_logged=False)
        return call.run_untouched() if twin is None else self._run_twin(twin, call, False)[0]

    def _call_logged(
        self,
        before: Before,
        listener: Listener,
        original: Original,
        function: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        def run(call: Invocation) -> Any:
            twin = self._prepare(call, is_logged=True)
            if twin is None:
                return call.run_untouched()
            with listener.recording.own_work():
                before.note_plan(twin.plan)
            result, ran, payload = self._run_twin(twin, call, True)
            if ran:
                with listener.recording.own_work():
                    listener.note_nested(ran.plan, call.inputs, result, payload)
            return result

        return twins.intercept(original, function, args, kwargs, run)

    def _prepare(self, call: Invocation, is_logged: bool) -> Twin | None:
        """The twin to run, if any. With random ops it runs on every step: see `twins.twin_key`."""
        try:
            if call.trace not in self._traces:
                self._traces.add(call.trace)
                traces = private_tf.traces_of(call.function)
                index = next(at for at, one in enumerate(traces) if one is call.trace.concrete)
                self.new_traces.append((call.trace, call.function.__name__, index))
                self.draws_noise |= bool(call.trace.random_ops)
            self.before_call(call)
            if is_logged or call.trace.random_ops:
                return twins.twin_of(call, self.settings)
        except Exception as error:
            self.failure = self.failure or error
        return None

    def _run_twin(
        self, twin: Twin, call: Invocation, is_logged: bool
    ) -> tuple[Any, Twin | None, list[Any]]:
        twin.measure(is_logged)
        if twin.has_run:
            result, payload = twin.run(call)
            return result, twin, payload
        # Only running it shows whether a twin can run. If not, the step is undone and done again.
        kept = state.save(state.handles_among([*call.inputs, *call.captures]))
        ours = _OUR_OP_ERRORS
        if private_tf.is_xla(call.function):
            ours = (*ours, tf.errors.InvalidArgumentError)
        try:
            result, payload = twin.run(call)
            return result, twin, payload
        except ours as error:
            failure = error
        state.restore(kept)
        key = twins.twin_key(call, self.settings)
        call.trace.twins[key] = None
        if twin.watches:
            with contextlib.suppress(Exception):
                call.trace.twins[key] = twins.trace_twin(
                    call, replace(self.settings, watches=False)
                )
        if modest := call.trace.twins[key]:
            return self._run_twin(modest, call, is_logged)
        result = call.run_untouched()  # If this raises too, the error was the step's own.
        self.failure = self.failure or failure
        return result, None, []
