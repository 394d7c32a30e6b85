"""The `loop` document: what a logged step showed of a hand-written loop's mistakes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Loop:
    """A logged step without this document had none of them."""

    keeps_gradients: bool = False
    """Whether the gradients of the step before were still there when the backward pass began."""
    unheld: tuple[str, ...] = ()
    """The weights that got a gradient, but that no optimizer holds."""
    in_eval: tuple[str, ...] = ()
    """The dropouts and batch normalisations of blocks that were trained in eval mode."""
    idle: tuple[str, ...] = ()
    """The weights that got a gradient, but whose optimizer has never stepped."""
    strangers: tuple[str, ...] = ()
    """Labels of modules that got a gradient but are in no model or optimizer."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Loop":
        lists = ("unheld", "in_eval", "idle", "strangers")
        named = (tuple(map(str, data.get(key, ()))) for key in lists)
        return Loop(bool(data["keeps_gradients"]), *named)
