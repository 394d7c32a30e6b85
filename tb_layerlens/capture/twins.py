"""Runs a twin in place of a traced function: the same ops, giving out the payload as well.

The user's function is always traced first and untouched. Its twin is traced for exactly the same
argument types, since other shapes can make the graph optimizer round differently.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.capture import hooks, private_tf
from tb_layerlens.capture.isolation import isolate
from tb_layerlens.capture.lineage import find_flows
from tb_layerlens.capture.plan import Plan
from tb_layerlens.capture.planning import make_plan
from tb_layerlens.capture.recording import Listener, Original, Recording, Settings
from tb_layerlens.capture.traces import Trace, draws_noise
from tb_layerlens.errors import LayerLensError


class Invocation(NamedTuple):
    """One call of a `tf.function`, once TensorFlow has chosen the trace for it."""

    function: Any
    args: Any
    kwargs: Any
    trace: Trace
    inputs: Sequence[Any]
    captures: Sequence[Any]

    def run_untouched(self) -> Any:
        return private_tf.call_trace(self.trace.concrete, self.inputs, self.captures)


@dataclass(eq=False)
class Twin:
    concrete: Any
    plan: Plan
    watches: bool
    has_run: bool = False
    is_measuring: bool = False

    def run(self, call: Invocation) -> tuple[Any, list[Any]]:
        captures = private_tf.captures_like(self.concrete, call.trace.concrete, call.captures)
        result, payload = private_tf.call_trace(self.concrete, call.inputs, captures)
        self.has_run = True
        return result, list(payload)

    def measure(self, on: bool) -> None:
        if on != self.is_measuring:
            self.is_measuring = on
            for switch in self.plan.switches:
                switch.assign(on)


class _Dispatch:
    """Lets TensorFlow pick or make the trace, and takes over when it is about to run."""

    def __init__(self, function: Any, args: Any, kwargs: Any, run: Callable[[Invocation], Any]):
        self._call = (function, args, kwargs)
        self._run = run

    def concrete_call(
        self, original: Original, concrete: Any, tensor_inputs: Any, captured_inputs: Any
    ) -> Any:
        trace = Trace.of(self._call[0], concrete)
        if trace is None:
            return original(concrete, tensor_inputs, captured_inputs)
        call = Invocation(*self._call, trace, tensor_inputs, captured_inputs)
        return hooks.heard_by(None, self._run, call)


def intercept(
    original: Original, function: Any, args: Any, kwargs: Any, run: Callable[[Invocation], Any]
) -> Any:
    dispatch = _Dispatch(function, args, kwargs, run)
    return hooks.heard_by(dispatch, original, function, *args, **kwargs)


def twin_key(call: Invocation, settings: Settings) -> object:
    """A trace with random ops has one twin for good, or its noise would start over."""
    if call.trace.random_ops:
        return "noisy"
    # One trace serves all variables of a shape that are passed to it, but a plan names one.
    variables = tuple(private_tf.tensor_id(one) for one in call.inputs if one.dtype == tf.resource)
    options = (settings.layers, settings.examples, settings.on_device)
    return (id(settings.names.model), variables, options)


def twin_of(call: Invocation, settings: Settings) -> Twin | None:
    """None if the function calls no layer, tap or tape. Raises if it cannot be traced again."""
    key = twin_key(call, settings)
    if key not in call.trace.twins:
        call.trace.twins[key] = None  # A failure is not tried again.
        try:
            call.trace.twins[key] = trace_twin(call, settings)
        except Exception:
            if not settings.watches:
                raise
            call.trace.twins[key] = trace_twin(call, replace(settings, watches=False))
    twin: Twin | None = call.trace.twins[key]
    return twin


def trace_twin(call: Invocation, settings: Settings) -> Twin | None:
    trace = call.trace
    if trace.random_ops:  # It outlives these options.
        settings = replace(settings, layers=None)
    switch = private_tf.switch() if trace.random_ops and settings.on_device else None
    step = private_tf.python_function_of(call.function)
    plans = []

    def twin(*args: Any, **kwargs: Any) -> Any:
        graph = private_tf.current_graph()
        graph.seed = trace.concrete.graph.seed
        arguments = [(one.op.name if one.dtype != tf.resource else "", one) for one in graph.inputs]
        recording = Recording(settings, run_nested)
        try:
            with recording.active():
                result = step(*args, **kwargs)
        finally:
            for undo in reversed(recording.undo_seeds):
                undo()
        if recording.failure:
            raise recording.failure
        results = tf.nest.flatten(result, expand_composites=True)
        flows = functools.partial(find_flows, arguments=arguments, results=results)
        step_ops = graph.get_operations()
        plan, payload = make_plan(recording, flows, switch)
        if not private_tf.is_xla(call.function):
            with private_tf.off_the_tapes():
                payload = isolate(step_ops, results, payload)
        plans.append(plan)
        if trace.random_ops:
            _copy_seeds(trace.concrete.graph, graph)
        if is_under_a_tape:
            payload = [tf.stop_gradient(one) for one in payload]
        return result, payload

    is_under_a_tape = private_tf.any_tape_records()
    concrete = private_tf.trace_like(call.function, trace.concrete, twin, call.args, call.kwargs)
    if not plans[0].entries and not plans[0].optimizers:
        return None
    if not Trace(concrete).does_all_of(trace):
        raise LayerLensError(
            "traced again, the step computes something else. It depends on Python state that has "
            "changed since its first trace, as when layers are frozen without compiling again"
        )
    return Twin(concrete, plans[0], settings.watches)


def run_nested(
    listener: Listener, original: Original, function: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a function that is called within a trace, or within a probe."""
    settings = listener.recording.settings
    if settings.is_probe:
        return function.python_function(*args, **kwargs)

    def run(call: Invocation) -> Any:
        twin = trace_twin(call, settings)
        if twin is None:
            return call.run_untouched()
        # Seen from a tape outside it a function is one op, with no gradients at its layers.
        if private_tf.any_tape_records() and not private_tf.is_xla(function):
            with hooks.Listening(listener), private_tf.seeds_of_a_new_graph():
                return private_tf.python_function_of(function)(*args, **kwargs)
        result, payload = twin.run(call)
        listener.note_nested(twin.plan, call.inputs, result, payload)
        return result

    return intercept(original, function, args, kwargs, run)


def _copy_seeds(source: Any, target: Any) -> None:
    """Seeds that Python code picks while it is traced would differ in the second trace."""
    theirs, ours = (
        [op for op in graph.get_operations() if draws_noise(op.node_def)]
        for graph in (source, target)
    )
    if [op.type for op in theirs] == [op.type for op in ours]:
        for their, our in zip(theirs, ours, strict=True):
            private_tf.copy_seeds(their, our)
