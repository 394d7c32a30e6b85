"""What happens when LayerLens itself fails: one warning, and training goes on."""

import contextlib
import warnings
from collections.abc import Iterator

from tb_layerlens.errors import LayerLensError, LayerLensWarning


class Failures:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._warned = False
        self._raised: LayerLensError | None = None

    def report(self, doing: str, error: BaseException) -> None:
        """Raises if strict. `doing` completes "LayerLens could not …"."""
        if isinstance(error, LayerLensWarning) or error is self._raised:  # From an inner guard.
            raise error
        cause = str(error) if isinstance(error, LayerLensError) else _describe(error)
        message = f"LayerLens could not {doing}: {cause}"
        if self.strict:
            self._raised = LayerLensError(message)
            raise self._raised from error
        if not self._warned:
            self._warned = True
            advice = "Training goes on; pass strict=True to raise instead."
            warnings.warn(f"{message.rstrip('.')}. {advice}", LayerLensWarning, stacklevel=2)

    @contextlib.contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(doing, error)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
