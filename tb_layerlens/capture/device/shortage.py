"""What is said when a device has no memory left for our part of a step."""

from collections.abc import Iterable, Sequence

from tb_layerlens.errors import LayerLensError


def examples_take_much(examples: int, batch_shapes: Iterable[Sequence[int]]) -> bool:
    """Whether a logged step that had no room is worth trying without its first examples.

    XLA sets their memory aside for the whole step, so even a small share of the batch counts.
    """
    return any(0 < shape[0] <= 64 * examples for shape in batch_shapes if len(shape))


class NoExamplesError(LayerLensError):
    def __init__(self) -> None:
        super().__init__(
            "the device ran out of memory, so of this step only the weights are logged, and "
            "later snapshots keep no examples of large tensors"
        )


class TooLargeError(LayerLensError):
    def __init__(self) -> None:
        super().__init__(
            "the device ran out of memory, so for batches this large only the weights are logged"
        )


class MeasuredOnHostError(LayerLensError):
    def __init__(self) -> None:
        super().__init__(
            "the device ran out of memory, so the host measured the step, which is slower"
        )


class MadeRoomError(LayerLensError):
    def __init__(self) -> None:
        super().__init__("the device ran out of memory, so what was kept to trace a NaN gave way")


class NotUndoneError(LayerLensError):
    def __init__(self) -> None:
        super().__init__(
            "the device ran out of memory within a step that could not be undone. The step was "
            "run again, so some variables may have been changed twice"
        )
