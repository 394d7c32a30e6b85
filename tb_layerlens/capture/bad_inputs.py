"""Which of a step's inputs hold a NaN or an infinity, and in which examples."""

from collections.abc import Container
from typing import Any

import numpy as np

from tb_layerlens.capture.observed import Batch
from tb_layerlens.findings.origins import BadInput

_MOST_EXAMPLES = 100


def bad_inputs(
    given: Batch, batch: Batch, harmless: Container[str], batch_has_inputs: bool
) -> list[BadInput]:
    """`given` is what the model got. That comes first, since it has the inputs' own names."""
    in_batch = [_examined(name, array) for name, array in batch]
    is_sound = batch_has_inputs and not any(in_batch)
    # An input of another shape may come from elsewhere, such as an iterator.
    sound_shapes = {array.shape for _, array in batch if is_sound}
    in_given = [_examined(name, array, array.shape in sound_shapes) for name, array in given]
    return [one for one in (*in_given, *in_batch) if one and one.name not in harmless]


def _examined(name: str, array: Any, is_made: bool = False) -> BadInput | None:
    if array.dtype.kind not in "fV" or not (bad := ~np.isfinite(array)).any():
        return None
    rows = np.flatnonzero(bad.reshape(len(bad), -1).any(1)) if bad.ndim else ()
    value = "NaN" if np.isnan(array).any() else "Inf"
    return BadInput(name, value, tuple(map(int, rows[:_MOST_EXAMPLES])), is_made)
