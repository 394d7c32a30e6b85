"""What Keras' own layers call their weights and their inner layers.

A `.keras` or `.weights.h5` file only numbers a layer's weights, and files from before Keras 3.6
name a layer only by its class or by the attribute that held it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tb_layerlens.checkpoints.naming import without_counter

_KERNEL = ("kernel", "bias")
_CELL = ("kernel", "recurrent_kernel", "bias")
_BATCH_NORM = ("gamma", "beta", "moving_mean", "moving_variance")
_WEIGHTS = {
    r"dense|einsumdense|(depthwise)?conv[123]d(transpose)?|locallyconnected[12]d": _KERNEL,
    r"separableconv[12]d": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"(lstm|gru|simplernn|convlstm([123]d)?)cell": _CELL,
    r"(sync)?batchnormalization": _BATCH_NORM,
    r"(layer|group|instance)normalization": ("gamma", "beta"),
    r"rmsnormalization|(additive)?attention": ("scale",),
    r"normalization": ("mean", "variance", "count"),
    r"(position)?embedding": ("embeddings",),
    r"reversibleembedding": ("embeddings", "reverse_embeddings"),
    r"prelu": ("alpha",),
    r"spectralnormalization": ("vector_u",),
}
_SWITCHES = {"gamma": "scale", "beta": "center"}
_ATTENTION = {
    "query_dense": "query",
    "key_dense": "key",
    "value_dense": "value",
    "output_dense": "attention_output",
}
_CELLS = {"lstm": "lstm_cell", "gru": "gru_cell", "simplernn": "simple_rnn_cell"}
_MOST_NESTING = 50


@dataclass(frozen=True)
class Layer:
    """As much as is known of one saved layer."""

    name: str = ""
    kind: str = ""
    """Its class in lower case without underscores; empty if the file does not say."""
    config: dict[str, Any] = field(default_factory=dict)
    layers: tuple["Layer", ...] = ()

    @staticmethod
    def from_config(saved: object, depth: int = 0) -> "Layer":
        if not isinstance(saved, dict) or depth > _MOST_NESTING:
            return Layer()
        config = saved.get("config")
        config = config if isinstance(config, dict) else {"layers": config}
        listed = config.get("layers") or config.get("cells")
        inner = tuple(
            Layer.from_config(item, depth + 1)
            for item in (listed if isinstance(listed, list) else ())
            if isinstance(item, dict) and not str(item.get("module")).startswith("keras.src.ops")
        )
        name = config.get("name")
        kind = _kind(str(saved.get("class_name", "")).rpartition(">")[2])
        return Layer(name if isinstance(name, str) else "", kind, config, inner)

    def member(self, group: str) -> "Layer":
        """The layer of a list that was saved as `group`: its class, and a counter for repeats."""
        stem, counter = re.fullmatch(r"(.*?)(?:_(\d{1,9}))?", group, re.DOTALL).groups()  # type: ignore[union-attr]
        found = self._counted.get((_kind(stem), int(counter or 0)))
        return found or Layer(group, _kind(stem))

    def attribute(self, group: str) -> "Layer":
        """The layer that was held as the attribute `group`."""
        plain = group.lstrip("_")
        if plain in ("forward_layer", "backward_layer"):
            side = plain.removesuffix("layer")
            inner = Layer.from_config(self.config.get(plain) or self.config.get("layer"))
            name = inner.name if inner.name.startswith(side) else side + (inner.name or "layer")
            return Layer(name, inner.kind, inner.config)
        described = Layer.from_config(self.config.get(plain))
        if described.name:
            return described
        if plain == "cell" and self.kind in _CELLS:
            return Layer(_CELLS[self.kind], f"{self.kind}cell")
        if plain in _ATTENTION and "attention" in self.kind:
            return Layer(_ATTENTION[plain], "einsumdense")
        return Layer(plain)

    @cached_property
    def _counted(self) -> dict[tuple[str, int], "Layer"]:
        counted, seen = {}, Counter[str]()
        for layer in self.layers:
            counted[layer.kind, seen[layer.kind]] = layer
            seen[layer.kind] += 1
        return counted

    def weight_names(self, shapes: Sequence[tuple[int, ...]]) -> Sequence[str]:
        """Names for weights of these shapes, in order; empty where they cannot be known."""
        names = _known(self.kind) if self.kind else self._by_looks(shapes)
        names = [n for n in names if self.config.get(_SWITCHES.get(n, ""), True)]
        if names == list(_BATCH_NORM) and len(shapes) < len(names):
            names = names[-len(shapes) :]  # With no config: `scale` is the one usually off.
        if names == list(_KERNEL) and len(shapes) > 1 and self.config.get("use_bias") is False:
            names = names[:1]
        policy = str(self.config.get("dtype"))
        if len(shapes) == len(names) + 1 and names and re.search(r"'int[48]", policy):
            names.append(f"{names[0]}_scale")
        return names if len(shapes) <= len(names) else ()

    def _by_looks(self, shapes: Sequence[tuple[int, ...]]) -> Sequence[str]:
        """For a layer held as an attribute, whose class the file does not give."""
        if by_name := _known(_kind(without_counter(self.name))):
            return by_name
        ranks = [len(shape) for shape in shapes]
        if set(ranks) == {1} and len(set(shapes)) == 1:
            return {2: _BATCH_NORM[:2], 4: _BATCH_NORM}.get(len(shapes), ())
        if ranks[:2] == [2, 2] and len({shape[-1:] for shape in shapes}) == 1:
            return _CELL if len(shapes) == 3 else ()
        if ranks == [2] and "emb" in self.name.lower():
            return ("embeddings",)
        has_bias = len(shapes) == 2 and 0 < ranks[1] < ranks[0]
        if has_bias and shapes[0][-ranks[1] :] == shapes[1]:
            return _KERNEL
        return _KERNEL if len(shapes) == 1 and ranks[0] > 1 else ()


def _kind(class_name: str) -> str:
    return re.sub(r"[\W_]", "", class_name).lower()


def _known(kind: str) -> Sequence[str]:
    return next((names for kinds, names in _WEIGHTS.items() if re.fullmatch(kinds, kind)), ())
