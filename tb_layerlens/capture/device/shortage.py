"""What is said when a device cannot do our part of a step, mostly for lack of memory."""

from collections.abc import Iterable, Sequence

from tb_layerlens.capture.protocols import Arrays
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import cause_of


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


class CannotRunError(LayerLensError):
    """A compiler that takes the user's step may still refuse it with our ops in it."""

    def __init__(self, error: Exception) -> None:
        super().__init__(
            "the step did not run with the measurements in it, so for batches of this shape only "
            f"the weights are logged ({cause_of(error)})"
        )


class MeasuredOnHostError(LayerLensError):
    """It keeps nothing of `error`, whose frames hold the device's tensors."""

    def __init__(self, error: Exception, arrays: Arrays) -> None:
        is_full = arrays.is_out_of_memory(error)
        what = "ran out of memory" if is_full else f"failed at our work ({cause_of(error)})"
        super().__init__(f"the device {what}, so the host measured the step, which is slower")


class MadeRoomError(LayerLensError):
    def __init__(self) -> None:
        super().__init__("the device ran out of memory, so what was kept to trace a NaN gave way")


class NotUndoneError(LayerLensError):
    def __init__(self) -> None:
        super().__init__(
            "the device ran out of memory within a step that could not be undone. The step was "
            "run again, so some variables may have been changed twice"
        )
