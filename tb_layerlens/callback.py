"""`LayerLens`, the Keras callback."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tb_layerlens.capture import private_keras
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.options import (
    DEFAULT_EXAMPLES,
    DEFAULT_SNAPSHOT_BYTES,
    Every,
    LayerFilter,
    checked_options,
)
from tb_layerlens.storage import PathLike

if TYPE_CHECKING:
    from tb_layerlens.training.fitting import Fitting

_Callback: Any = private_keras.callback_base()


class LayerLens(_Callback):
    """Logs every layer's activations, gradients, weights and updates from the real training step.

        model.fit(x, y, callbacks=[ll.LayerLens("logs/run1")])  # then: tensorboard --logdir logs

    Args:
        log_dir: The run's folder, or an `s3://` or `gs://` URL. Keras' `TensorBoard` callback may
            use the same one.
        every: Log steps 0, n, 2n, … for an int n; each epoch's first for `"epoch"`. By default
            every step at first, then at widening gaps.
        layers: A regular expression, or a function, that picks layers by name. By default all.
        examples: How many examples' activations and their gradients a snapshot keeps. With 0, no
            per-example tensor is ever written.
        max_snapshot_bytes: The most that the run's snapshots may take together.
        trace_nan: Whether to find the step and the layer at which the first NaN was made.
        initial_step: The number of the first step. By default the count goes on from an earlier
            `fit`, or from a restored optimizer.
        strict: Raise when LayerLens fails, instead of warning once and letting training go on.
    """

    def __init__(
        self,
        log_dir: PathLike = "logs",
        *,
        every: Every = None,
        layers: LayerFilter = None,
        examples: int = DEFAULT_EXAMPLES,
        max_snapshot_bytes: int = DEFAULT_SNAPSHOT_BYTES,
        trace_nan: bool = True,
        initial_step: int | None = None,
        strict: bool = False,
    ) -> None:
        super().__init__()
        self._options = checked_options(
            log_dir,
            every=every,
            layers=layers,
            examples=examples,
            max_snapshot_bytes=max_snapshot_bytes,
            trace_nan=trace_nan,
            initial_step=initial_step,
            strict=strict,
        )
        self._failures = Failures(strict)
        self._fitting: Fitting | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fitting:  # The last `fit` was cut off where we could not notice.
            self._fitting.end(has_failed=True)
            self._fitting = None
        with self._failures.guard("start"):
            if (backend := private_keras.backend_of(self.model)) != "tensorflow":
                raise LayerLensError(
                    f"Keras' {backend} back end is not supported yet. Set KERAS_BACKEND=tensorflow"
                )
            from tb_layerlens.training.fitting import Fitting

            self._fitting = Fitting(self.model, self._options, self._failures)
            self._options = replace(self._options, initial_step=None)  # A second `fit` goes on.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fitting:
            self._fitting.begin_epoch(epoch, (self.params or {}).get("steps"))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._fitting:
            self._fitting.begin_batch(batch)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._fitting:  # If validation fails, we do not hear of it.
            self._fitting.flush()

    def on_train_end(self, logs: Any = None) -> None:
        fitting, self._fitting = self._fitting, None
        if fitting:
            fitting.end()
