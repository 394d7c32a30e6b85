"""What the hooks note while a step runs or is traced. These still hold the tensors themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.capture.plan import Plan


@dataclass(eq=False)
class TensorNote:
    suffix: str
    tensor: Any
    mask: Any = None
    logits: Any = None
    is_taped: bool = False
    gradients: dict["LossNote", tuple[Any, bool]] = field(default_factory=dict)
    """From each loss that reaches it, and whether that is the gradient at the logits."""

    @property
    def values(self) -> Any:
        """The dense tensor that holds its numbers."""
        return stored_values(self.tensor)


@dataclass(eq=False)
class CallNote:
    layer: Any
    replica: int
    within: tuple["CallNote", ...]
    enclosing: Any
    is_selected: bool
    is_reachable: bool
    """False within a loop or branch body, whose tensors cannot leave it."""
    began: int
    """How many notes there were when the call began."""
    inputs: Sequence[TensorNote]
    outputs: Sequence[TensorNote] = ()
    is_leaf: bool = True
    variables_read: frozenset[int] = frozenset()
    """Of a tap, which holds no weights: the ids of the variables read since the tap before it."""


@dataclass(eq=False)
class InputNote:
    name: str
    tensor: Any


@dataclass(eq=False)
class LossNote:
    replica: int
    targets: Sequence[Any]
    """Before loss scaling."""
    variables: Sequence[Any]
    gradients: list[Any]
    scale: Any = None
    skips_overflows: bool = False
    summed: dict[int, Any] = field(default_factory=dict)
    """By place in `gradients`: the sum over workers, where the step itself computed it."""


@dataclass(eq=False)
class NestedNote:
    plan: Plan
    replica: int
    within: tuple[CallNote, ...]
    arguments: Sequence[Any]
    results: Sequence[Any]
    payload: Sequence[Any]


Note = CallNote | InputNote | LossNote | NestedNote

TENSOR_TYPES = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def stored_values(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor | tf.IndexedSlices) else tensor


def labelled(nest: Any, label: str = "") -> list[tuple[str, Any]]:
    """The tensors and arrays in a nest, each with its path, such as `:0` or `:image`."""
    if isinstance(nest, Mapping):
        parts = list(nest.items())
    elif isinstance(nest, list | tuple):
        parts = list(enumerate(nest))
    else:
        return [(label, nest)] if isinstance(nest, (*TENSOR_TYPES, np.ndarray)) else []
    return [found for key, part in parts for found in labelled(part, f"{label}:{key}")]


def suffixed(nest: Any) -> list[tuple[str, Any]]:
    """Like `labelled`, but a lone tensor needs no suffix, unless a dict gave it a key."""
    found = labelled(nest)
    if len(found) == 1 and not isinstance(nest, Mapping):
        return [("", found[0][1])]
    return found
