"""The core's `Observer` for TensorFlow's steps, eager or traced."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tb_layerlens.backends import hooks, taps
from tb_layerlens.backends.hooks import Original
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.loops import RUNS_PYTHON
from tb_layerlens.backends.keras.returned import numbers_in
from tb_layerlens.backends.keras.sightings import SeenLoss, Settings
from tb_layerlens.backends.keras.tree import KerasTree
from tb_layerlens.backends.tensorflow import arrays, private
from tb_layerlens.backends.tensorflow.arrays import ARRAYS, TensorFlowArrays, read_number
from tb_layerlens.backends.tensorflow.executions import Execution
from tb_layerlens.backends.tensorflow.losses import NumberReader, Terms, read_losses
from tb_layerlens.backends.tensorflow.replay.history import TracedHistory
from tb_layerlens.backends.tensorflow.tracing import traces, twins
from tb_layerlens.backends.tensorflow.tracing.eager_ops import EagerOps
from tb_layerlens.backends.tensorflow.tracing.lineage import find_flows
from tb_layerlens.backends.tensorflow.tracing.listener import GraphSightings, Listener
from tb_layerlens.backends.tensorflow.tracing.outlining import make_outline
from tb_layerlens.backends.tensorflow.tracing.running import TwinRunner
from tb_layerlens.backends.tensorflow.tracing.sightings import (
    DIALECT,
    Outlined,
    SeenFunction,
    stored_values,
)
from tb_layerlens.backends.tensorflow.tracing.twins import Invocation
from tb_layerlens.backends.tensorflow.variables import KnownVariables, ValuesBefore, counts_of
from tb_layerlens.capture.device.shortage import NotUndoneError
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.observed import Batch, Numbers, ObservedStep
from tb_layerlens.capture.protocols import Counts, History, LossScale, NoHistory
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.failures import cause_of
from tb_layerlens.options import Options
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.sharing import Sharing
from tb_layerlens.records.step import Document

private.leave_unconverted(taps.tap)


class TensorFlowObserver:
    """`is_traced` says that the step does all its work in one `tf.function`.

    `name_batch` names the tensors among the step's `arguments`, or that function's.
    """

    def __init__(
        self, settings: Settings, is_traced: bool, name_batch: Callable[[Any, Any], Batch]
    ) -> None:
        self.arrays = TensorFlowArrays()
        self._traced_history = TracedHistory(self._run_again)
        self.history: History = self._traced_history
        if not is_traced:
            self.history = NoHistory(RUNS_PYTHON)
        self.failures: list[Exception] = []
        self.worker, self.workers, self.sharing = 0, 1, Sharing()
        self.arguments: tuple[Any, Any] = (), {}
        self.losses: list[Terms] = []
        self.loss_totals: Sequence[Sequence[Any]] = ()
        """Both are of the step that is running, and as `read_losses` takes them."""
        self.draws_noise = False
        self.latest_calls: dict[Any, Invocation] = {}
        """Of each function, without the arguments, and only if executions are expected."""
        # The model's, until a step shows which ones really train.
        self.optimizers: Sequence[Any] = [getattr(settings.names.model, "optimizer", None)]
        self._settings, self._is_traced, self._name_batch = settings, is_traced, name_batch
        self._runner = TwinRunner(settings, self._fail)
        self._function_hooks = hooks.Installed(private.FUNCTION_TARGETS, private.leave_unconverted)
        self._scope = contextlib.ExitStack()
        self._known = KnownVariables()
        self._outlines: dict[tuple[object, ...], Outlined] = {}
        self._traces: dict[traces.Trace, int] = {}
        """Which of its function's traces each one is."""
        self._graphs: list[Callable[[Callable[[Any], str | None]], Document | None]] = []
        self._has_eager_graph = False
        self._causes: set[str] = set()
        self._reader = NumberReader(settings.on_device)
        self._rate_of: object = None
        self._rate_variable: Any = None
        # Of the step that is running.
        self._sightings: GraphSightings | None = None
        self._before: ValuesBefore | None = None
        self._trained: frozenset[int] = frozenset()
        self._unseen: Absence | None = None
        self._several: Callable[[], ObservedStep] | None = None
        self._eager_ops = EagerOps()

    def begin(self, logged: bool, snapshot: bool = True) -> None:
        self.losses, self.loss_totals = [], ()
        if self._is_traced and not logged:
            self._scope.enter_context(self._function_hooks)
            self._scope.enter_context(hooks.Listening(self))
            return
        if logged:
            known = self._known if self._is_traced else KnownVariables(self._known.left_out)
            room = self._settings.room_for_weights(snapshot)
            with private.off_the_record():
                self._before = ValuesBefore(
                    self.arrays, known, room, not self._settings.is_validation
                )
            self._before.keep(self._settings.names.model)
            self._runner.wants_examples = snapshot
        run: Any = twins.run_nested if self._settings.is_probe else self._intercept
        self._sightings = GraphSightings(
            self._settings, run, self._before.keep if self._before else None
        )
        if self._is_traced:
            self._scope.enter_context(self._sightings.active(()))
        elif logged:
            self._scope.enter_context(self._sightings.active())
            self._scope.enter_context(private.eager_ops_reported(self._eager_ops.report))
        else:
            scaling = (one for one in keras_private.targets() if one[0] == "scale_loss")
            self._scope.enter_context(self._sightings.active([*private.LOSS_TARGETS, *scaling]))

    def end(self, result: object) -> ObservedStep:
        self._scope.close()
        try:
            if self._several:
                return self._several()
            batch = functools.partial(self._name_batch, *self.arguments)
            sightings, before = self._sightings, self._before
            if sightings and sightings.failure:
                raise sightings.failure
            if sightings and before:
                observed = _observed(*self._outline(sightings, batch()), before, result)
                observed.losses = read_losses(self.losses, self.loss_totals)
                if before.keeper.fallback:
                    self._fail(before.keeper.fallback)
                if not self._settings.on_device:
                    observed.read_numbers(ARRAYS.to_numpy)
            else:
                eager = (
                    [one for one in sightings.seen if isinstance(one, SeenLoss)]
                    if sightings
                    else ()
                )
                if eager:
                    self._add_eager_losses(eager)
                observed = self._reader.unlogged(
                    self.losses, self.loss_totals, self._rate(), self.optimizers
                )
                observed.trained = self._trained
            observed.batch = batch
            return observed
        finally:
            self._forget_step()

    def cancel(self) -> None:
        self._scope.close()
        self._forget_step()

    @property
    def has_seen_loss(self) -> bool:
        """In the step that is running."""
        seen = self._sightings.seen if self._sightings else ()
        return bool(
            self.losses
            or any(one.outlined.loss_terms for one in seen if isinstance(one, SeenFunction))
            or any(one.targets for one in seen if isinstance(one, SeenLoss))
        )

    def counts(self) -> Counts:
        return counts_of(self.optimizers)

    def loss_scale(self) -> LossScale | None:
        found = next(filter(None, map(keras_private.loss_scale, self.optimizers)), None)
        return LossScale(read_number(found[0]), found[1]) if found else None

    def leave_out(self, variables: set[int]) -> None:
        if variables != (self._known.left_out or set()):
            self._known = KnownVariables(variables)

    def take_graphs(self, name_of: Callable[[Any], str | None]) -> Sequence[Document]:
        if not self._graphs:
            return ()
        graphs, self._graphs = self._graphs, []
        return [document for make in graphs if (document := make(name_of))]

    def begin_epoch(self) -> None:
        self._traced_history.is_new_epoch = True

    def expect_executions(self, steps: int) -> None:
        self._traced_history.steps_per_execution = steps

    def run_several(self, execution: Execution, iterator: Any) -> Any:
        """Unlogged steps, as many as expected or as there are batches."""
        history, call, keeps = self._traced_history, execution.call, False
        try:
            if not execution.can_keep_batches:
                history.give_up("the batches of an execution hold strings, and are gone")
            if history.add_execution(call):
                execution.try_out(iterator, keeps=True)
                keeps = True
        except Exception as error:
            self._fail(error)
            history.give_up("LayerLens had failed shortly before")
        ran = execution.run(iterator, history.steps_per_execution, keeps)
        parts = [ObservedStep(trained=call.trace.with_losses.trained) for _ in range(ran.steps)]
        if ran.call_at:
            history.end_execution(ran.steps, ran.call_at)
        if not parts:
            raise StopIteration
        self._several = lambda: self._reader.several(parts, ran.losses, ran.scaler, self._rate())
        return ran.logs

    def function_call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The one hook of a traced step that is not logged."""
        if not tf.executing_eagerly():
            return original(function, *args, **kwargs)
        return twins.intercept(original, function, args, kwargs, self._call)

    def _intercept(self, listener: Listener, original: Original, *call: Any) -> Any:
        run = functools.partial(self._call, listener=listener if self._before else None)
        return twins.intercept(original, *call, run)  # type: ignore[call-arg]

    def _call(self, call: Invocation, listener: Listener | None = None) -> Any:
        """With a listener it is logged. A noisy trace runs as its twin on every step."""
        trace, twin = call.trace, None
        try:
            is_new = trace not in self._traces
            if is_new:
                self._meet(call)
            if self._is_traced:
                self.arguments = call.args, call.kwargs
                if self._traced_history.steps_per_execution > 1:
                    self.latest_calls[call.function] = call._replace(args=(), inputs=())
                self._traced_history.add(call)
            # Only a twin shows which tensors are the losses.
            seeks_losses = is_new and not trace.with_losses and trace.takes_gradients
            if self._settings.is_validation and trace.is_noisy:
                twin = None  # Its other batches run untouched, and would repeat the twin's noise.
            elif (
                listener
                or trace.is_noisy
                or (seeks_losses and self._traces[trace] < traces.MOST_GRAPHS)
            ):
                twin = self._runner.twin_of(call)
            if twin and self._before:
                for thing in (twin.outlined, *twin.outlined.optimizers):
                    self._before.keep(thing)
            elif self._before and self._traced_history.is_short_of_memory:
                self._before.make_room()
        except Exception as error:
            self._fail(error)
            self._traced_history.give_up("LayerLens had failed shortly before")
        if twin and (listener or trace.is_noisy):
            result, twin, tensors = self._runner.run(
                twin, call, listener is not None, self._traced_history.state_before, self._make_room
            )
            if twin and listener:
                with listener.sightings.own_work():
                    listener.saw_function(twin.outlined, call.inputs, result, tensors)
            elif twin:
                self._add_losses(_losses(twin.outlined, tensors), twin.outlined.trained)
            return result
        try:
            return self._run_plain(call)
        except tf.errors.ResourceExhaustedError:
            holds_weights = self._before and self._settings.on_device
            if not (holds_weights or self._traced_history.holds_device_memory):
                raise
        self._make_room()
        result = self._run_plain(call)  # If this raises too, the error was the step's own.
        self._fail(NotUndoneError())
        return result

    def _run_plain(self, call: Invocation) -> Any:
        trace = call.trace
        if not trace.with_losses or trace.is_noisy or private.any_tape_records():
            return call.run_untouched()
        result, losses = trace.with_losses([*call.inputs, *call.captures])
        self._add_losses(losses, trace.with_losses.trained)
        return result

    def _run_again(self, call: Invocation, logged: bool, thoroughly: bool) -> ObservedStep:
        settings = self._settings
        if thoroughly:
            settings = replace(settings, layers=None, traces_nan=True)
        twin = TwinRunner(settings, lambda _: None).twin_of(call) if logged else None
        if twin:
            before = ValuesBefore(self.arrays, KnownVariables())
            for thing in (settings.names.model, twin.outlined, *twin.outlined.optimizers):
                before.keep(thing)
            twin.switch(measuring=True, examples=True)
            result, tensors = twin.run(call)
            observed = _observed(twin.outlined, tensors, before, result)
            observed.read_numbers(ARRAYS.to_numpy)
            observed.batch = functools.partial(self._name_batch, call.args, call.kwargs)
            return observed
        if call.trace.with_losses:
            _, losses = call.trace.with_losses([*call.inputs, *call.captures])
            return ObservedStep(read_losses(losses))
        call.run_untouched()
        return ObservedStep()

    def _make_room(self) -> None:
        self._traced_history.make_room()
        if self._before:
            self._before.make_room()

    def _meet(self, call: Invocation) -> None:
        trace, name = call.trace, call.function.__name__
        own = private.traces_of(call.function)
        index = self._traces[trace] = next(
            at for at, one in enumerate(own) if one is trace.concrete
        )
        self.draws_noise |= trace.is_noisy

        def document(name_of: Callable[[Any], str | None]) -> Document | None:
            # Functions beside the step, such as a metric's, have no twin and are of no interest.
            is_step = not trace.twins or any(trace.twins.values())
            return traces.trace_document(trace, name, index, name_of) if is_step else None

        self._graphs.append(document)

    def _outline(self, sightings: GraphSightings, batch: Batch) -> tuple[Outlined, list[Any]]:
        """A step that only calls traced functions is outlined once."""
        seen, ops = sightings.seen, self._eager_ops.ops
        functions = [one for one in seen if isinstance(one, SeenFunction)]
        if len(functions) < len(seen):
            flows = functools.partial(find_flows, seen, batch, (), ops)
            outlined, tensors = make_outline(sightings, flows, is_reused=False, eager_ops=ops)
            if not self._has_eager_graph:
                self._has_eager_graph = True
                variables = list(self._before.variables) if self._before else []
                self._graphs.append(functools.partial(traces.eager_document, ops, variables))
        else:
            key = (*(one.outlined for one in functions), self._unseen, *sightings.optimizers)
            if key not in self._outlines:
                found = find_flows(seen, batch, (), ops)  # Now, so that no tensor is held.
                new = make_outline(sightings, lambda: found, is_reused=True)[0]
                self._outlines[key] = replace(
                    new, outline=replace(new.outline, unseen=self._unseen)
                )
            outlined, tensors = self._outlines[key], [t for one in functions for t in one.tensors]
        self.optimizers = outlined.optimizers or self.optimizers
        self.worker, self.workers = private.worker_of(outlined.strategy)
        return outlined, tensors

    def _rate(self) -> Any:
        """Only of a variable: a schedule takes too long to work out on every step."""
        if self._rate_of is not self.optimizers:
            rates = (keras_private.learning_rate(one) for one in self.optimizers)
            rate = next((one for one in rates if one is not None), None)
            self._rate_of = self.optimizers
            self._rate_variable = rate if isinstance(rate, tf.Variable) else None
        if (variable := self._rate_variable) is None:
            return None
        kept = self._traced_history.setting(private.parts_of(variable)[0].handle)
        return arrays.read(variable) if kept is None else kept

    def _add_eager_losses(self, seen: Sequence[SeenLoss]) -> None:
        by_replica: dict[int, list[Terms]] = {}
        for one in seen:
            by_replica.setdefault(one.replica, []).append(list(map(stored_values, one.targets)))
        trained = frozenset(id(variable) for one in seen for variable in one.variables)
        shares = zip(*by_replica.values(), strict=False)
        self._add_losses([[term for terms in own for term in terms] for own in shares], trained)

    def _add_losses(self, losses: Sequence[Terms], trained: frozenset[int]) -> None:
        self.losses += losses
        self._trained = self._trained | trained if self._trained else trained

    def _fail(self, error: Exception) -> None:
        cause = cause_of(error)
        self._unseen = Absence("unseen", f"not logged: {cause}")
        if cause not in self._causes:
            self._causes.add(cause)
            self.failures.append(error)

    def _forget_step(self) -> None:
        self._sightings = self._before = self._unseen = self._several = None
        self._trained, self._eager_ops, self.arguments = frozenset(), EagerOps(), ((), {})


def _losses(outlined: Outlined, tensors: Sequence[Any]) -> list[Terms]:
    return [[tensors[slot] for slot in terms] for terms in outlined.loss_terms]


def _observed(
    outlined: Outlined, tensors: Sequence[Any], before: ValuesBefore, result: object
) -> ObservedStep:
    losses, returned = _losses(outlined, tensors), numbers_in(result, DIALECT)
    return ObservedStep(
        trained=outlined.trained,
        outline=outlined.outline,
        tensors=tensors,
        weights_before=before.weights,
        unread=Numbers(losses, before.learning_rate, before.counts, returned),
    )


def recorder_for(
    names: Names,
    options: Options,
    is_traced: bool,
    name_batch: Callable[[Any, Any], Batch],
    **how: bool,
) -> tuple[Recorder, TensorFlowObserver]:
    """`how` has further fields of `Settings`."""
    on_device = ARRAYS.has_devices and not how.get("is_probe")
    settings = Settings.of(options, names, DIALECT, on_device, **how)
    observer = TensorFlowObserver(settings, is_traced, name_batch)
    return Recorder(names, observer.arrays, observer, options), observer


def names_of(model: Any) -> Names:
    return Names(KerasTree("tensorflow"), model)
