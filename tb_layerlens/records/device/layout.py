"""How a summary, which is one vector of floats, is laid out.

A small tensor:  `Small`, its shape, its values, and its mask.
A large tensor:  `Large`, how many parts add up to each count, the extremes, half the center, a
                 scale, two sums, the `COUNTS`, `UnitCounts`, each part of the units' three counts,
                 the sample, the values for the spread across examples, and their mask.

The sums are of the finite `(value - center) / 2 * scale`, and of their squares.
"""

from typing import Any, NamedTuple

SMALL, LARGE = 0, 1
NO_AXIS = -1


class Small(NamedTuple):
    form: int
    rank: int
    mask_rank: int
    unit_axis: int


class Large(NamedTuple):
    form: int
    is_masked: int
    sample: Any
    examples: Any
    positions: Any


class UnitCounts(NamedTuple):
    parts: int
    units: Any


COUNTS = 4
"""Of the finite values, the NaNs, the infinities and the zeros."""
