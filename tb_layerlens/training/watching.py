"""Follows a hand-written training loop."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import tensorflow as tf

from tb_layerlens.capture import private_keras
from tb_layerlens.capture.nan_watch import Batch
from tb_layerlens.capture.notes import labelled
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.training.session import Session

P = ParamSpec("P")
T = TypeVar("T")


class WatchedStep(Generic[P, T]):
    """The training step, logged. Leaving the `with` block, or `close`, writes what is left."""

    def __init__(self, train_step: Callable[P, T], model: Any, options: Options) -> None:
        if not callable(train_step):
            raise TypeError(
                f"train_step must be callable, but is {train_step!r}. "
                "Pass the function itself: ll.watch(train_step, log_dir)."
            )
        if not (model is None or private_keras.is_layer(model) or isinstance(model, tf.Module)):
            raise TypeError(
                f"model must be one Keras model, but is {model!r}. "
                "With several, leave it out: each then keeps its own name."
            )
        self._train_step = train_step
        self._failures = Failures(options.strict)
        self._parameters = _parameter_names(train_step)
        is_function = isinstance(train_step, tf.types.experimental.PolymorphicFunction)
        self._is_traced = is_function and not tf.config.functions_run_eagerly()
        subject = train_step if model is None else model
        if not (inspect.isfunction(subject) or is_function or model is not None):
            subject = self  # Not every callable can be a weak key.
        root = model if private_keras.is_layer(model) else None
        self._session: Session | None = Session(
            options, self._failures, root, subject, self._is_traced, self._name_arguments
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        session, cause = self._session, ""
        if session is None:
            cause = "the step was called after its `with` block"
        elif not tf.executing_eagerly():
            cause = "the step was called within a tf.function. Watch that outer function instead"
        if cause or session is None:
            self._failures.report("log a step", LayerLensError(cause))
            return self._train_step(*args, **kwargs)
        needs_batch = session.is_due or not self._is_traced
        batch = self._name_arguments(args, kwargs) if needs_batch else ()
        return session.run(lambda: self._train_step(*args, **kwargs), batch)

    def close(self) -> None:
        self._close(has_failed=False)

    def __enter__(self) -> "WatchedStep[P, T]":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._close(has_failed=error_type is not None)

    def _close(self, has_failed: bool) -> None:
        session, self._session = self._session, None
        if session:
            session.close(has_failed=has_failed)

    def _name_arguments(self, args: Any, kwargs: Any) -> Batch:
        names = (*self._parameters, *(f"input_{at}" for at in range(len(args))))
        named = (*zip(names, args, strict=False), *kwargs.items())
        return [found for name, value in named for found in labelled(value, name)]


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
