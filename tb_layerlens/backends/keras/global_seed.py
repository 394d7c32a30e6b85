"""The undoing of what a pass of ours draws from Keras' unseeded random ops."""

import random
from collections.abc import Callable

from tb_layerlens.backends.keras import private


def undoing_global_seed() -> Callable[[], None]:
    """If the pass makes the seed, the training is left to make it anew, from the same number."""
    if (seed := private.global_seed()) is not None:
        value = private.keras_ops().copy(seed.value)
        return lambda: seed.assign(value)
    before = random.getstate()

    def forget() -> None:
        if private.global_seed() is not None:
            private.forget_global_seed()
            random.setstate(before)

    return forget
