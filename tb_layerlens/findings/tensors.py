"""The statistics of all tensors of one kind, as arrays."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import (
    ACTIVATION,
    ACTIVATION_GRADIENT,
    INPUT,
    TARGET,
    UPDATE,
    WEIGHT,
    WEIGHT_GRADIENT,
)

_MOMENTS = ("count", "mean", "std")
_COLUMNS = {
    ACTIVATION: (*_MOMENTS, "zero", "min", "max", "example_spread"),
    ACTIVATION_GRADIENT: (*_MOMENTS, "zero", "min", "max", "flags"),
    WEIGHT: (*_MOMENTS, "min", "max"),
    WEIGHT_GRADIENT: (*_MOMENTS, "zero", "min", "max", "flags"),
    UPDATE: (*_MOMENTS, "zero", "min", "max", "flags"),
    INPUT: (*_MOMENTS, "min", "max"),
    TARGET: (*_MOMENTS, "zero"),
}


class Tensors:
    """Those of one kind. Each array is tensors × steps, with NaN where nothing was logged."""

    def __init__(self, data: RunData, kind: str, steps: Sequence[int]) -> None:
        self.series: Sequence[Series] = [s for s in data.series.values() if s.kind == kind]
        self.row = {series.name: at for at, series in enumerate(self.series)}
        self._table = data.table(kind, _COLUMNS[kind], list(self.row), steps)

    def __getitem__(self, column: str) -> Array:
        return self._table[column]

    @cached_property
    def rms(self) -> Array:
        """The typical size of a value."""
        rms: Array = np.hypot(self["mean"], self["std"])
        return rms

    @cached_property
    def norm(self) -> Array:
        norm: Array = self.rms * np.sqrt(self["count"])
        return norm

    @cached_property
    def zero_share(self) -> Array:
        share: Array = self["zero"] / self["count"]
        return share

    def aligned(self, values: Array, names: Sequence[str]) -> Array:
        """The rows of `values` for `names`, with NaN for names that are not here."""
        padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
        rows: Array = padded[np.array([self.row.get(name, -1) for name in names], np.int64)]
        return rows
