"""What one backward pass adds to a weight's `grad`, where an earlier pass has left something."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def shares_of(weights: Sequence[Any], keep: Callable[[Any], Any]) -> Iterator[dict[int, Any]]:
    """By a weight's id, what `keep` made of its share, or None if the pass did not reach it.

    Of a weight that is left out, `grad` is all there is to know.
    """
    shares: dict[int, Any] = {}

    def hook(weight: int, gradient: Any) -> None:
        if gradient is None:
            return
        if weight in shares and shares[weight] is None:
            shares[weight] = keep(gradient)
        else:  # It comes in parts, as from reentrant checkpoints.
            shares.pop(weight, None)

    with contextlib.ExitStack() as scope:
        for one in weights:
            if one.grad is not None and one.requires_grad:
                shares[id(one)] = None
                scope.callback(one.register_hook(functools.partial(hook, id(one))).remove)
        yield shares
