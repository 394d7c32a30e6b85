"""Pairs tensors by what they are, where names do not tell: in a port, or a shifted `Sequential`."""

import math
import string
from collections.abc import Hashable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.facts import LINEAR, LayerRole, WeightRole
from tb_layerlens.records.names import (
    ACTIVATION,
    DATA_KINDS,
    PER_EXAMPLE_KINDS,
    WEIGHT,
    WEIGHT_KINDS,
    Key,
)
from tb_layerlens.records.structure import Layer, Shape

_VAGUE = (None, LayerRole.CUSTOM, LayerRole.CONTAINER)
_WITHIN_LOSSES = ("softmax", "sigmoid", "log_softmax")
_MOST_ALIGNED = 1_000**2
"""Pairs of calls. Aligning takes time in proportion to them."""


class _Call(NamedTuple):
    layer: Layer
    outputs: tuple[str, ...]


class Model:
    """A run's calls of innermost layers, in execution order."""

    def __init__(self, data: RunData) -> None:
        self.series, structure = data.series, data.structure
        self.layers = {layer.name: layer for layer in structure.layers}
        calls = {c.name: _Call(one, c.outputs) for one in structure.layers for c in one.calls}
        self.calls = {node.name: calls[node.name] for node in structure.nodes if node.name in calls}
        self.call_of = {out: name for name, call in self.calls.items() for out in call.outputs}
        self.users: dict[str, list[str]] = {name: [] for name in self.calls}
        for edge in structure.edges:
            self.users.get(edge.source, []).append(edge.target)
        self.weights: dict[str, list[Series]] = {}
        for series in data.series.values():
            if series.kind == WEIGHT and series.weight:
                self.weights.setdefault(series.layer, []).append(series)

    def role(self, key: Key) -> LayerRole | None:
        layer = self.layers.get(self.series[key].layer)
        return layer.role if layer and key.kind not in DATA_KINDS else None

    def is_unnamed(self, key: Key) -> bool:
        """Whether its layer's name only tells a place, as `2` and `re_lu_1` do."""
        layer = self.layers.get(self.series[key].layer)
        if layer is None or layer.role in _VAGUE:
            return False
        stem = layer.name.rpartition("/")[2].replace("_", "").rstrip(string.digits)
        return stem in ("", layer.class_name.lower())

    def signature(self, name: str) -> Hashable:
        """What stays the same in another framework, whatever its order of axes."""
        layer, outputs = self.calls[name]
        logged = (self.series.get(Key(one, ACTIVATION)) for one in outputs[:1])
        kernels = (_size(one.shape) for one in self.weights.get(layer.name, ()) if one.is_matrix)
        function = layer.function if layer.role is LayerRole.ACTIVATION else None
        return layer.role, function, sum(kernels), *(_size(x.example_shape) for x in logged if x)

    def activated(self, name: str, function: str | None) -> str | None:
        """The call that applies `function` to this one's output, if nothing else uses that."""
        users = [self.calls.get(one) for one in self.users[name]]
        layer = users[0].layer if len(users) == 1 and users[0] else None
        applies = layer and layer.role is LayerRole.ACTIVATION and layer.function == function
        return self.users[name][0] if applies else None

    def is_last(self, name: str) -> bool:
        return not any(one in self.calls for one in self.users[name])


def corrected(data: RunData, other: RunData, by_name: Mapping[Key, str]) -> dict[Key, str]:
    """`by_name` without the pairs of unlike layers, and with those that have other names."""
    own, theirs = data.derived(Model), other.derived(Model)
    pairs = {key: name for key, name in by_name.items() if not _are_unlike(own, theirs, key, name)}
    calls = _calls(own, theirs, pairs)
    partners = set(calls.values())
    is_in_order = list(calls.values()) == [name for name in theirs.calls if name in partners]
    if is_shifted := len(pairs) < len(by_name) or not is_in_order:
        pairs = {key: name for key, name in pairs.items() if not own.is_unnamed(key)}
        calls = _calls(own, theirs, pairs)
    if is_shifted or is_port(data, other):
        calls |= _aligned(own, theirs, calls)
    layers = {own.series[k].layer: theirs.series[Key(n, k.kind)].layer for k, n in pairs.items()}
    layers |= {own.calls[a].layer.name: theirs.calls[b].layer.name for a, b in calls.items()}
    for a, b in calls.items():
        if own.calls[a].layer.function != theirs.calls[b].layer.function:
            for key, _ in _outputs(own, theirs, {a: b}):
                pairs.pop(key, None)
    taken = {Key(name, key.kind) for key, name in pairs.items()}
    for key, name in (
        *_outputs(own, theirs, _at_the_same_stage(own, theirs, calls)),
        *_weights(own, theirs, layers),
        *_data(data, other),
    ):
        partner = Key(name, key.kind)
        if key not in pairs and partner not in taken and partner in other.series:
            pairs[key] = name
            taken.add(partner)
    return {key: pairs[key] for key in data.series if key in pairs}


