"""What is kept of one tensor at one step."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Flag(enum.IntFlag):
    """How to read a measurement. The values are part of the log format."""

    MASKED = 1
    """Padded positions were left out."""
    SAMPLED = 2
    """The histograms count a sample; the statistics are still of all values."""
    LOGITS = 4
    """The gradient is at the logits, since the loss looked through the softmax or sigmoid."""
    STEP_SKIPPED = 8
    """The loss scaler met an overflow and left the weights alone."""
    SPARSE = 16
    """Stored sparsely; the values that it leaves out were counted as zeros."""
    PARTIAL = 32
    """One worker's share of a gradient, not the sum over workers."""
    ACCUMULATING = 64
    """The optimizer only added this step's gradient to its accumulator."""
    ESTIMATED = 128
    """Of an update: even its statistics are of a sample, as the device had no room for more."""


NO_FLAGS = Flag(0)


class Task(NamedTuple):
    """An array to measure."""

    array: Array
    unit_axis: int | None = None
    """Given for a batch of activations, whose units and examples are measured too."""
    mask: Array | None = None
    """Booleans over the leading axes; false positions are left out."""
    more_zeros: int = 0
    """Zeros that belong to the tensor but are not stored."""
    flags: Flag = NO_FLAGS
    minus: Array | None = None
    """If given, `array - minus` is measured, without ever being held whole."""


class Digest(NamedTuple):
    """What a device has left of a large tensor: its statistics, and values that await the host."""

    counts: Sequence[int]
    """Of all values, the NaNs, the infinities and the zeros."""
    moments: Sequence[float]
    """The `min`, `max`, `mean` and `std`."""
    array: Array
    """The sample to bin. Those of its values that are not finite do not count."""
    unit_counts: Array | None
    """For each of the three shares in `Units` and each unit, how many values meet its limit."""
    examples: Array | None
    """Examples × positions, for the spread."""
    mask: Array | None
    """Of `examples`."""
    more_zeros: int
    flags: Flag


class Summary(NamedTuple):
    """A `Digest` as it comes from the device. The compiled kernel reads it as it is."""

    array: Array
    """The vector of `device/layout.py`."""
    more_zeros: int = 0
    flags: Flag = NO_FLAGS
    divisor: float = 1.0
    """What the tensor is still to be divided by."""


Work = Task | Summary


@dataclass(frozen=True)
class Stats:
    """`count` is of all values; `min` to `norm` are of the finite ones, and NaN without any."""

    count: int
    nan: int
    inf: int
    zero: int
    min: float
    max: float
    mean: float
    std: float
    flags: Flag = NO_FLAGS
    example_spread: float = math.nan
    """Of activations: the spread across examples at a fixed position, from a sample."""

    @property
    def finite(self) -> int:
        return self.count - self.nan - self.inf

    @property
    def norm(self) -> float:
        return math.sqrt(self.finite) * math.hypot(self.mean, self.std) if self.finite else 0.0


@dataclass(frozen=True)
class Histograms:
    """The finite values, binned by value and by magnitude on grids that all tensors share."""

    min: float
    max: float
    exponent: int
    first_cut: int
    """Value bins are cut at `first_cut`, `first_cut + 1`, … times 2 ** `exponent`."""
    value_counts: Array
    zeros: int
    first_octave: int
    """Magnitude bin i holds 2 ** (first_octave + i) <= |x| < 2 ** (first_octave + i + 1)."""
    octave_counts: Array

    def by_value(self) -> tuple[Array, Array]:
        """Counts and edges; the end bins reach out to `min` and `max`."""
        if not len(self.value_counts):
            return _no_bins()
        cuts = np.arange(len(self.value_counts) - 1, dtype=np.float64) + self.first_cut
        edges = np.concatenate([[self.min], np.ldexp(cuts, self.exponent), [self.max]])
        return self.value_counts.astype(np.int64), edges

    def by_magnitude(self) -> tuple[Array, Array]:
        """Counts and edges of |x|. Zeros have a first bin of their own, which starts at 0."""
        if not len(self.value_counts):
            return _no_bins()
        counts = self.octave_counts.astype(np.int64)
        peak = max(abs(self.min), abs(self.max))
        edges = np.append(np.ldexp(1.0, np.arange(len(counts)) + self.first_octave), peak)
        if len(counts) > 1 and edges[-2] == peak:  # A last bin of no width joins its neighbour.
            counts = np.append(counts[:-2], counts[-2:].sum())
            edges = edges[:-1]
        if self.zeros:
            return np.append(self.zeros, counts), np.append(0.0, edges)
        return counts, edges


def _no_bins() -> tuple[Array, Array]:
    return np.zeros(0, np.int64), np.zeros(1)


EMPTY_HISTOGRAMS = Histograms(
    math.nan, math.nan, 0, 0, np.zeros(0, np.int64), 0, 0, np.zeros(0, np.int64)
)

ALL_VALUES = 255
NEAR_ONE = 0.98
NEAR_ZERO = 0.02


@dataclass(frozen=True)
class Units:
    """For each unit (channel) of an activation, shares of its values in 255ths.

    0 means exactly none and 255 exactly all.
    """

    active: Array
    """Not zero."""
    high: Array
    """Beyond ±`NEAR_ONE`, if the whole tensor lies in [-1, 1]; else 0."""
    low: Array
    """Under `NEAR_ZERO`, if the whole tensor lies in [0, 1]; else 0."""

    @staticmethod
    def from_counts(active: Array, high: Array, low: Array, per_unit: int) -> "Units":
        counts = np.stack([active, high, low])
        shares = np.rint(counts * (ALL_VALUES / per_unit)).clip(1, ALL_VALUES - 1).astype(np.uint8)
        shares[counts == 0] = 0
        shares[counts == per_unit] = ALL_VALUES
        return Units(*shares)


@dataclass(frozen=True)
class Measurement:
    stats: Stats
    histograms: Histograms
    units: Units | None = None


class Absence(NamedTuple):
    """Why a tensor is not logged."""

    code: str
    message: str


FROZEN = Absence("frozen", "no gradient: the weight is frozen")
STATE = Absence("state", "no gradient: this is state (such as a moving statistic), not trained")
DISCONNECTED = Absence("disconnected", "no gradient: the loss does not depend on it")
NOT_REQUESTED = Absence("not_requested", "no gradient: the step did not ask for one")
NO_TAPE = Absence("no_tape", "no gradient: it was computed outside the tape of the loss")
NOT_FLOAT = Absence("not_float", "no gradient: its values are not floating-point")
NOT_NUMERIC = Absence("not_numeric", "not logged: its values are not real numbers")
INNER_GRAPH = Absence(
    "inner_graph", "not logged: it runs inside a loop, a branch or a function of its own"
)
INNER_GRADIENT = Absence(
    "inner_graph", "not logged: any gradient is taken inside a loop or a function of its own"
)
HIDDEN_PASS = Absence("inner_graph", "not logged: the backward pass is hidden")
BROKEN_OFF = Absence("broken_off", "not logged: the step broke off at a NaN")
NOT_CALLED = Absence("not_called", "not logged: the step did not call this layer")
OTHER_LOSS = Absence("other_loss", "no gradient: only another network's loss depends on this call")
