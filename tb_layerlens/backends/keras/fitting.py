"""One call of `model.fit`, followed on any of Keras' back ends."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from tb_layerlens.backends.choosing import backend_for
from tb_layerlens.backends.keras import private
from tb_layerlens.capture.continuity import Conditions
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.errors import LayerLensError, LayerLensWarning
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.records import curves
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.start import Start

_PHASES = ("train_batch", "epoch", "test", "test_batch")
_EVENTS = (*(f"on_{p}_{edge}" for p in _PHASES for edge in ("begin", "end")), "on_train_end")
_SECOND = (
    "LayerLens could not see the layers: another LayerLens callback follows this fit already. "
    "This one logs only weights, updates and the loss."
)
_NOT_LAID_OUT = "under a distribution, train_on_batch must have run once before on_train_begin"
_SEEN_BY_ANOTHER = Absence("unseen", "not logged: another LayerLens callback follows this fit")


class Fit(Protocol):
    """A back end's part in following one train function, over all fits that use it."""

    recorder: Recorder
    out_of_data: tuple[type[BaseException], ...]
    may_go_around: bool
    """Whether it can call a train function for which another LayerLens stands in."""

    def begin(self, options: Options) -> None:
        """Raises if this `fit` cannot be followed."""

    def begin_epoch(self) -> None: ...

    def execute(self, session: Session, train: Any, args: Any, steps_left: int | None) -> Any:
        """Calls the train function through the session. `steps_left` counts within the epoch."""

    def validate(self, session: Session, test: Any, args: Any) -> Any:
        """Calls the test function for a validation's first batch."""