def is_port(data: RunData, other: RunData) -> bool:
    frameworks = {data.structure.framework, other.structure.framework}
    return "torch" in frameworks and len(frameworks) > 1


def _are_unlike(own: Model, theirs: Model, key: Key, name: str) -> bool:
    roles = {own.role(key), theirs.role(Key(name, key.kind))}
    # One kind of normalisation in place of another is worth comparing.
    are_norms = roles == {LayerRole.NORMALIZATION, LayerRole.BATCH_NORMALIZATION}
    return len(roles) == 2 and roles.isdisjoint(_VAGUE) and not are_norms


def _calls(own: Model, theirs: Model, pairs: Mapping[Key, str]) -> dict[str, str]:
    outputs = ((name, Key(one, ACTIVATION)) for one, name in own.call_of.items())
    partners = ((name, theirs.call_of.get(pairs.get(key, ""))) for name, key in outputs)
    return {name: partner for name, partner in partners if partner}


def _aligned(own: Model, theirs: Model, known: Mapping[str, str]) -> dict[str, str]:
    names, their_names, taken = list(own.calls), list(theirs.calls), set(known.values())
    if len(names) * len(their_names) > _MOST_ALIGNED:
        return {}
    matcher = SequenceMatcher(
        a=[known.get(name) or own.signature(name) for name in names],
        b=[name if name in taken else theirs.signature(name) for name in their_names],
        autojunk=False,
    )
    blocks = matcher.get_matching_blocks()
    return {names[a + at]: their_names[b + at] for a, b, size in blocks for at in range(size)}


def _at_the_same_stage(own: Model, theirs: Model, calls: Mapping[str, str]) -> dict[str, str]:
    """A layer that ends in a function stands for the other's layer and the function after it."""
    found = {}
    for a, b in calls.items():
        function, their_function = own.calls[a].layer.function, theirs.calls[b].layer.function
        is_in_loss = function in _WITHIN_LOSSES or their_function in _WITHIN_LOSSES
        if function == their_function or LINEAR not in (function, their_function):
            found[a] = b
        elif function == LINEAR and (later := own.activated(a, their_function)):
            found[later] = b
        elif their_function == LINEAR and (later := theirs.activated(b, function)):
            found[a] = later
        elif not (is_in_loss and own.is_last(a) and theirs.is_last(b)):
            found[a] = b
    return found


def _outputs(own: Model, theirs: Model, calls: Mapping[str, str]) -> Iterator[tuple[Key, str]]:
    for a, b in calls.items():
        for output, name in zip(own.calls[a].outputs, theirs.calls[b].outputs, strict=False):
            yield from ((Key(output, kind), name) for kind in PER_EXAMPLE_KINDS)


def _weights(own: Model, theirs: Model, layers: Mapping[str, str]) -> Iterator[tuple[Key, str]]:
    for layer, partner in layers.items():
        both = own.weights.get(layer, []), theirs.weights.get(partner, [])
        for role in {one.weight.role for one in both[0] if one.weight} - {WeightRole.OTHER}:
            a, b = ([x for x in side if x.weight and x.weight.role is role] for side in both)
            if [_size(one.shape) for one in a] == [_size(one.shape) for one in b]:
                named = zip(a, b, strict=True)
                yield from ((Key(x.name, kind), y.name) for x, y in named for kind in WEIGHT_KINDS)


def _data(data: RunData, other: RunData) -> Iterator[tuple[Key, str]]:
    for kind in DATA_KINDS:
        a, b = ([run.series[Key(name, kind)] for name in run.names(kind)] for run in (data, other))
        if [_size(one.example_shape) for one in a] == [_size(one.example_shape) for one in b]:
            yield from ((x.key, y.name) for x, y in zip(a, b, strict=True))


def _size(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape)
