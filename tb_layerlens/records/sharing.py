"""How the workers of one training share it, and so how their logs are joined."""

from typing import NamedTuple


class Sharing(NamedTuple):
    """Part of each worker's manifest."""

    averages_losses: bool = False
    """Whether the training's loss is the mean of the workers' losses, and not their sum."""
    shards_weights: bool = False
    """Whether each worker logs only its part of the weights, their gradients and their updates."""
    is_mirrored: bool = False
    """Whether every worker measures the whole, in the same steps, and only the first one writes."""