class Fitting:
    """It stands in for the model's train function only from a batch's begin to its call.

    `callbacks` is Keras' list of them. It is hooked, since the order of callbacks must not matter,
    and since Keras skips `on_train_end` when one of them raises.
    """

    def __init__(
        self, model: Any, callbacks: Any, options: Options, failures: Failures, about: Start | None
    ) -> None:
        self._model = model
        self._callbacks = callbacks
        self._options = options
        self._failures = failures
        self._about = about
        self._steps_per_epoch: int | None = None
        self._epoch = self._batch = 0
        self._has_ended = False
        self._called: Any = None
        self._test: Any = None
        """Both are the model's functions, while we stand in for them."""
        self._inner = _fitting_on(callbacks)
        self._outer: Fitting | None = None
        """Those of other LayerLens callbacks. Only the innermost, the first, sees the layers."""
        if model.train_function is None:  # `fit` makes it first, but `train_on_batch` later.
            if private.backend_of(model) == "jax" and private.device_mesh() is not None:
                raise LayerLensError(_NOT_LAID_OUT)
            model.make_train_function()
        self._open()
        if self._inner:
            self._inner._outer = self
            warnings.warn(_SECOND, LayerLensWarning, stacklevel=2)
        self._hooked = [name for name in _EVENTS if callbacks and name not in vars(callbacks)]
        for name in self._hooked:
            setattr(callbacks, name, functools.partial(self._event, name, getattr(callbacks, name)))

    def begin_epoch(self, epoch: int, steps: int | None) -> None:
        self._epoch, self._steps_per_epoch = epoch, steps
        self.session.begin_epoch()
        self._fit.begin_epoch()

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        """The epoch's means become curves: `val_loss`, `train_loss`, and so on."""
        numbers = {
            name
            if name.startswith(curves.VALIDATION_PREFIX)
            else curves.TRAINING_PREFIX + name: float(value)
            for name, value in logs.items()
            if getattr(value, "shape", None) == () or isinstance(value, int | float)
            if name not in ("lr", curves.LEARNING_RATE)
        }
        self.session.log(numbers)
        if any(name.startswith(curves.VALIDATION_PREFIX) for name in numbers):
            self.session.end_validation()
            self._stop_if_asked()

    def begin_validation(self) -> None:
        self.session.flush()  # If validation fails, we do not hear of it.
        if self._test is None and getattr(self._model, "test_function", None):
            self._test = self._model.test_function
            private.set_function(self._model, "test_function", self._validate)

    def begin_batch(self, batch: int) -> None:
        self._batch = batch
        if "on_train_batch_begin" not in self._hooked and not self._inner:
            self._stand_in()

    def end(self, *, has_failed: bool = False) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._put_back()
            for name in self._hooked:
                delattr(self._callbacks, name)
            self._close(has_failed)

    def _open(self) -> None:
        """The recorder stays with the train function, so that a further fit starts at no cost."""
        model, options = self._model, self._options
        train = _own(model.train_function)
        # On JAX it must be gone after `compile`, or the next one would run its trace.
        self._train = weakref.ref(train)
        self._kept = kept = vars(train).setdefault("_layerlens_kept", {"compiled": object()})
        self._conditions = Conditions(kept["compiled"], tuple(map(id, model.trainable_weights)))
        fit: Fit | None = kept.pop("fit", None)
        is_same = kept.get("conditions") == self._conditions
        if not (fit and is_same and options.for_logs() == fit.recorder.options):
            fit = backend_for(model).Fit(model, options.for_logs(), self._failures)
        assert fit
        if self._inner and not fit.may_go_around:
            raise LayerLensError("another LayerLens callback follows this fit already")
        fit.recorder.unseen = _SEEN_BY_ANOTHER if self._inner else None
        fit.begin(options)
        self._fit = fit
        optimizer = private.inner_optimizer(model.optimizer)
        name = None if optimizer is None else type(optimizer).__name__
        about = replace(self._about or Start(()), optimizer=name)
        self.session: Session = Session(
            fit.recorder, options, self._failures, model, self._conditions, about
        )

    def _close(self, has_failed: bool) -> None:
        self.session.close(has_failed=has_failed)
        if not has_failed:
            self._kept.update(fit=self._fit, conditions=self._conditions)

    def _event(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
            if name == "on_train_batch_begin":
                self._stand_in()
            elif name == "on_train_end":
                self.session.correct_final_weights()
        except BaseException:
            self.end(has_failed=True)
            raise

    def _stand_in(self) -> None:
        current = self._model.train_function
        if current is None or current == self._execute:
            return
        if _own(current) is not self._train():
            with self._failures.guard("follow the new compile"):
                self._close(has_failed=False)
                self._options = replace(self._options, initial_step=None)
                self._open()
        self._called = current
        private.set_function(self._model, "train_function", self._execute)
        if self._outer:
            self._outer._stand_in()

    def _put_back(self) -> None:
        if self._model.train_function == self._execute:
            private.set_function(self._model, "train_function", self._called)
            self._called = None
        if self._test and self._model.test_function == self._validate:
            private.set_function(self._model, "test_function", self._test)
        self._test = None

    def _execute(self, *args: Any) -> Any:
        self._put_back()
        steps, fit = self._steps_per_epoch, self._fit
        left = steps and steps - self._batch
        self.session.suggest_first_step(self._epoch * (steps or 0) + self._batch)
        try:
            logs = fit.execute(self.session, self._called or self._model.train_function, args, left)
        except BaseException as error:
            if not isinstance(error, fit.out_of_data):  # That is how Keras ends an epoch.
                self.end(has_failed=True)
            raise
        self._stop_if_asked()
        return logs

    def _validate(self, *args: Any) -> Any:
        private.set_function(self._model, "test_function", self._test)
        self._test = None
        return self._fit.validate(self.session, self._model.test_function, args)

    def _stop_if_asked(self) -> None:
        if self.session.teller.should_stop:
            self._model.stop_training = True


def _fitting_on(callbacks: Any) -> "Fitting | None":
    """The last one that follows this list of callbacks."""
    hook = vars(callbacks).get("on_train_batch_begin") if callbacks else None
    fitting = getattr(getattr(hook, "func", None), "__self__", None)
    while isinstance(fitting, Fitting) and fitting._outer:
        fitting = fitting._outer
    return fitting if isinstance(fitting, Fitting) else None


def _own(function: Any) -> Any:
    """Keras' train function, for which another LayerLens may have stood in already."""
    fitting = getattr(function, "__self__", None)
    return fitting._train() if isinstance(fitting, Fitting) else function
