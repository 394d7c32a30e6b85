"""What the loss says of a run. It only ever backs up what a layer's own numbers show."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tb_layerlens.findings.arrays import largest, median, smallest
from tb_layerlens.records.measurement import Array

_LEARNED_FALL = 0.5
_STALLED_FALL = 0.25
_STILL_FALLING = 0.02
_START_STEPS = 3
_LEAP = 10
_FAR_LOWER = 3
_SMOOTHED_STEPS = 5


@dataclass(frozen=True)
class Progress:
    """Where the loss is not known, every question about it is answered with no."""

    steps: Array
    loss: Array
    """NaN throughout if there is none to go by."""
    recent: slice
    patience: float
    earlier: float | None = None
    """The loss with which a training before this run ended."""

    @property
    def known(self) -> bool:
        return math.isfinite(self.final)

    @property
    def final(self) -> float:
        return float(median(self.loss[self.recent]))

    def before(self, at: int) -> float:
        """The loss up to the logged step with index `at`."""
        return float(median(self.loss[max(0, at + 1 - _START_STEPS) : at + 1]))

    def fall(self, at: int = 0) -> float:
        """The share by which it fell from there to the end; negative if it rose."""
        start = self.before(at)
        return (start - self.final) / abs(start) if start else math.nan

    def learned(self, at: int = 0) -> bool:
        return self.fall(at) >= _LEARNED_FALL

    def stalled(self, at: int = 0) -> bool:
        """Whether it had time to fall from there on, fell little, and is no longer falling."""
        span = self.steps[-1] - self.steps[at]
        if span + 1 < self.patience or not self.fall(at) < _STALLED_FALL:
            return False
        # The first tenth is left out: fitting the output's bias alone lowers any loss a little.
        place = (self.steps - self.steps[at]) / max(span, 1)
        early, late = self.loss[(place >= 0.1) & (place < 0.5)], self.loss[place >= 0.6]
        return bool(median(early) - median(late) < _STILL_FALLING * abs(median(early)))

    def sentence(self, at: int = 0) -> str:
        start, peak = self.before(at), float(largest(self.loss[at:]))
        first, last = f"{start:.3g}", f"{self.final:.3g}"
        if peak > _LEAP * max(abs(start), abs(self.final)):
            told = f"The loss leapt from {first} to {peak:.3g}, and ended at {last}."
        elif first == last:
            told = f"The loss stayed at {last}."
        else:
            told = f"The loss went from {first} to {last}."
        # The batches of a model that has learned differ severalfold by chance.
        factor = _LEAP if self.final < self.before(0) / _LEAP else _FAR_LOWER
        if 0 <= self.lowest * factor < min(start, self.final):
            told += f" It had been down to {self.lowest:.3g}."
        return told

    @property
    def lowest(self) -> float:
        """The lowest level that it ever kept for a few logged steps."""
        windows = sliding_window_view(self.loss, min(_SMOOTHED_STEPS, len(self.loss)))
        earlier = math.nan if self.earlier is None else self.earlier
        return float(smallest(np.append(median(windows), earlier)))
