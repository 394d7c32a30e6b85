"""Follows one call of `model.fit` on TensorFlow."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerlens.capture import private_keras
from tb_layerlens.capture.nan_watch import Batch
from tb_layerlens.capture.notes import labelled
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.training.session import Session


class Fitting:
    """Stands in for the model's train function only from a batch's begin to its call."""

    def __init__(self, model: Any, options: Options, failures: Failures) -> None:
        self._model = model
        self._failures = failures
        model.make_train_function()  # `fit` has, but a loop around `train_on_batch` has not.
        is_traced = not (model.run_eagerly or tf.config.functions_run_eagerly())
        self._session = Session(options, failures, model, model, is_traced, _name_call)
        callbacks = private_keras.running_callbacks()
        if not private_keras.may_assign_between_batches(callbacks):
            self._session.trust_settings_within_epochs()
        self._steps_per_execution = private_keras.steps_per_execution(model)
        self._wants_batches = not is_traced and private_keras.hands_out_batches(model)
        # A replay needs the batches, so we draw them.
        self._draws_all_batches = (
            options.trace_nan and is_traced and private_keras.loops_within_the_graph(model)
        )
        self._steps_per_epoch: int | None = None
        self._epoch = self._batch = 0
        self._train_function: Any = None
        self._scope = contextlib.ExitStack()
        self._scope.enter_context(
            private_keras.on_callback_error(callbacks, functools.partial(self.end, has_failed=True))
        )

    def begin_epoch(self, epoch: int, steps: int | None) -> None:
        self._epoch, self._steps_per_epoch = epoch, steps
        self._session.begin_epoch()

    def begin_batch(self, batch: int) -> None:
        self._batch = batch
        self._session.step_from_epoch = self._epoch * (self._steps_per_epoch or 0) + batch
        if self._train_function is None:
            self._train_function = self._model.train_function
            private_keras.set_train_function(self._model, self._execute)

    def flush(self) -> None:
        self._session.flush()

    def end(self, *, has_failed: bool = False) -> None:
        self._put_back()
        self._scope.close()
        self._session.close(has_failed=has_failed)

    def _put_back(self) -> Any:
        function, self._train_function = self._train_function, None
        if function is not None:
            private_keras.set_train_function(self._model, function)
        return function

    def _execute(self, iterator: Any) -> Any:
        train = self._put_back()
        try:
            one_step = None
            if self._goes_step_by_step() and hasattr(iterator, "element_spec"):
                with self._failures.guard("run the steps of an execution one by one"):
                    one_step = private_keras.one_step_function(self._model, iterator)
            if one_step:
                return self._step_by_step(one_step, iterator)
            step = functools.partial(train, iterator)
            return self._session.run(step, count=self._steps_per_execution)
        except (
            StopIteration,
            tf.errors.OutOfRangeError,
        ):  # How Keras learns that an epoch is over.
            raise
        except BaseException:
            self.end(has_failed=True)
            raise

    def _goes_step_by_step(self) -> bool:
        session, count, steps = self._session, self._steps_per_execution, self._steps_per_epoch
        if count == 1:
            return self._draws_all_batches or (self._wants_batches and session.is_due)
        # Where the data may run out within an execution, only this tells how many steps it took.
        may_be_short = steps is None or self._batch + count > steps
        return session.is_due or session.draws_noise or may_be_short

    def _step_by_step(self, one_step: Callable[[Any], Any], iterator: Any) -> Any:
        model = self._model
        logs = None
        for index in range(private_keras.steps_per_execution(model)):
            try:
                data = next(iterator) if private_keras.hands_out_batches(model) else iterator
                step = functools.partial(one_step, data)
                logs = self._session.run(step, _name_batch(data), may_log=index == 0)
            except (StopIteration, tf.errors.OutOfRangeError):
                if index == 0:
                    raise
                break
        return logs


def _name_call(args: Any, kwargs: Any) -> Batch:
    return _name_batch(args[0]) if args else ()


def _name_batch(data: Any) -> Batch:
    parts = data if isinstance(data, tuple) else (data,)
    named = zip(("x", "y", "sample_weight"), parts, strict=False)
    return [found for name, part in named for found in labelled(part, name)]
