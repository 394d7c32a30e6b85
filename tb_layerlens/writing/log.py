"""Takes step records on the training thread, and has them written on another."""

from collections.abc import Mapping
from dataclasses import replace

from tb_layerlens import storage
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import DATA_KINDS, PER_EXAMPLE_KINDS, Key
from tb_layerlens.records.step import StepRecord
from tb_layerlens.writing.attempt import AttemptFiles, AttemptStart, Delivery
from tb_layerlens.writing.background import MAX_QUEUED_BYTES, Background
from tb_layerlens.writing.unwritten import Unwritten

_DISK_LINGER_SECONDS = 0.5
_BUCKET_LINGER_SECONDS = 10.0  # Each write there is an object of its own.
_BYTES_PER_MEASUREMENT = 2_048
# Not memory but time: the queue holds no more steps than are written in a fraction of a second.
_BYTES_PER_STEP = 2**17


class Log:
    """One attempt's log. Nothing is created until there is something to write.

    It can be added to again after `close`, which is cheap enough to end each of many short fits.
    """

    def __init__(self, options: Options, start: AttemptStart, failures: Failures) -> None:
        self._options = options
        self._start = start
        self._failures = failures
        self._files: AttemptFiles | None = None
        self._unwritten = Unwritten()
        self._last_step: int | None = None
        self._is_remote = storage.is_remote(options.location)
        self._queue = Background(
            self._write, _BUCKET_LINGER_SECONDS if self._is_remote else _DISK_LINGER_SECONDS
        )

    def add(self, record: StepRecord, *, keep_room: bool = False) -> None:
        """With `keep_room`, a snapshot is written only if the final weights will still fit."""
        axes = {s.key: s.axes for s in record.measurements.series} if record.snapshot else {}
        snapshot = {
            key: self._first_examples(array, axes.get(key))
            if key.kind in PER_EXAMPLE_KINDS
            else array
            for key, array in record.snapshot.items()
            if key.kind not in DATA_KINDS
            if self._options.examples or key.kind not in PER_EXAMPLE_KINDS
        }
        self._deliver(Delivery(replace(record, snapshot=snapshot), keep_room))

    def add_final_weights(self, step: int, weights: Mapping[Key, Array]) -> None:
        """Logs the weights at the end of a fit, to which earlier final weights give way.

        Of several calls for one step, the last counts. Nobody may change the arrays afterwards.
        """
        self._deliver(Delivery(StepRecord(step, snapshot=weights), is_final=True))

    def check_process(self) -> None:
        """Raises in a forked child, whose records would be mixed up with its parent's."""
        if self._queue.is_inherited:
            raise LayerLensError(
                "This log was opened in another process and came here through a fork. "
                "Create the Writer or callback in the process that uses it, with its own log_dir."
            )

    def flush(self) -> None:
        if not self._queue.is_inherited:  # What waits there is the parent's to write.
            self._queue.flush()
            self._report()

    def wait(self) -> None:
        """As `flush`, for another thread: failures are left for the training's to report."""
        self._queue.flush()

    def close(self) -> None:
        if self._last_step is not None and not self._queue.is_inherited:
            self._queue.put(Delivery(StepRecord(self._last_step), closes=True), 0)
            self._last_step = None
        self.flush()

    def _deliver(self, delivery: Delivery) -> None:
        self.check_process()
        if self._start.worker and self._start.sharing.is_mirrored:
            return
        record = delivery.record
        size = (
            _BYTES_PER_MEASUREMENT * (1 + len(record.measurements))
            + (_BYTES_PER_STEP if record.step != self._last_step else 0)
            + 3 * int(record.measurements.rows["units"].sum())
            + sum(array.nbytes for array in record.snapshot.values())
            + sum(len(document.attachment) for document in record.documents)
        )
        self._last_step = record.step
        self._queue.put(delivery, size)
        # Held through the next step, a large snapshot would be one more copy of the weights.
        # An upload is too slow to wait for.
        if size > MAX_QUEUED_BYTES and not self._is_remote:
            self._queue.flush()
        self._report()

    def _first_examples(self, batch: Array, axes: Axes | None) -> Array:
        axes = axes if axes and axes.fit(batch.ndim) else Axes.usual(batch.ndim)
        first = axes.first_examples(batch, self._options.examples)
        return first.copy() if first.size < batch.size else batch  # A view keeps the batch alive.

    def _write(self, deliveries: list[Delivery]) -> None:
        if self._files is None:
            location, budget = self._options.location, self._options.max_snapshot_bytes
            try:
                self._files = AttemptFiles(location, self._start, budget, self._unwritten)
            except Exception as error:
                records = [delivery.record for delivery in deliveries]
                self._unwritten.add_steps((r.step for r in records if r.measurements), error)
                self._unwritten.add_snapshots((r.step for r in records if r.snapshot), error)
                raise
        self._files.write(deliveries)

    def _report(self) -> None:
        if error := self._queue.take_error():
            self._failures.report(f"write to {self._options.location}", error)
