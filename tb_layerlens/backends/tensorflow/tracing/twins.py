"""A traced function's twin: the same computation, giving out what we look at as well.

The user's function is always traced first and untouched. Its twin is traced for exactly the same
argument types, since other shapes can make the graph optimizer round differently.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.backends import hooks, random_numbers
from tb_layerlens.backends.hooks import Original
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.keras.stale_traces import DifferentTraceError
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.tracing.fingerprints import Fingerprint
from tb_layerlens.backends.tensorflow.tracing.isolation import isolate
from tb_layerlens.backends.tensorflow.tracing.lineage import find_flows
from tb_layerlens.backends.tensorflow.tracing.listener import GraphSightings, Listener
from tb_layerlens.backends.tensorflow.tracing.loss_outputs import WithLosses
from tb_layerlens.backends.tensorflow.tracing.ordering import keep_pace
from tb_layerlens.backends.tensorflow.tracing.outlining import make_outline
from tb_layerlens.backends.tensorflow.tracing.sightings import Outlined
from tb_layerlens.backends.tensorflow.tracing.slots import Switches
from tb_layerlens.backends.tensorflow.tracing.traces import Trace, draws_noise

Shapes = Sequence[tuple[int, ...]]


class Invocation(NamedTuple):
    """One call of a `tf.function`, once TensorFlow has chosen the trace for it."""

    function: Any
    args: Any
    kwargs: Any
    trace: Trace
    inputs: Sequence[Any]
    captures: Sequence[Any]

    def run_untouched(self) -> Any:
        return private.call_trace(self.trace.concrete, self.inputs, self.captures)


@dataclass(eq=False)
class Twin:
    concrete: Any
    outlined: Outlined
    watches: bool
    is_faster: bool = False
    has_run: bool = False
    switched_on: tuple[bool, bool] = False, False
    largest: Sequence[Shapes] = ()
    """Of the arguments that it has had room for."""
    too_large: Shapes | None = None
    refused: dict[Shapes, Exception] = field(default_factory=dict)
    """Why XLA could not compile it for these arguments."""
    logged_runs: Counter[Shapes] = field(default_factory=Counter)
    faster: dict[Shapes, "Twin | None"] = field(default_factory=dict)
    """For the usual arguments, a twin whose kernel is compiled. None if that has failed."""

    def run(self, call: Invocation) -> tuple[Any, list[Any]]:
        captures = private.captures_like(self.concrete, call.trace.concrete, call.captures)
        with private.past_the_debugger():  # The user's checks are within the trace.
            result, tensors = private.call_trace(self.concrete, call.inputs, captures)
        self.has_run = True
        return result, list(tensors)

    def switch(self, measuring: bool, examples: bool) -> None:
        if (measuring, examples) != self.switched_on:
            self.switched_on = measuring, examples
            for switches in self.outlined.switches:
                for variable, on in zip(switches, self.switched_on, strict=True):
                    if variable is not None:
                        variable.assign(on)


class _Dispatch(NamedTuple):
    """A listener that lets TensorFlow pick or make the trace, and takes over when it is to run."""

    function: Any
    args: Any
    kwargs: Any
    run: Callable[[Invocation], Any]

    def concrete_call(
        self, original: Original, concrete: Any, tensor_inputs: Any, captured_inputs: Any
    ) -> Any:
        trace = Trace.of(self.function, concrete)
        if trace is None:
            return original(concrete, tensor_inputs, captured_inputs)
        with hooks.Listening(None):
            return self.run(Invocation(*self[:3], trace, tensor_inputs, captured_inputs))


def intercept(
    original: Original, function: Any, args: Any, kwargs: Any, run: Callable[[Invocation], Any]
) -> Any:
    with hooks.Listening(_Dispatch(function, args, kwargs, run)):
        return original(function, *args, **kwargs)


def trace_twin(call: Invocation, settings: Settings) -> Twin | None:
    """None if the function calls no layer, tap or tape. Raises unless it computes the same."""
    if call.trace.is_noisy:  # It outlives these options.
        settings = replace(settings, layers=None)
    try:
        twin = _trace(call, settings, run_nested)
    except Exception:
        if not settings.watches:
            raise
        twin = _trace(call, replace(settings, watches=False), run_nested)
    if not twin.outlined.outline.events and not twin.outlined.optimizers:
        return None
    theirs, ours = Fingerprint(call.trace.concrete), Fingerprint(twin.concrete)
    given = ours.outputs[len(theirs.outputs) :]
    types = [one.dtype.as_datatype_enum for one in twin.concrete.outputs[len(theirs.outputs) :]]
    losses: list[list[Any]] = [
        [(theirs.route_to(given[slot], ours), types[slot]) for slot in slots]
        for slots in twin.outlined.loss_terms
    ]
    has_losses = all(route for terms in losses for route, _ in terms)
    # Asking for more gradients can change how a loop or an inner function is differentiated.
    # Then the losses must be the same, and so must all of a trace in which we ask for nothing.
    if not ours.computes(theirs) and not (has_losses and _retraces_alike(call, settings, theirs)):
        raise DifferentTraceError
    if losses and has_losses and not call.trace.with_losses:
        call.trace.with_losses = WithLosses(call.trace.concrete, losses, twin.outlined.trained)
    return twin


def _retraces_alike(call: Invocation, settings: Settings, theirs: Fingerprint) -> bool:
    def untouched(_: Listener, original: Original, function: Any, args: Any, kwargs: Any) -> Any:
        with hooks.Listening(None):
            return original(function, *args, **kwargs)

    bare = _trace(call, replace(settings, layers=lambda _: False, traces_nan=False), untouched)
    return Fingerprint(bare.concrete).computes(theirs)


def _trace(call: Invocation, settings: Settings, run_function: Callable[..., Any]) -> Twin:
    trace, step = call.trace, private.python_function_of(call.function)
    # Under XLA a variable cannot decide a shape.
    may_omit_examples = settings.on_device and not private.is_xla(call.function)
    switches = Switches(
        private.switch() if trace.is_noisy and settings.on_device else None,
        private.switch(on_host=True) if may_omit_examples else None,
    )
    is_under_a_tape = private.any_tape_records()
    outlines = []

    def twin(*args: Any, **kwargs: Any) -> Any:
        graph = private.current_graph()
        graph.seed = trace.concrete.graph.seed
        arguments = [(one.op.name if one.dtype != tf.resource else "", one) for one in graph.inputs]
        sightings = GraphSightings(settings, run_function, goes_back=trace.takes_gradients)
        try:
            with sightings.active(
                [*private.STEP_TARGETS, *keras_private.targets(), *random_numbers.TARGETS]
            ):
                result = step(*args, **kwargs)
        finally:
            for undo in reversed(sightings.undo_seeds):
                undo()
        if sightings.failure:
            raise sightings.failure
        results = tf.nest.flatten(result, expand_composites=True)
        flows = functools.partial(find_flows, sightings.seen, arguments, results)
        step_ops = graph.get_operations()
        outlined, tensors = make_outline(sightings, flows, True, switches)
        outlines.append(outlined)
        tensors = [tf.constant(one) if isinstance(one, np.ndarray) else one for one in tensors]
        if not private.is_xla(call.function):
            with private.off_the_record():
                tensors = isolate(step_ops, results, tensors)
                if settings.on_device:
                    keep_pace(step_ops, tensors)
        if trace.is_noisy:
            _copy_seeds(trace.concrete.graph, graph)
        return result, [tf.stop_gradient(one) for one in tensors] if is_under_a_tape else tensors

    concrete = private.trace_like(call.function, trace.concrete, twin, call.args, call.kwargs)
    return Twin(concrete, outlines[0], settings.watches, settings.compiled_rows is not None)


def run_nested(
    listener: Listener, original: Original, function: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a function that is called within a trace, or within a probe."""
    settings = listener.sightings.settings
    if settings.is_probe:
        return function.python_function(*args, **kwargs)

    def run(call: Invocation) -> Any:
        twin = trace_twin(call, settings)
        if twin is None:
            return call.run_untouched()
        # Seen from a tape outside it a function is one op, with no gradients at its layers.
        if private.any_tape_records() and not private.is_xla(function):
            with hooks.Listening(listener), private.seeds_of_a_new_graph():
                return private.python_function_of(function)(*args, **kwargs)
        result, tensors = twin.run(call)
        listener.saw_function(twin.outlined, call.inputs, result, tensors)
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
            private.copy_seeds(their, our)
