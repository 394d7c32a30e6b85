"""Our work within the user's step, whose failure must not reach that step."""

import contextlib
from collections.abc import Iterator

from tb_layerlens.backends.torch import private


class FailsQuietly:
    failure: Exception | None = None
    """The first, to be raised once the training's step is over."""

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """No function mode hears of it either."""
        try:
            with private.without_modes():
                yield
        except Exception as error:
            self.failure = self.failure or error
