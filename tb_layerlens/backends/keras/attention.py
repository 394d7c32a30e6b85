"""A bounded sample of an attention's logits, as examples × heads × queries × keys."""

import math
from typing import Any, NamedTuple

import numpy as np

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.private import keras_ops
from tb_layerlens.capture.internals import sample_size

_GUESSED_SIZE = 128


class Scores(NamedTuple):
    """Logits that the step itself holds, with a mask that broadcasts to them."""

    logits: Any
    mask: Any = None
    is_grouped: bool = False
    """Whether they are examples × groups × heads of a group × queries × keys."""

    def sample(self) -> Any:
        ops, logits, mask = keras_ops(), self.logits, self.mask
        if not self.is_grouped and len(logits.shape) != 4:
            mask = mask if mask is None else _as_heads(ops.broadcast_to(mask, ops.shape(logits)))
            logits = _as_heads(logits)
        heads = logits.shape[1] * logits.shape[2] if self.is_grouped else logits.shape[1]
        examples, rows = _chosen(heads, logits.shape[-1], ops.shape(logits)[-2])
        logits = ops.cast(_part(logits, examples, rows, len(logits.shape)), "float32")
        logits = _masked(logits, mask, examples, rows)
        if not self.is_grouped:
            return logits
        shape = ops.shape(logits)
        return ops.reshape(logits, [shape[0], heads, *shape[3:]])


class Product(NamedTuple):
    """A fused attention's arguments. Queries and keys are examples × places × heads × depth."""

    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    scale: Any = None
    is_causal: bool = False
    flash_attention: Any = None
    attn_logits_soft_cap: Any = None

    def sample(self) -> Any:
        ops, (heads, depth) = keras_ops(), self.query.shape[2:]
        examples, rows = _chosen(heads, self.key.shape[1], ops.shape(self.query)[1])
        query = ops.cast(ops.take(self.query[:examples], rows, axis=1), "float32")
        key = ops.cast(self.key[:examples], "float32")
        if key.shape[2] != heads:  # Groups of query heads share a key head.
            key = ops.repeat(key, heads // key.shape[2], axis=2)
        logits = ops.einsum("bqhd,bkhd->bhqk", query, key)
        logits = logits * ops.cast(depth**-0.5 if self.scale is None else self.scale, "float32")
        if self.bias is not None:
            logits = logits + ops.cast(_part(self.bias, examples, rows), "float32")
        if cap := self.attn_logits_soft_cap:
            logits = cap * ops.tanh(logits / cap)
        if self.is_causal:
            places = ops.arange(ops.shape(key)[1], dtype="int32")
            logits = ops.where(rows[:, None] >= places, logits, -math.inf)
        return _masked(logits, self.mask, examples, rows)


class Sampled(NamedTuple):
    """What is left of either kind, once the step may free its tensors."""

    logits: Any

    def sample(self) -> Any:
        return self.logits


def scores_given_to(layer: Any, caller: Any, inputs: Any, mask: Any = None, **_: Any) -> Any:
    """None unless it is the softmax of an attention layer that is not Keras' own, as KerasHub's.

    Such layers share no base class, so only their names tell them.
    """
    if "Attention" not in type(caller).__name__ or private.shows_attention(caller):
        return None
    rank, axes = len(inputs.shape), np.ravel(layer.axis).tolist()
    is_over_keys = rank in (4, 5) and axes in ([-1], [rank - 1])
    return Scores(inputs, mask, is_grouped=rank == 5) if is_over_keys else None


def _chosen(heads: int | None, keys: int | None, queries: Any) -> tuple[int, Any]:
    """How many examples, and which queries: evenly spaced, up to the last."""
    examples, wanted = sample_size(heads or _GUESSED_SIZE, keys or _GUESSED_SIZE)
    count = (
        min(queries, wanted) if isinstance(queries, int) else keras_ops().minimum(queries, wanted)
    )
    return examples, (keras_ops().arange(count, dtype="int32") + 1) * queries // count - 1


def _part(tensor: Any, examples: int, rows: Any, rank: int = 4) -> Any:
    """Of a tensor that broadcasts to the logits."""
    ops = keras_ops()
    tensor = ops.convert_to_tensor(tensor)[(None,) * (rank - len(tensor.shape))][:examples]
    return ops.take(tensor, ops.minimum(rows, ops.shape(tensor)[-2] - 1), axis=rank - 2)


def _masked(logits: Any, mask: Any, examples: int, rows: Any) -> Any:
    ops = keras_ops()
    if mask is None:
        return logits
    mask = _part(mask, examples, rows, len(logits.shape))
    return ops.where(ops.cast(mask, "bool"), logits, -math.inf)


def _as_heads(tensor: Any) -> Any:
    """Without an axis of heads there is one. Several axes of places become one."""
    rank, shape = len(tensor.shape), keras_ops().shape(tensor)
    if rank <= 4:
        return tensor if rank == 4 else tensor[:, None] if rank == 3 else tensor[:, None, None]
    return keras_ops().reshape(
        tensor, [shape[0], shape[1], math.prod(shape[2 : 1 + rank // 2]), -1]
    )
