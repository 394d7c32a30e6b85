"""Which call of one model stands for which of another, going by their make-up and their order."""

import string
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.facts import LayerRole
from tb_layerlens.records.names import ACTIVATION, DATA_KINDS, WEIGHT, Key
from tb_layerlens.records.structure import Layer, known_size

VAGUE = (None, LayerRole.CUSTOM, LayerRole.CONTAINER)
_MOST_ALIGNED = 1_000**2
"""Pairs of calls. Aligning takes time in proportion to them."""

_Calls = dict[str, str]
_Trait = Callable[["Model", str], Hashable]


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
        self.stems = Counter(map(_stem, structure.layers))
        first = data.table(WEIGHT, ("min", "max"), steps=data.steps[:1])
        extremes = np.hstack([first["min"], first["max"]]).tolist()
        self._extremes = dict(zip(first.names, map(tuple, extremes), strict=True))

    def role(self, key: Key) -> LayerRole | None:
        layer = self.layers.get(self.series[key].layer)
        return layer.role if layer and key.kind not in DATA_KINDS else None

    def stem(self, key: Key) -> str | None:
        """Of its layer's name, if that only tells a place, as `2` and `re_lu_1` do."""
        layer = self.layers.get(self.series[key].layer)
        return _stem(layer) if layer else None

    def output_size(self, name: str) -> int | None:
        logged = (self.series.get(Key(one, ACTIVATION)) for one in self.calls[name].outputs[:1])
        return next((known_size(one.example_shape) for one in logged if one), None)

    def kind(self, name: str) -> LayerRole | None:
        return self.calls[name].layer.role

    def make_up(self, name: str) -> Hashable:
        """What stays the same in another framework, whatever its order of axes."""
        layer = self.calls[name].layer
        function = layer.function if layer.role is LayerRole.ACTIVATION else None
        kernels = sum(known_size(one.shape) for one in self._kernels(name))
        return layer.role, function, kernels or self.output_size(name)

    def first_values(self, name: str) -> Hashable:
        """Its kernels' extremes, which are the same in a port that starts from the same weights."""
        extremes = tuple(self._extremes.get(one.name) for one in self._kernels(name))
        return extremes and (self.make_up(name), extremes)

    def activated(self, name: str, function: str | None) -> str | None:
        """The call that applies `function` to this one's output, if nothing else uses that."""
        users = [self.calls.get(one) for one in self.users[name]]
        layer = users[0].layer if len(users) == 1 and users[0] else None
        applies = layer and layer.role is LayerRole.ACTIVATION and layer.function == function
        return self.users[name][0] if applies else None

    def is_last(self, name: str) -> bool:
        return not any(one in self.calls for one in self.users[name])

    def _kernels(self, name: str) -> list[Series]:
        return [one for one in self.weights.get(self.calls[name].layer.name, ()) if one.is_matrix]


def aligned_port(own: Model, theirs: Model, known: _Calls) -> _Calls:
    """Parallel branches may run in another order there, so values and edges come before that."""
    found = known | _unique(own, own.calls, theirs, theirs.calls, Model.first_values, known)
    waiting = list(found.items())
    for a, b in waiting:
        following = _unique(own, own.users[a], theirs, theirs.users[b], Model.make_up, found)
        found |= following
        waiting += following.items()
    return found | _in_order(own, theirs, Model.make_up, found)


def aligned_variant(own: Model, theirs: Model, known: _Calls) -> _Calls:
    """Its layers may also be wider, or have another function."""
    found, taken = dict(known), set(known.values())
    for kind in set(map(own.kind, own.calls)) - {*VAGUE}:
        names = [name for name in own.calls if own.kind(name) is kind and name not in known]
        free = [name for name in theirs.calls if theirs.kind(name) is kind and name not in taken]
        found |= zip(names, free, strict=True) if len(names) == len(free) else ()
    found |= _in_order(own, theirs, Model.make_up, found)
    return found | _in_order(own, theirs, Model.kind, found)


def _stem(layer: Layer) -> str | None:
    stem = layer.name.rpartition("/")[2].replace("_", "").rstrip(string.digits)
    return stem if layer.role not in VAGUE and stem in ("", layer.class_name.lower()) else None


def _unique(
    own: Model,
    names: Iterable[str],
    theirs: Model,
    their_names: Iterable[str],
    trait: _Trait,
    known: Mapping[str, str],
) -> _Calls:
    """The free calls that alone have their trait, on both sides."""
    sides: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for at, (model, listed, taken) in enumerate(
        ((own, names, {*known}), (theirs, their_names, {*known.values()}))
    ):
        for name in listed:
            if name in model.calls and (value := trait(model, name)) and name not in taken:
                sides[value][at].append(name)
    return {a[0]: b[0] for a, b in sides.values() if len(a) == len(b) == 1}


def _in_order(own: Model, theirs: Model, trait: _Trait, known: Mapping[str, str]) -> _Calls:
    names, their_names, taken = list(own.calls), list(theirs.calls), set(known.values())
    if len(names) * len(their_names) > _MOST_ALIGNED:
        return {}
    matcher = SequenceMatcher(
        a=[known.get(name) or (trait(own, name),) for name in names],
        b=[name if name in taken else (trait(theirs, name),) for name in their_names],
        autojunk=False,
    )
    blocks = matcher.get_matching_blocks()
    return {names[a + at]: their_names[b + at] for a, b, size in blocks for at in range(size)}
