"""The catalog: which tensors a writer has logged, in execution order, and their ids."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tb_layerlens.records.format import MAX_SERIES
from tb_layerlens.records.names import Key
from tb_layerlens.records.structure import Shape, shape_from_json

H = TypeVar("H", bound=Hashable)


@dataclass(frozen=True)
class Series:
    """One tensor across steps."""

    name: str
    kind: str
    layer: str
    """The layer that gives out or holds the tensor."""
    shape: Shape
    """When it was first logged."""
    dtype: str

    @property
    def key(self) -> Key:
        return Key(self.name, self.kind)


def catalog_to_json(entries: Iterable[tuple[int, Series]]) -> dict[str, Any]:
    return {"series": [{"id": number, **vars(series)} for number, series in entries]}


def catalog_from_json(data: Mapping[str, Any]) -> list[tuple[int, Series]]:
    entries = [
        (
            int(s["id"]),
            Series(
                str(s["name"]),
                str(s["kind"]),
                str(s["layer"]),
                shape_from_json(s["shape"]),
                str(s["dtype"]),
            ),
        )
        for s in data["series"]
    ]
    if len(entries) > MAX_SERIES or not all(0 <= number < MAX_SERIES for number, _ in entries):
        raise ValueError(f"more tensors than the limit of {MAX_SERIES:,}")
    return entries


def weave(order: Sequence[H], seen: Iterable[H]) -> list[H]:
    """`order`, with each new item of `seen` put before the known item that followed it."""
    known = set(order)
    before: dict[H, list[H]] = {}
    waiting: list[H] = []
    for item in dict.fromkeys(seen):
        if item not in known:
            waiting.append(item)
        elif waiting:
            before[item], waiting = waiting, []
    return [item for anchor in order for item in (*before.get(anchor, ()), anchor)] + waiting
