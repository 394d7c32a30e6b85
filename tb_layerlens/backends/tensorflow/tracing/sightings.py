"""What only TensorFlow adds to the sightings: traced functions, and its kinds of tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.backends.keras.sightings import SeenCall, SeenInput, SeenLoss, SeenTerm
from tb_layerlens.backends.tensorflow.arrays import is_real, static_shape
from tb_layerlens.backends.tensorflow.fusing import Form
from tb_layerlens.backends.tensorflow.private import tensor_id
from tb_layerlens.capture.observed import Feed, Loss, Outline, Slot
from tb_layerlens.records import measuring


class Flows(NamedTuple):
    """The data flow of one function, or of one eager step."""

    into: Mapping[int, Sequence[Feed]]
    results: Sequence[Sequence[Feed]]
    """What flows into each of the function's own results."""


@dataclass(frozen=True, eq=False)
class Outlined:
    """An outline, with what only TensorFlow needs to know of it. All cover inner functions too."""

    outline: Outline
    flows: Callable[[], Flows]
    optimizers: Sequence[Any]
    switches: Sequence[Any]
    """Each trace's `Switches`."""
    strategy: Any
    first_taps: Mapping[int, str]
    """By the `tensor_id` of a variable's handle, the tap that it flows into first."""
    forms: frozenset[Form]
    """Of the tensors that are measured outside XLA."""

    @cached_property
    def loss_terms(self) -> list[list[Slot]]:
        """Of the losses whose value was seen."""
        events: Any = self.outline.events
        terms = ([term for at in own for term in events[at].terms] for own in self.outline.losses())
        return list(filter(None, terms))

    @cached_property
    def trained(self) -> frozenset[int]:
        losses = (event for event in self.outline.events if isinstance(event, Loss))
        return frozenset(id(one.variable) for loss in losses for one in loss.gradients)


@dataclass(eq=False)
class SeenFunction:
    """A call of a traced function, which ran as its twin."""

    outlined: Outlined
    replica: int
    within: tuple[SeenCall, ...]
    arguments: Sequence[Any]
    results: Sequence[Any]
    tensors: Sequence[Any]


Sighting = SeenCall | SeenInput | SeenLoss | SeenTerm | SeenFunction

TENSOR_TYPES = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def stored_values(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor | tf.IndexedSlices) else tensor


def is_dense(tensor: Any) -> bool:
    """Whether it is a plain tensor or array of real numbers."""
    if isinstance(tensor, np.ndarray):
        return measuring.is_real(tensor.dtype)
    return isinstance(tensor, tf.Tensor) and is_real(tensor)


class TensorFlowDialect:
    types: tuple[type, ...] = TENSOR_TYPES
    values, shape = staticmethod(stored_values), staticmethod(static_shape)
    is_dense = staticmethod(is_dense)

    def key(self, tensor: Any) -> int:
        return -id(tensor) if isinstance(tensor, np.ndarray) else tensor_id(stored_values(tensor))


DIALECT = TensorFlowDialect()
