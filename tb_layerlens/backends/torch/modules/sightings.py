"""What the listener sees of a step. None of it keeps a tensor of the step alive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tb_layerlens.backends.torch.modules.tree import Node, Weight
from tb_layerlens.capture.observed import LossSettings
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.structure import Shape

Marks = dict[object, Callable[[], Any]]
"""Weak references to gradients, by their ids and versions."""


@dataclass(eq=False)
class Phase:
    """The backward passes that lead up to one optimizer's step: one for each micro-batch."""

    losses: list[float] = field(default_factory=list)
    scale: Any = None
    """The loss scale, as a tensor."""
    scale_now: Callable[[], float] = lambda: 1.0
    optimizers: list[Any] = field(default_factory=list)
    """Those that stepped after it."""
    sources: set[Any] = field(default_factory=set)
    """What flowed into its losses."""
    gradients: dict[Weight, Any] = field(default_factory=dict)
    """A summary, `Sparse`, or in a probe the tensor. None if the loss does not depend on it."""
    was_skipped: bool | None = None
    """Set where a scaler skips steps that overflow."""
    left_over: dict[int, list[list[Callable[[], float]]]] = field(default_factory=dict)
    """By an optimizer's id, for each backward pass, checks of whether its weights had gradients."""
    earlier_gradients: Marks = field(default_factory=dict)
    """The marks of those that lay on the weights when it began."""


@dataclass(frozen=True)
class Sparse:
    values: Any
    rows: Any


@dataclass(eq=False)
class Pass:
    """A call from outside the model. It belongs to the step once a backward pass has reached it."""

    phase: Phase | None = None
    micro_batch: int = 0
    earlier: set["Pass"] = field(default_factory=set)
    """Those whose outputs it took."""


@dataclass(eq=False)
class Kept:
    """What is left of a tensor that calls give out: `Reduced`, or in a probe all of it."""

    axes: Axes
    activation: Any = None
    gradients: dict[Phase, Any] = field(default_factory=dict)
    why_ungraded: Absence | None = None
    """Set if no backward pass can reach it."""


@dataclass(eq=False)
class SeenPort:
    suffix: str
    shape: Shape
    kept: Kept | None = None


@dataclass(eq=False)
class SeenCall:
    layer: Node | str
    within: tuple["SeenCall", ...]
    of_pass: Pass
    inputs: list[SeenPort]
    sources: frozenset[Any]
    outputs: list[SeenPort] = field(default_factory=list)
    is_leaf: bool = True
    attention: list[Any] = field(default_factory=list)
    inputs_finite: Any = None
    last_function: tuple[Any, str, bool] | None = None
    """Of a module without children: the `Trail` and name of the activation function that it called
    last, and whether that took the module's own input."""


@dataclass(eq=False)
class SeenOutput:
    """One output of a leaf call, as a source of other tensors."""

    call: SeenCall
    position: int

    @property
    def of_pass(self) -> Pass:
        return self.call.of_pass


@dataclass(eq=False)
class SeenInput:
    name: str
    values: Any
    of_pass: Pass


@dataclass(eq=False)
class SeenTerm:
    """A call of a loss function."""

    settings: LossSettings
    predictions: Any
    targets: Any
    unit_axis: int
    output: SeenOutput | None
    of_pass: Pass


Sighting = SeenCall | SeenInput | SeenTerm


def drop_tensors(seen: Sighting) -> None:
    """Sightings hold each other, so their copies would last until Python next collects cycles."""
    if isinstance(seen, SeenInput):
        seen.values = None
    elif isinstance(seen, SeenTerm):
        seen.predictions = seen.targets = None
    else:
        seen.attention = []
        for kept in (port.kept for port in seen.outputs if port.kept):
            kept.activation, kept.gradients = None, {}
