"""How two runs relate: which tensors they share, and where they part."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.curves import VALIDATION_PREFIX
from tb_layerlens.records.facts import WeightRole
from tb_layerlens.records.names import ACTIVATION, DATA_KINDS, Key
from tb_layerlens.views.counterparts import Model, is_port
from tb_layerlens.views.matching import match
from tb_layerlens.views.parting import Parting, find_parting

_SAME_SCORE = 0.01
"""Of its size. A port's moving variances differ a little, and its validation with them."""


def compare_runs(data: RunData, other: RunData) -> dict[str, Any]:
    partners = match(data, other)
    common = sorted(set(data.steps) & set(other.steps))
    own = {data.series[key].layer for key in partners}
    theirs = {other.series[Key(name, key.kind)].layer for key, name in partners.items()}
    unmatched = [key for key in data.series if key not in partners]
    # PyTorch keeps the unbiased variance of a batch, and Keras the plain one.
    left_out = WeightRole.MOVING_VARIANCE if is_port(data, other) else None
    judged = {k: name for k, name in partners.items() if not _has_role(data.series[k], left_out)}
    parting = find_parting(data, other, judged, common)
    return {
        "renamed": list(
            {key.name: name for key, name in partners.items() if name != key.name}.items()
        ),
        "unmatched": unmatched,
        "not_compared": [*dict.fromkeys(k.name for k in unmatched if data.series[k].layer in own)],
        "only_here": _layers_without(data, own),
        "only_there": _layers_without(other, theirs),
        "matched_layers": len({data.series[k].layer for k in partners if k.kind not in DATA_KINDS}),
        "common_steps": len(common),
        "parting": parting,
        "built": parting and _how_built(data, other, partners, parting),
        "validation": None if parting else _first_other_score(data, other),
    }


def _has_role(series: Series, role: WeightRole | None) -> bool:
    return series.weight is not None and series.weight.role is role


def _layers_without(data: RunData, matched: set[str]) -> list[str]:
    layers = dict.fromkeys(series.layer for series in data.series.values())
    return [layer for layer in layers if layer not in matched]


def _how_built(
    data: RunData, other: RunData, partners: Mapping[Key, str], parting: Parting
) -> dict[str, Any] | None:
    """At an output where they part: each run's function, and the layers before it of its own."""
    if parting.kind != ACTIVATION:
        return None
    outputs = {key.name: name for key, name in partners.items() if key.kind == ACTIVATION}
    return {
        "here": _leading_to(data.derived(Model), parting.name, outputs),
        "there": _leading_to(other.derived(Model), outputs[parting.name], {*outputs.values()}),
    }


def _leading_to(model: Model, output: str, paired: Container[str]) -> dict[str, Any]:
    call = model.call_of.get(output)
    before = (name for name, users in model.users.items() if call in users)
    return {
        "function": model.calls[call].layer.function if call else None,
        "after": [
            name
            for name in before
            if not any(one in paired for one in model.calls[name].outputs)
            if model.calls[name].layer.name not in model.weights
        ],
    }


def _first_other_score(data: RunData, other: RunData) -> dict[str, Any] | None:
    for name in data.curves:
        if name.startswith(VALIDATION_PREFIX) and name in other.curves:
            (steps, own), (their_steps, theirs) = data.curves[name], other.curves[name]
            common, here, there = np.intersect1d(steps, their_steps, return_indices=True)
            own, theirs = own[here], theirs[there]
            for at in np.flatnonzero(~np.isclose(own, theirs, _SAME_SCORE, 0, equal_nan=True))[:1]:
                values = {"own": float(own[at]), "other": float(theirs[at])}
                return {"name": name, "step": int(common[at]), **values}
    return None
