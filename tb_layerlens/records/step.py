"""The seam between running a step and writing it: nothing behind it knows a framework."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import Absence, Array, Measurement, Stats
from tb_layerlens.records.names import Key
from tb_layerlens.records.packed import Packed, pack, rows_of, unpack
from tb_layerlens.records.structure import Structure


class Document(NamedTuple):
    topic: str
    body: Mapping[str, Any]
    attachment: bytes = b""


@dataclass(frozen=True)
class Measurements:
    """In execution order. Steps that share one `series` object are written faster."""

    series: Sequence[Series] = ()
    packed: Sequence[Packed] = ()

    @staticmethod
    def of(pairs: Iterable[tuple[Series, Measurement]]) -> "Measurements":
        return Measurements(*zip(*((series, pack(found)) for series, found in pairs), strict=True))

    def __len__(self) -> int:
        return len(self.series)

    @cached_property
    def rows(self) -> Array:
        return rows_of(self.packed)

    @cached_property
    def non_finite(self) -> list[tuple[Series, Stats]]:
        """The tensors that hold a NaN or an infinity."""
        found = np.flatnonzero(self.rows["nan"] | self.rows["inf"])
        return [(self.series[at], unpack(self.packed[at]).stats) for at in found.tolist()]


@dataclass(frozen=True)
class StepRecord:
    """All or part of what is known of one step. It counts as logged if it has measurements."""

    step: int
    measurements: Measurements = Measurements()
    metrics: Mapping[str, float] = field(default_factory=dict)
    structure: Structure | None = None
    absences: Mapping[Key, Absence] = field(default_factory=dict)
    snapshot: Mapping[Key, Array] = field(default_factory=dict)
    """Nobody may change these arrays afterwards."""
    documents: Sequence[Document] = ()
