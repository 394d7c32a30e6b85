"""What the back ends share in following a hand-written step."""

import inspect
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from tb_layerlens.backends.keras import private

RUNS_PYTHON = "the step runs Python code, which cannot be replayed"


def check_model(model: Any) -> None:
    if not (model is None or private.is_layer(model)):
        raise TypeError(
            f"model must be one Keras model, but is {model!r}. "
            "With several, leave it out: each then keeps its own name."
        )


def subject_of(model: Any, train_step: Any, is_compiled: bool) -> Any:
    """For `Loop.subject`. Not every callable can be referred to weakly."""
    is_lasting = is_compiled or inspect.isfunction(train_step)
    return train_step if model is None and is_lasting else model


class Parameters:
    """The names of a step's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            own = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            own = []
        self._names = [
            p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

    def of(self, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
        """Each argument with its name."""
        return [*zip(self._positional(), args, strict=False), *kwargs.items()]

    def _positional(self) -> Iterator[str]:
        yield from self._names
        yield from (f"input_{at}" for at in count())
