"""The wrapper that `watch` puts around a hand-written training step."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast

from tb_layerlens.capture.handle import Handle
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "the step was called after its `with` block"


class Loop(Protocol):
    """A back end's part in watching one step function."""

    recorder: Recorder
    subject: Any
    """What the step count belongs to. None if nothing outlives the watching."""

    def before_call(self, args: Any, kwargs: Any) -> str:
        """Why this call cannot be logged, if so."""

    def run(self, session: Session, args: Any, kwargs: Any) -> Any:
        """Calls the step through the session."""


class WatchedStep(Handle, Generic[P, T]):
    """The training step, logged. Leaving the `with` block, or `close`, writes what is left."""

    def __init__(self, train_step: Callable[P, T], loop: Loop) -> None:
        options = loop.recorder.options
        self._train_step = train_step
        self._loop = loop
        failures, subject = Failures(options.strict), self if loop.subject is None else loop.subject
        super().__init__(Session(loop.recorder, options, failures, subject), failures)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            obstacle = _CLOSED if self._is_closed else self._loop.before_call(args, kwargs)
            failure: Exception | None = LayerLensError(obstacle) if obstacle else None
        except Exception as error:
            failure = error
        if not failure:
            return cast(T, self._loop.run(self._session, args, kwargs))
        if isinstance(failure, LayerLensError):
            self._failures.report("log a step", failure)
            return self._train_step(*args, **kwargs)
        result = self._train_step(*args, **kwargs)  # If this raises too, the error was its own.
        self._failures.report("log a step", failure)
        return result
