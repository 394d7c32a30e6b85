"""The array operations that the device kernel is written in, which each framework supplies.

Arithmetic, comparisons, `abs`, `&` and slices are the tensors' own operators. PyTorch runs `-=` and
`*=` in place.
"""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from tb_layerlens.records.measurement import Array

Size = Any
"""An `int`, or a scalar tensor where a trace leaves the size open."""


class Kind(enum.Enum):
    """A reduction."""

    COUNT = enum.auto()
    SUM = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


class Source(NamedTuple):
    """What is measured: `tensor - minus`, where `mask` is true."""

    tensor: Any
    mask: Any = None
    """Booleans over the leading axes."""
    minus: Any = None


Term = tuple[Kind, Callable[[], Any]]
"""A reduction and the maker of its operand, so that only one operand need exist at a time."""
Terms = Callable[[Source], Sequence[Term]]
Fold = Callable[[Size, Sequence[Any]], Sequence[Any]]
"""Takes an index and the tensors that it gave last, and gives new ones of their shapes."""


class Ops(Protocol):
    """The operations for measuring one tensor, on its device.

    Floats are float32, or float64 for a tensor of that type. Integers are of any one type.
    """

    is_double: bool

    def shape(self, tensor: Any) -> Sequence[Size]: ...

    def floats(self, tensor: Any) -> Any: ...

    def integers(self, values: Any) -> Any:
        """Of a tensor, a NumPy array or a `Size`."""

    def numbers(self, sizes: Sequence[Size]) -> Any:
        """A vector of floats."""

    def arange(self, size: Size) -> Any: ...

    def smaller(self, one: Size, other: Size) -> Size: ...

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """The condition is one on sizes, and never on values."""

    def where(self, condition: Any, one: Any, other: Any) -> Any: ...

    def larger(self, one: Any, other: Any) -> Any: ...

    def finite_or(self, values: Any, fill: float) -> Any: ...

    def reshape(self, tensor: Any, shape: Sequence[Size]) -> Any: ...

    def join(self, tensors: Sequence[Any]) -> Any:
        """One vector of all their values."""

    def take(self, tensor: Any, places: Array | Any) -> Any:
        """The values at these places of the flattened tensor, which is not copied."""

    def count_true(self, mask: Any) -> Any: ...

    def true_first(self, mask: Any) -> Any:
        """The places of the flattened mask: the true ones in order, then the others."""

    def fold(self, step: Fold, count: Size, first: Sequence[Any]) -> Sequence[Any]:
        """Calls it for each index in turn."""

    def reduce(self, terms: Terms, source: Source, keep: int | None = None) -> Sequence[Any]:
        """Over all axes but `keep`, by one of the functions in `reducing`.

        With `keep` the terms are counts, which may come as one that holds them side by side.
        """

    def after(self, tensors: Sequence[Any]) -> AbstractContextManager[Any]:
        """Operations made within wait for these, where they would otherwise run at once."""


class FusingOps(Ops, Protocol):
    """Those of a compiler that makes a reduction's operands as it goes, without storing them."""

    stack_height: int
    """How many tensors each operation is applied to at once."""

    def singles(self, tensor: Any) -> Any:
        """As float32."""

    def zeros_like(self, tensor: Any) -> Any: ...

    def disguised(self, tensor: Any) -> Any:
        """The same values, of which the compiler knows nothing."""

    def stack(self, tensors: Sequence[Any], axis: int) -> Any: ...

    def with_blanks(self, tensor: Any, count: Size) -> Any:
        """Behind it on a new first axis, that many tensors that are all false."""

    def reduce_together(
        self,
        operands: Sequence[Any],
        starts: Sequence[float],
        combine: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
        axes: Sequence[int],
    ) -> Sequence[Any]:
        """XLA's variadic reduce."""


class PiecewiseOps(Ops, Protocol):
    """Those of a framework that stores the result of every operation."""

    item_size: int
    """Of the measured tensor, in bytes."""
    live_floats: float
    """How many the kernel holds at once for each value of a piece, with room to spare."""

    def slice(self, tensor: Any, starts: Sequence[Size], sizes: Sequence[Size]) -> Any: ...

    def reduce_one(self, kind: Kind, operand: Any, axes: Sequence[int]) -> Any:
        """Counts are floats, of at most 2 ** 24 values. Sums are taken pairwise."""

    def map(self, function: Callable[[Size], Sequence[Any]], count: Size) -> Sequence[Any]:
        """Calls it for each index in turn, and stacks each of its results."""
