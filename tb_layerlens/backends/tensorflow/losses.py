"""The reading of a step's losses, which must not leave a device idle."""

from collections.abc import Sequence
from typing import Any

from tb_layerlens.backends.keras.private import scaler_variables
from tb_layerlens.backends.keras.returned import mean_loss, scaler_state
from tb_layerlens.backends.tensorflow import arrays, private
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.records.thread_pool import ThreadPool

Terms = Sequence[Any]
"""Tensors, the sum of all whose values is a loss."""


def read_losses(losses: Sequence[Terms], totals: Sequence[Sequence[Any]] = ()) -> list[float]:
    """`totals` are Keras' running ones before and after a step whose loss was not seen."""
    if totals:
        return mean_loss(*(list(map(private.total, own)) for own in totals))
    return [sum(map(private.total, terms)) for terms in losses]


class NumberReader:
    """A copy from a device waits for all that is queued there, so it cannot be left for later.

    Another thread makes it at once, while the training's thread queues the next step.
    """

    def __init__(self, on_device: bool) -> None:
        self._on_device, self._thread = on_device, ThreadPool(1)

    def unlogged(
        self,
        losses: Sequence[Terms],
        totals: Sequence[Sequence[Any]],
        rate: Any,
        optimizers: Sequence[Any],
    ) -> ObservedStep:
        def read() -> tuple[list[float], float | None]:
            return read_losses(losses, totals), None if rate is None else private.total(rate)

        tensors = (tensor for own in (*losses, *totals) for tensor in own)
        if not (self._on_device and any(map(arrays.device_of, tensors))):
            return ObservedStep(*read())
        scaler = arrays.read_all(scaler_variables(optimizers))
        numbers = self._thread.submit(
            lambda: (*read(), scaler_state([*map(private.total, scaler)]))
        )

        def fetch(observed: ObservedStep) -> None:
            observed.losses, observed.learning_rate, observed.scaler_after = numbers.result()

        return ObservedStep(fetch=fetch)

    def several(
        self, parts: Sequence[ObservedStep], losses: Sequence[Any], scaler: Sequence[Any], rate: Any
    ) -> ObservedStep:
        """An execution of `parts`. The vectors in `losses` and `scaler` have a value for each."""

        def read() -> None:
            columns = [[private.view(one).tolist() for one in own] for own in (losses, scaler)]
            learning_rate = None if rate is None else private.total(rate)
            for at, part in enumerate(parts):
                part.losses, state = ([column[at] for column in own] for own in columns)
                part.learning_rate, part.scaler_after = learning_rate, scaler_state(state)

        if not (self._on_device and any(map(arrays.device_of, losses))):
            read()
            return ObservedStep(parts=parts)
        reading = self._thread.submit(read)
        return ObservedStep(parts=parts, fetch=lambda _: reading.result())
