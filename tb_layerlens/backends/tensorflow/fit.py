"""Keras' train function on TensorFlow, as the `Fit` that a fitting follows."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerlens.backends import hooks
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.sightings import name_batch
from tb_layerlens.backends.tensorflow.arrays import read
from tb_layerlens.backends.tensorflow.executions import Execution
from tb_layerlens.backends.tensorflow.observer import names_of, recorder_for
from tb_layerlens.backends.tensorflow.tracing.sightings import DIALECT
from tb_layerlens.backends.tensorflow.tracing.traces import Trace
from tb_layerlens.backends.tensorflow.tracing.twins import Invocation
from tb_layerlens.capture.observed import Batch
from tb_layerlens.capture.session import Session
from tb_layerlens.capture.validating import Validations
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options


class Fit:
    out_of_data = (StopIteration, tf.errors.OutOfRangeError)

    def __init__(self, model: Any, options: Options, failures: Failures) -> None:
        self._model = model
        self._failures = failures
        is_traced = not (model.run_eagerly or tf.config.functions_run_eagerly())
        names = names_of(model)
        self.recorder, self._observer = recorder_for(names, options, is_traced, _name_batch)
        self._validations = Validations(
            recorder_for(names, options, is_traced, _name_batch, is_validation=True)[0]
        )
        self._steps_per_execution = keras_private.steps_per_execution(model)
        # A replay needs the batches, and so does naming an eager step's. So we draw them.
        self._draws_batches = keras_private.hands_out_batches(model) and (
            not is_traced or keras_private.loops_within_the_graph(model)
        )
        self._sees_loss = False
        self.may_go_around = self._steps_per_execution == 1 and not self._draws_batches
        self._observer.expect_executions(self._steps_per_execution)
        self._executions: dict[object, Execution | None] = {}

    def begin(self, options: Options) -> None:
        pass

    def begin_epoch(self) -> None:
        self._observer.begin_epoch()

    def execute(self, session: Session, train: Any, args: Any, steps_left: int | None) -> Any:
        (iterator,), count, one_step = args, self._steps_per_execution, None
        is_single = session.is_due or self._observer.draws_noise
        if count > 1 and not is_single and self._may_loop(iterator):
            call = self._observer.latest_calls.get(self._one_step_function(train, iterator))
            # Our loop repeats a single step, so one with such batches must have run.
            if not call:
                is_single = True
            elif execution := self._execution(call, iterator):
                several = functools.partial(self._observer.run_several, execution, iterator)
                return session.run(several, count=count, out_of_data=self.out_of_data)
        # Where the data may run out, Keras' loop does not tell how many steps it has run.
        is_single = is_single or (steps_left or 0) < count
        if (is_single if count > 1 else self._draws_batches) and hasattr(iterator, "element_spec"):
            with self._failures.guard("run the steps of an execution one by one"):
                one_step = self._one_step_function(train, iterator)
        if one_step is None:
            step = functools.partial(self._step, train, iterator, count > 1)
            return session.run(step, count=count, out_of_data=self.out_of_data)

        def run(data: Any, is_first: bool) -> Any:
            self._observer.arguments = (data,), {}
            step = functools.partial(self._step, one_step, data, False)
            return session.run(step, is_first=is_first, out_of_data=self.out_of_data)

        return self._one_by_one(run, iterator)

    def validate(self, session: Session, test: Any, args: Any) -> Any:
        (iterator,), whole, one_step = args, functools.partial(test, *args), None
        if not self._validations.is_due(session.step):
            return whole()
        is_loop = self._steps_per_execution > 1
        if (is_loop or self._draws_batches) and hasattr(iterator, "element_spec"):
            with self._failures.guard("look at the validation"):
                one_step = self._one_test_function(test, iterator)
        if one_step is None:  # Keras' loop over several batches hides the layers.
            return whole() if is_loop else self._validations.run(whole, session, self._failures)

        def run(data: Any, is_first: bool) -> Any:
            step = functools.partial(one_step, data)
            return self._validations.run(step, session, self._failures) if is_first else step()

        return self._one_by_one(run, iterator)

    def _one_by_one(self, run: Callable[[Any, bool], Any], iterator: Any) -> Any:
        """Runs the steps of one execution, and tells `run` which is the first."""
        logs, draws = None, keras_private.hands_out_batches(self._model)
        for index in range(self._steps_per_execution):
            try:
                logs = run(next(iterator) if draws else iterator, index == 0)
            except self.out_of_data:
                if index == 0:
                    raise
                break
        return logs

    def _one_test_function(self, test: Any, iterator: Any) -> Any:
        """None if it would repeat the noise of Keras' loop, which runs the other batches."""
        if not keras_private.hands_out_batches(self._model):
            return None
        one_step: Any = self._one_step_function(test, iterator)
        if self._steps_per_execution == 1 or not hasattr(one_step, "get_concrete_function"):
            return one_step
        trace = Trace.of(one_step, one_step.get_concrete_function())
        return one_step if trace and not trace.is_noisy else None

    def _may_loop(self, iterator: Any) -> bool:
        """Not under a distribution strategy, whose iterators are of another class."""
        is_plain = isinstance(iterator, tf.data.Iterator)
        return is_plain and keras_private.hands_out_batches(self._model)

    def _execution(self, call: Invocation, iterator: Any) -> Execution | None:
        """None where Keras' own loop must run, of which only the mean loss shows."""
        if call.trace not in self._executions:
            self._executions[call.trace] = None
            with self._failures.guard("tell the steps of an execution apart"):
                if Execution.can_repeat(call):
                    execution = Execution(call, iterator.element_spec, self._observer.optimizers)
                    execution.try_out(iterator, keeps=False)
                    self._executions[call.trace] = execution
        return self._executions[call.trace]

    def _step(self, function: Callable[[Any], Any], data: Any, is_loop: bool) -> Any:
        """Where the loss itself cannot be seen, Keras' running total of it tells."""
        if self._sees_loss and not is_loop:
            logs = function(data)
        else:
            before, logs, after = self._loss_totals(), function(data), self._loss_totals()
            self._sees_loss = self._observer.has_seen_loss
            if not self._sees_loss:
                self._observer.loss_totals = before, after
        return logs

    def _loss_totals(self) -> list[Any]:
        with self._failures.guard("read Keras' running loss"), hooks.Listening(None):
            return list(map(read, keras_private.loss_totals(self._model)))
        return []

    def _one_step_function(self, whole: Any, iterator: Any) -> Callable[[Any], Any]:
        """Runs one step on a batch (in tf-keras, on the iterator).

        It stays with the train function, so that its random streams go on in a later `fit`.
        """
        model, spec = self._model, iterator.element_spec
        known = vars(whole).setdefault("_layerlens_one_step", {})

        @tf.autograph.experimental.do_not_convert
        def one_step_on_data(data: Any) -> Any:
            return whole(iter([data]))

        if model.run_eagerly and keras_private.hands_out_batches(model):
            return one_step_on_data  # type: ignore[no-any-return]
        if (key := repr(spec)) not in known:
            # Keras' loop traces the step for the dataset's shapes, and others can round otherwise.
            known[key] = (
                tf.function(one_step_on_data, input_signature=[spec])
                if keras_private.hands_out_batches(model)
                else keras_private.legacy_one_step(model)
            )
        return known[key]  # type: ignore[no-any-return]


def _name_batch(args: Any, kwargs: Any) -> Batch:
    return name_batch(args[0], DIALECT) if args else ()
