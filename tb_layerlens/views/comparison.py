"""How two runs relate: which tensors they share, and where they part."""

from collections.abc import Container
from typing import Any

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.curves import VALIDATION_PREFIX
from tb_layerlens.records.facts import LayerRole, WeightRole
from tb_layerlens.records.names import ACTIVATION, DATA_KINDS, Key
from tb_layerlens.views.alignment import Model
from tb_layerlens.views.counterparts import is_port
from tb_layerlens.views.matching import match
from tb_layerlens.views.parting import find_parting

_SAME_SCORE = 0.01
"""Of its size. A port's moving variances differ a little, and its validation with them."""
_LAYERS_EVERYWHERE = (LayerRole.ACTIVATION, LayerRole.NORMALIZATION, LayerRole.BATCH_NORMALIZATION)
"""A port may do the work of others, such as adding and pooling, with plain ops."""


def compare_runs(data: RunData, other: RunData) -> dict[str, Any]:
    partners = match(data, other)
    common = sorted(set(data.steps) & set(other.steps))
    own = {data.series[key].layer for key in partners}
    theirs = {other.series[Key(name, key.kind)].layer for key, name in partners.items()}
    unmatched = [key for key in data.series if key not in partners]
    # PyTorch keeps the unbiased variance of a batch, and Keras the plain one.
    left_out = WeightRole.MOVING_VARIANCE if (in_port := is_port(data, other)) else None
    judged = {k: name for k, name in partners.items() if not _has_role(data.series[k], left_out)}
    parting = find_parting(data, other, judged, common)
    built = None
    if parting and parting.kind == ACTIVATION:
        built = {
            "here": _leading_to(data, parting.name, own, in_port),
            "there": _leading_to(other, partners[Key(parting.name, ACTIVATION)], theirs, in_port),
        }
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
        "built": built,
        "validation": None if parting else _first_other_score(data, other),
    }


def _has_role(series: Series, role: WeightRole | None) -> bool:
    return series.weight is not None and series.weight.role is role


def _layers_without(data: RunData, matched: set[str]) -> list[str]:
    layers = dict.fromkeys(series.layer for series in data.series.values())
    return [layer for layer in layers if layer not in matched]


def _leading_to(
    data: RunData, output: str, paired: Container[str], in_port: bool
) -> dict[str, Any]:
    """An output's function, and the layers just before it that only this run has."""
    model = data.derived(Model)
    call = model.call_of.get(output)
    before = (model.calls[name].layer for name, users in model.users.items() if call in users)
    telling = (one for one in before if not in_port or one.role in _LAYERS_EVERYWHERE)
    return {
        "function": model.calls[call].layer.function if call else None,
        "after": [one.name for one in telling if one.name not in paired],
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
