"""The seam between running a step and writing it: nothing behind it knows a framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import Absence, Array, Measurement
from tb_layerlens.records.names import Key
from tb_layerlens.records.structure import Structure


class Document(NamedTuple):
    topic: str
    body: Mapping[str, Any]
    attachment: bytes = b""


@dataclass(frozen=True)
class StepRecord:
    """All or part of what is known of one step. It counts as logged if it has measurements."""

    step: int
    measurements: Sequence[tuple[Series, Measurement]] = ()
    """In execution order."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    structure: Structure | None = None
    absences: Mapping[Key, Absence] = field(default_factory=dict)
    snapshot: Mapping[Key, Array] = field(default_factory=dict)
    """Nobody may change these arrays afterwards."""
    documents: Sequence[Document] = ()
