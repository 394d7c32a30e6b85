"""Which number a training's first step gets."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

Counters = Mapping[int, int]
"""How many batches each optimizer has seen."""


class _Ending(NamedTuple):
    step: int
    counters: Counters
    location: str


# Kept beside the model, not on it, so that a saved model carries nothing of ours.
_endings: "weakref.WeakKeyDictionary[Any, _Ending]" = weakref.WeakKeyDictionary()


def first_step(subject: Any, counters: Counters, from_epoch: int, location: str) -> int:
    """`subject` is the model or the step; `from_epoch` is the guess that `initial_epoch` allows."""
    ending = _endings.get(subject)
    # Without an optimizer, only the directory tells going on from starting over.
    if ending is None or not (counters or location == ending.location):
        return min(counters.values(), default=0) or from_epoch
    # The optimizer may have trained without us since, or have been restored to an earlier step.
    moves = [
        seen - ending.counters[key] for key, seen in counters.items() if key in ending.counters
    ]
    return max(ending.step + min(moves, default=0), 0)


def note_ending(subject: Any, step: int, counters: Counters, location: str) -> None:
    _endings[subject] = _Ending(step, counters, location)


def has_ended(subject: Any) -> bool:
    return subject in _endings


def next_step(subject: Any) -> int:
    """How many steps we have seen it train."""
    return _endings[subject].step if subject in _endings else 0
