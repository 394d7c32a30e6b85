"""What can be read from one of PyTorch's own optimizers."""

from collections.abc import Iterator
from typing import Any


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (one for group in optimizer.param_groups for one in group["params"])


def rate_of(optimizer: Any) -> Any:
    """A number, a tensor or None."""
    return optimizer.param_groups[0].get("lr")


def counts_of(optimizer: Any) -> Iterator[Any]:
    """Each weight's steps so far, as a number or a tensor. Plain SGD keeps none."""
    return (one["step"] for one in optimizer.state.values() if "step" in one)
