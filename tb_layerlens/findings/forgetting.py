"""The signs that a trained model has lost what it knew."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tb_layerlens.findings.arrays import first, where
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.learning import Learning
from tb_layerlens.findings.wording import with_loss
from tb_layerlens.records.names import ACTIVATION, spoken

_FADED, _FADED_LAYERS = 0.25, 0.1
_HAD_LEARNED = 0.25
_BEYOND_NOISE = 2


class Forgetting(NamedTuple):
    sentence: str
    layers: Sequence[str] = ()
    """Those that show it, from the input on."""


def forgetting(evidence: Evidence, learning: Learning) -> Forgetting | None:
    return _in_the_features(evidence, learning) or _in_the_loss(evidence, learning)


def _in_the_features(evidence: Evidence, learning: Learning) -> Forgetting | None:
    """A new head learns nothing, and the layers tell examples apart far less than they did."""
    at_start = int(np.searchsorted(evidence.steps, learning.start))
    if not learning.stays_under(evidence.limits.least_gain, at_start):
        return None
    outputs = evidence[ACTIVATION]
    spreads = outputs["example_spread"] / outputs.rms
    left = evidence.lately(spreads) / first(spreads[:, at_start:])
    faded = [outputs.series[row] for row in where(left < _FADED)]
    if len(faded) < max(_FADED_LAYERS * np.isfinite(left).sum(), 1):
        return None
    others = f" and {len(faded) - 1:,} later layer{'s' * (len(faded) > 2)}" * (len(faded) > 1)
    sentence = (
        f"The outputs of {spoken(faded[0].name)}{others} have since lost most of their spread "
        "across examples."
    )
    return Forgetting(with_loss(evidence, sentence, at_start), [one.layer for one in faded])


def _in_the_loss(evidence: Evidence, learning: Learning) -> Forgetting | None:
    """It did well on the first batch, before any update, and has done worse ever since."""
    values = learning.loss.values
    before, noise = float(values[0]), np.std(values[len(values) // 2 :])
    gain = learning.guess.gain(before)
    has_lost = gain >= _HAD_LEARNED and learning.loss_gain < gain - evidence.limits.least_gain
    if not (has_lost and learning.final - before > _BEYOND_NOISE * noise):
        return None
    return Forgetting(f"It began with a loss of {before:.3g}, and is now at {learning.final:.3g}.")
