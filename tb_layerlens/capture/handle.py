"""What a hand-written training loop holds of its logging."""

from typing import Any, TypeVar

from tb_layerlens.capture.session import Session
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.findings.finding import Finding
from tb_layerlens.records.curves import is_loss

H = TypeVar("H", bound="Handle")


class Handle:
    """The part that `watch`'s step and `attach`'s lens share."""

    def __init__(self, session: Session, failures: Failures) -> None:
        self._session, self._failures = session, failures
        self._is_closed = False

    @property
    def findings(self) -> list[Finding]:
        """Those so far, the most likely cause first."""
        return self._session.teller.findings

    @property
    def should_stop(self) -> bool:
        """Whether a finding as severe as `stop_on` has come up. Your loop does the stopping."""
        return self._session.teller.should_stop

    def log(self, **numbers: Any) -> None:
        """Adds numbers of your own to the run's curves, at the step that was trained last.

        step.log(val_loss=0.31)
        """
        if self._is_closed:
            cause = "`log` was called after `close`, or after the `with` block"
            return self._failures.report("log your numbers", LayerLensError(cause))
        return self._session.log({name: _number(name, one) for name, one in numbers.items()})

    def close(self) -> None:
        """Ends the logging, and writes what is left."""
        self._close(has_failed=False)

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._close(has_failed=error_type is not None)

    def _close(self, has_failed: bool) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._session.close(has_failed=has_failed)


def _number(name: str, value: Any) -> float:
    if is_loss(name):
        raise ValueError(f"{name} is logged already, at every step. Choose another name.")
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be one number, but is {value!r}.")
