"""A step of Keras that one of PyTorch's checks has ended at a NaN."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from tb_layerlens.backends.torch.ops import tensors_in
from tb_layerlens.capture.observed import ObservedStep


class BrokenStep(NamedTuple):
    """It has changed no weight."""

    data: Any
    see: Callable[[], ObservedStep]


def is_about_a_nan(error: Exception) -> bool:
    """Whether the function that raised it held one."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    for tensor in tensors_in(list(frame.f_locals.values())):
        with contextlib.suppress(Exception):  # It may have no values, or a device that has failed.
            if tensor.isnan().any():
                return True
    return False
