"""What the hooks see while a Keras step runs or is traced. These still hold the tensors."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tb_layerlens.backends import hooks
from tb_layerlens.backends.keras.attention import Product, Sampled, Scores
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.observed import Batch, LossSettings
from tb_layerlens.options import Options, Selection
from tb_layerlens.records.structure import Shape


class Dialect(Protocol):
    """How to tell what one of a framework's tensors is. All take NumPy's arrays too."""

    types: tuple[type, ...]

    def key(self, tensor: Any) -> int:
        """Tells it from the step's other tensors."""

    def values(self, tensor: Any) -> Any:
        """The dense tensor that holds its numbers."""

    def shape(self, tensor: Any) -> Shape: ...

    def is_dense(self, tensor: Any) -> bool:
        """Whether it is a plain tensor of real numbers."""


@dataclass(frozen=True)
class Settings:
    """How much of a step to see."""

    names: Names
    dialect: Dialect
    layers: Selection
    examples: int
    snapshot_bytes: int
    on_device: bool
    """Whether tensors on a device are measured within the step, so that only summaries leave."""
    watches: bool = True
    """Whether to go back further than the step does: to outputs that no trained weight precedes."""
    is_probe: bool = False
    is_validation: bool = False
    traces_nan: bool = False
    compiled_rows: int | None = None
    """The batch size for which the kernel is compiled within a step that itself is not."""

    def room_for_weights(self, has_snapshot: bool) -> float:
        """For a `WeightKeeper`."""
        return math.inf if self.is_probe else self.snapshot_bytes * has_snapshot

    @staticmethod
    def of(
        options: Options, names: Names, dialect: Dialect, on_device: bool, **how: bool
    ) -> "Settings":
        examples, room = options.examples, options.max_snapshot_bytes
        return Settings(names, dialect, options.layers, examples, room, on_device, **how)


@dataclass(eq=False)
class SeenTensor:
    suffix: str
    tensor: Any
    values: Any
    """The dense tensor that holds its numbers."""
    mask: Any = None
    logits: Any = None
    is_taped: bool = False
    gradients: dict["SeenLoss", tuple[Any, bool]] = field(default_factory=dict)
    """From each loss that reaches it, and whether that is the gradient at the logits."""


@dataclass(eq=False)
class SeenCall:
    layer: Any
    replica: int
    within: tuple["SeenCall", ...]
    caller: Any
    is_selected: bool
    is_reachable: bool
    """False within a loop or branch body, whose tensors cannot leave it."""
    began: int
    """How many sightings there were when the call began."""
    inputs: Sequence[SeenTensor]
    outputs: Sequence[SeenTensor] = ()
    is_leaf: bool = True
    attention: list[Scores | Product | Sampled] = field(default_factory=list)
    variables_read: frozenset[int] = frozenset()
    """Of a tap, which holds no weights: the ids of the variables read since the tap before it."""


@dataclass(eq=False)
class SeenInput:
    name: str
    tensor: Any
    replica: int


@dataclass(eq=False)
class SeenLoss:
    replica: int
    targets: Sequence[Any]
    """Before loss scaling."""
    variables: Sequence[Any]
    gradients: list[Any]
    scale: Any = None
    skips_overflows: bool = False
    summed: dict[int, Any] = field(default_factory=dict)
    """By place in `gradients`: the sum over workers, where the step itself computed it."""
    is_hidden: bool = False
    """Whether its backward pass was out of sight, so that it is known only from the optimizer."""
    divisor: Any = None
    """For the activations' gradients, where the scale alone will not do."""

    @property
    def batch_scale(self) -> Any:
        return self.scale if self.divisor is None else self.divisor


@dataclass(eq=False)
class SeenTerm:
    """A call of a Keras loss."""

    replica: int
    settings: LossSettings
    unit_axis: int
    targets: Any
    predictions: Any


class Sightings:
    """The sightings of one step, or of one graph.

    `before_use` hears of layers, variables and optimizers before an eager step can change them.
    """

    def __init__(self, settings: Settings, before_use: Callable[[Any], None] | None = None) -> None:
        self.settings = settings
        self.before_use = before_use or (lambda _: None)
        self.seen: list[Any] = []
        self.optimizers: dict[int, Any] = {}
        self.failure: Exception | None = None

    def remove(self, sighting: Any) -> None:
        """Once the step has ended."""
        del self.seen[at := self.seen.index(sighting)]
        for one in self.seen[at:]:
            if isinstance(one, SeenCall) and one.began > at:
                one.began -= 1

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Our code is not listened to, and its failure does not reach the step."""
        try:
            with hooks.Listening(None):
                yield
        except Exception as error:
            self.failure = self.failure or error


def is_float(tensor: Any) -> bool:
    return "float" in str(tensor.dtype)


def labelled(nest: Any, types: Any, label: str = "") -> list[tuple[str, Any]]:
    """The tensors and arrays in a nest, each with its path, such as `:0` or `:image`."""
    if isinstance(nest, Mapping):
        parts = list(nest.items())
    elif isinstance(nest, list | tuple):
        parts = list(enumerate(nest))
    else:
        return [(label, nest)] if isinstance(nest, (*types, np.ndarray)) else []
    return [found for key, part in parts for found in labelled(part, types, f"{label}:{key}")]


def suffixed(nest: Any, types: Any) -> list[tuple[str, Any]]:
    """Like `labelled`, but a lone tensor needs no suffix, unless a dict gave it a key."""
    found = labelled(nest, types)
    if len(found) == 1 and not isinstance(nest, Mapping):
        return [("", found[0][1])]
    return found


def dense_among(named: Sequence[tuple[str, Any]], dialect: Dialect) -> Batch:
    found = (pair for name, nest in named for pair in labelled(nest, dialect.types, name))
    return [(name, one) for name, one in found if dialect.is_dense(one)]


@dataclass(frozen=True)
class Arguments:
    """Those of a hand-written step."""

    named: Sequence[tuple[str, Any]]


def name_batch(data: Any, dialect: Dialect) -> Batch:
    """Of one batch of `fit`, or of `Arguments`."""
    if isinstance(data, Arguments):
        return dense_among(data.named, dialect)
    parts = data if isinstance(data, tuple | list) else (data,)
    return dense_among(list(zip(("x", "y", "sample_weight"), parts, strict=False)), dialect)
