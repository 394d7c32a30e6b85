"""Pairs the tensors of two runs."""

import re
from collections import defaultdict

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.names import BATCH_KINDS, Key
from tb_layerlens.records.structure import Shape
from tb_layerlens.views.counterparts import corrected

# Keras numbers unnamed layers across the whole process: a second model starts at dense_3.
_COUNTER = re.compile(r"_\d+(?=$|[/#:])")

Shapes = dict[str, Shape]


def match(data: RunData, other: RunData) -> dict[Key, str]:
    """For each tensor of `data` that `other` has too, its name there."""
    theirs = _families(other)
    names = {
        (per_example, name): partner
        for (per_example, stem), own in _families(data).items()
        for name, partner in _pair(own, theirs.get((per_example, stem), {})).items()
    }
    partners = {key: names.get((key.kind in BATCH_KINDS, key.name)) for key in data.series}
    found = {k: name for k, name in partners.items() if name and Key(name, k.kind) in other.series}
    return corrected(data, other, found)


def _families(data: RunData) -> dict[tuple[bool, str], Shapes]:
    """The names that differ only in counters, in execution order."""
    families: dict[tuple[bool, str], Shapes] = defaultdict(dict)
    for series in data.series.values():
        per_example = series.kind in BATCH_KINDS
        shape = series.example_shape if per_example else series.shape
        families[per_example, _COUNTER.sub("", series.name)].setdefault(series.name, shape)
    return families


def _pair(own: Shapes, theirs: Shapes) -> dict[str, str]:
    # Position goes first here: with shifted counters, the same name can mean another layer.
    if own.keys() != theirs.keys() and list(own.values()) == list(theirs.values()):
        return dict(zip(own, theirs, strict=True))
    pairs = {name: name for name in own if name in theirs}
    free: dict[Shape, list[str]] = defaultdict(list)
    for name in reversed(theirs):
        if name not in pairs:
            free[theirs[name]].append(name)
    for name, shape in own.items():
        if name not in pairs and free[shape]:
            pairs[name] = free[shape].pop()
    return pairs
