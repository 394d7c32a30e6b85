"""What a back end implements: its arrays, its tree of layers, and an observer of steps."""

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.records.facts import WeightFacts
from tb_layerlens.records.measurement import Absence, Array
from tb_layerlens.records.sharing import Sharing
from tb_layerlens.records.step import Document
from tb_layerlens.records.structure import Layer, Shape

Steps = Generator[ObservedStep, None, None]
Counts = Mapping[Hashable, int]
"""For each optimizer, how many batches it has applied."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: str
    is_real: bool


class Memory(NamedTuple):
    """A device's, in bytes."""

    peak: int = 0
    """The most that has been in use so far."""
    limit: float = math.inf


class Wanted(NamedTuple):
    """The arguments of `Arrays.summarize`."""

    tensor: Any
    unit_axis: int | None = None
    mask: Any = None
    minus: Any = None


class Arrays(Protocol):
    """A framework's tensors and variables."""

    @property
    def has_devices(self) -> bool:
        """Whether a tensor might live on a device. If not, none is asked where it lives."""

    def describe(self, tensor: Any) -> TensorType: ...

    def read(self, variables: Sequence[Any], copy: bool = True) -> list[Any]:
        """Their values now. Without `copy`, the next step may change them."""

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        """Each on its own device, and safe from later steps."""

    def to_numpy(self, tensor: Any) -> Array: ...

    def all_finite(self, tensors: Sequence[Any], may_be_infinite: bool) -> Any:
        """A boolean: whether these, of one device, hold no NaN and, unless they may, no Inf."""

    def add_up(self, tensors: Sequence[Any], rows: Sequence[Any], divisor: Any) -> Any:
        """The sum, over `divisor` unless that is None. With `rows`, one sum for each row named."""

    def device_of(self, tensor: Any) -> Hashable:
        """None on the host. The methods below are used only for tensors on a device."""

    def summarize(
        self, tensor: Any, unit_axis: int | None = None, mask: Any = None, minus: Any = None
    ) -> Any:
        """The device kernel's summary."""

    def summarize_all(self, wanted: Sequence[Wanted]) -> list[Any]:
        """With as few launches as it takes. A summary may be a `Row` of a larger tensor."""

    def join(self, groups: Sequence[Sequence[Any]]) -> Any:
        """The bytes of all in one vector of uint8. The tensors of a group have one type."""

    def memory(self) -> Memory:
        """Of the fullest device, as far as the framework tells."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...


class OwnWeight(NamedTuple):
    """A weight as the model declares it."""

    name: str
    variable: Any
    """Known by its identity, for as long as the model lives."""
    is_state: bool = False
    is_frozen: bool = False
    facts: WeightFacts | None = None
    is_sharded: bool = False
    """Whether each worker holds only a part. No snapshot has it, as that would gather it."""
    is_overwritten: bool = False
    """Whether what comes back as its gradient is its next value, as with float8's scales."""
    why_unread: Absence | None = None
    """Set if its tensor does not hold its values as plain numbers."""
    is_there: Callable[[], bool] = lambda: True
    """Whether the model still has it. Pruning moves a weight to another name."""


class ModelTree(Protocol):
    """A framework's layers."""

    def children(self, layer: Any) -> Sequence[Any]: ...

    def name(self, layer: Any) -> str: ...

    def describe(self, layer: Any) -> Layer:
        """Its class, config, role and function. The core fills in the rest."""

    def weights(self, layer: Any) -> Iterable[OwnWeight]:
        """Without those of its children."""

    def loose_weight(self, variable: Any) -> OwnWeight:
        """A trained variable that no layer holds."""

    def loops(self, layer: Any) -> bool:
        """Whether it runs its children in a loop, out of the observer's sight."""

    def moving_average(self, layer: Any) -> tuple[float, float] | None:
        """Of a batch normalisation: the share of its moving statistics that stays, and epsilon."""

    def framework(self, has_layers: bool) -> str: ...


class History(Protocol):
    """The steps since `restart`, kept so that they can be run again."""

    obstacle: str
    """Why they cannot, if so."""
    steps: int

    @property
    def is_full(self) -> bool: ...

    def restart(self) -> None: ...

    def restart_later(self) -> Callable[[], bool] | None:
        """Gives a function that restarts it as of now, even after further steps, or says it cannot.

        That takes a second copy of the variables meanwhile. None if there is no room for one.
        """

    def give_up(self, obstacle: str) -> None:
        """Frees what is kept, and keeps nothing until `restart`."""

    def replay(self, log_from: int, thoroughly: bool = False) -> Steps:
        """Runs them again, logged from the `log_from`-th on. Closing it undoes every effect.

        `thoroughly` takes in all layers, and the checks of `Call` that locate a NaN.
        """


class NoHistory:
    """The `History` of steps that cannot be run again."""

    is_full = False
    steps = 0

    def __init__(self, obstacle: str) -> None:
        self.obstacle = obstacle

    def restart(self) -> None:
        pass

    def restart_later(self) -> None:
        pass

    def give_up(self, obstacle: str) -> None:
        pass

    def replay(self, log_from: int, thoroughly: bool = False) -> Steps:
        yield from ()


class LossScale(NamedTuple):
    """The state of a loss scaler, which halves its scale for each step that it skips."""

    now: float
    initial: float


class Observer(Protocol):
    """Sees what happens between `begin` and `end`, and never lets its own errors reach the step."""

    history: History
    failures: list[Exception]
    """What made it see less than it should. The core takes these out."""

    @property
    def worker(self) -> int: ...

    @property
    def workers(self) -> int: ...

    @property
    def sharing(self) -> Sharing: ...

    def begin(self, logged: bool, snapshot: bool = True) -> None:
        """Without `snapshot`, the weights before the step need not be kept whole."""

    def end(self, result: object) -> ObservedStep: ...

    def cancel(self) -> None:
        """In place of `end`, when the step raised. Between steps it does nothing."""

    def counts(self) -> Counts: ...

    def loss_scale(self) -> LossScale | None: ...

    def leave_out(self, variables: set[int]) -> None:
        """Takes the ids of the variables that are not logged, so that they need not be kept."""

    def take_graphs(self, name_of: Callable[[Any], str | None]) -> Sequence[Document]:
        """The op graphs that are new since the last call. `name_of` names a variable."""
