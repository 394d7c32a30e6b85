"""What is kept of the outputs of a step's calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from tb_layerlens.backends.keras.dense.arrays import is_real
from tb_layerlens.backends.keras.sightings import suffixed
from tb_layerlens.backends.torch.modules import facts, holding
from tb_layerlens.backends.torch.modules.sightings import Kept
from tb_layerlens.backends.torch.reducing import Reducer
from tb_layerlens.capture.observed import Measured
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.packed import rows_of


class Keeper:
    """Without a reducer, as in a probe, tensors are kept whole."""

    def __init__(self, reducer: Reducer | None) -> None:
        self.reducer = reducer
        self._undecided: list[tuple[Kept, Any]] | None = None

    def doubt_layouts(self) -> None:
        """An embedding does not know whether time comes first, but a later recurrent layer does."""
        self._undecided = self._undecided or []

    def decide_layouts(self, time_and_batch: tuple[int, ...] | None = None) -> None:
        undecided, self._undecided = self._undecided, None
        for kept, tensor in undecided or ():
            if tensor.shape[:2] == time_and_batch:
                kept.axes = facts.TIME_FIRST
            self.keep_activation(tensor, kept)

    def keep_activation(self, tensor: Any, kept: Kept) -> None:
        if self._undecided is not None and tensor.ndim == 3 and kept.axes == Axes():
            self._undecided.append((kept, tensor.detach().clone()))
        elif self.reducer:
            kept.activation = self.reducer.batch(tensor, kept.axes, has_units=True)
        else:
            kept.activation = tensor.detach().clone()

    def gradient(self, gradient: Any, kept: Kept, scale: Any) -> Any:
        if self.reducer:
            return self.reducer.batch(gradient, kept.axes, has_units=False, scale=scale)
        return gradient.clone()


def is_known_spoilt(kept: Kept) -> bool:
    """Whether the host has found a NaN or an infinity in it. A device's finding comes later."""
    summary = getattr(kept.activation, "summary", None)
    if not isinstance(summary, Measured):
        return False
    row = rows_of([summary.packed])[0]
    return bool(row["nan"] or row["inf"])


def is_measurable(tensor: Any) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or holding.why_unread(tensor))
        and is_real(tensor)
    )


def named_tensors(nest: Any) -> list[tuple[str, Any]]:
    """Each with its suffix, such as `:0` or `:logits`."""
    if isinstance(nest, torch.Tensor):
        return [("", nest)]
    found = suffixed(_plain(nest), (torch.Tensor,))
    return [
        (suffix, one)
        for suffix, one in found
        if isinstance(one, torch.Tensor) and not one.is_nested
    ]


def _plain(nest: Any) -> Any:
    if isinstance(nest, PackedSequence):
        return nest.data
    if isinstance(nest, Mapping):
        return {key: _plain(part) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        return list(map(_plain, nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {one.name: _plain(getattr(nest, one.name, None)) for one in dataclasses.fields(nest)}
    return nest
