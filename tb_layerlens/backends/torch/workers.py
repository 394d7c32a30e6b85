"""The share that each of several workers has in a training's numbers."""

from typing import Any

import torch

from tb_layerlens.backends.torch import private


def batch_divisor(scale: Any) -> Any:
    """For the activations' gradients. Each worker's loss counts for its share of the mean."""
    workers = private.workers()
    return scale if workers == 1 else (torch.ones(()) if scale is None else scale) * workers


def own_part(tensor: Any) -> Any:
    """What this worker logs of a sharded model's tensor, so that each value counts once."""
    part = private.local_part(tensor).detach()
    return part if private.is_first_copy(tensor) else part.new_empty(0)
