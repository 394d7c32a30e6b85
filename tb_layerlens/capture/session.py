"""The core's driver: it has the steps that are due logged, and the others watched."""

import contextlib
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tb_layerlens.capture.continuity import Conditions, Outset, Training, latest_training
from tb_layerlens.capture.garbage import uncollected
from tb_layerlens.capture.nan_watch import NanWatch
from tb_layerlens.capture.observed import Loss, ObservedStep
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.skipping import Look
from tb_layerlens.capture.telling import Teller
from tb_layerlens.capture.watching import Watch
from tb_layerlens.errors import LayerLensError, listing
from tb_layerlens.failures import Backoff, Failures, cause_of
from tb_layerlens.options import Options, selects
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import Key
from tb_layerlens.records.start import Start
from tb_layerlens.records.step import Document, StepRecord

T = TypeVar("T")

_SHARDED = "The weights are sharded, so no snapshot holds them: that would gather them."


class Session:
    """The logging of one training of `subject`: the model, or else the step.

    A new recorder's first step is always observed in full, since it shows the optimizer that
    numbers the steps. `about` is what the entry point knows of the start, such as a tuner's trial.
    """

    def __init__(
        self,
        recorder: Recorder,
        options: Options,
        failures: Failures,
        subject: Any,
        conditions: Conditions | None = None,
        about: Start | None = None,
    ) -> None:
        self.teller = Teller(options, failures)
        self._recorder, self._observer = recorder, recorder.observer
        self._options, self._failures = options, failures
        self._subject = weakref.ref(subject)
        conditions, about = conditions or Conditions(), about or Start(())
        self._outset = Outset(conditions, {}, None, 0, 0, about, self._observer.sharing)
        self._training: Training | None = None
        self._early_numbers: dict[str, float] = {}
        self._watch = Watch(recorder, failures, options.trace_nan)
        self._backoff = Backoff()
        self._late: tuple[int, int, ObservedStep] | None = None
        """Steps, from and up to, whose losses are fetched after the next step."""
        self._final_weights: dict[Key, Array] = {}
        self._is_logged = self._is_within_step = self._epoch_has_begun = False
        self._failed_to_begin: Exception | None = None

    @property
    def step(self) -> int:
        """The number of the next step."""
        return self._training.step if self._training else 0

    @property
    def is_due(self) -> bool:
        """Whether the next step will be observed in full."""
        if not (training := self._training):
            return True
        return training.schedule.is_due(training.step) and self._backoff.allows(training.step)

    @property
    def _may_take_snapshot(self) -> bool:
        is_due = not self._training or self._training.schedule.wants_snapshot(self.step)
        return is_due and bool(self._options.max_snapshot_bytes)

    def would_be_spike(self, loss: float) -> bool:
        return bool(self._training and self._training.would_be_spike(loss))

    def begin_epoch(self) -> None:
        self._epoch_has_begun = True
        if self._training:
            self._training.schedule.begin_epoch()

    def suggest_first_step(self, step: int) -> None:
        """The number that the entry point would give the next step, if nothing else tells."""
        if not self._training:
            self._outset = self._outset._replace(step_from_epoch=step)

    def describe_start(self, optimizer: str) -> None:
        """For an entry point that learns of the optimizer only within the first step."""
        if not self._training:
            self._outset = self._outset._replace(
                about=replace(self._outset.about, optimizer=optimizer)
            )

    def run(
        self,
        step: Callable[[], T],
        *,
        is_first: bool = True,
        count: int = 1,
        out_of_data: tuple[type[BaseException], ...] = (StopIteration,),
    ) -> T:
        """Runs `step`, which trains on `count` batches. Its result and its errors pass through.

        Unless it `is_first` in its execution, it is logged only after a spike.
        """
        training = self._training
        self.begin_step(is_first or bool(training and training.step < training.schedule.all_until))
        try:
            result = step()
        except BaseException as error:
            self.cancel_step(has_begun=not isinstance(error, out_of_data))
            raise
        self.end_step(result, count)
        return result

    def begin_step(self, may_log: bool = True) -> None:
        observer = self._observer
        if not self._training:
            with self._failures.guard("read the optimizer's step count"):
                counts, scale = observer.counts(), observer.loss_scale()
                self._outset = self._outset._replace(counts=counts, scale=scale)
                if self._recorder.structure and self._outset.conditions.compiled:
                    self._start(ObservedStep())
        self._is_logged, self._is_within_step = may_log and self.is_due, True
        try:
            observer.begin(self._is_logged, self._is_logged and self._may_take_snapshot)
        except BaseException as error:
            observer.cancel()
            if not isinstance(error, Exception):
                raise
            self._failed_to_begin = error

    def cancel_step(self, has_begun: bool) -> None:
        """In place of `end_step`, when the step raised."""
        self._observer.cancel()
        self._is_within_step, self._failed_to_begin = has_begun, None

    def end_step(self, result: object, count: int = 1) -> None:
        failure, self._failed_to_begin = self._failed_to_begin, None
        observed = ObservedStep()
        try:
            with uncollected():
                observed = observed if failure else self._observer.end(result)
        except Exception as error:
            failure = error
        self._take(observed, count, failure)

    def end_broken_step(self, look: Look) -> None:
        """Takes a step that never reached `end_step`, if a NaN broke it off, as PyTorch's can.

        `look` gives None if something else did. Nothing here may hide the step's own error.
        """
        observed = None
        with contextlib.suppress(Exception):  # After another error, looking may fail too.
            observed = look()
        if observed:
            observed.is_unplanned = observed.is_broken = True
            with Failures(strict=False).guard("trace a NaN or a spike"):
                self._take(observed, 1, None)
                if training := self._training:
                    step = training.step - 1
                    is_finite = math.isfinite(sum(observed.losses))
                    how = " before its update" if is_finite else ", and its loss counts as NaN"
                    training.note(step, f"Step {step:,} broke off{how}.")

    def skip_batches(self, look: Look, count: int) -> None:
        """Takes batches that the loop left out because of a NaN. `look` gives the first."""
        with self._failures.guard("trace a NaN or a spike"):
            self.teller.after_nan(self._watch.after_skips(self._training, look, count))
        if self._training:
            self.teller.after_step(is_logged=False)
        elif self._watch.skipped.is_stuck:  # There may never be a first step.
            self.end_broken_step(look)

    def shows_nan(self, observed: ObservedStep) -> bool:
        """Whether a logged step that has no loss holds one."""
        return NanWatch(self._recorder, self.step).shows_nan(observed)

    def _take(self, observed: ObservedStep, count: int, failure: Exception | None) -> None:
        record = None
        try:
            training = self._training or self._start(observed)
        except Exception as error:
            return self._failures.report("start", error)
        step = training.step
        training.step, self._is_within_step = step + (len(observed.parts) or count), False
        try:
            record = self._record(training, step, observed) if observed.outline else None
        except Exception as error:
            failure = error
        if failure:
            with contextlib.suppress(Exception):
                observed.read_numbers(self._recorder.arrays.to_numpy)
            self._lose_step(training, step, failure)
        self._catch_up(training)
        if observed.fetch and self._watch.can_wait(training):
            self._late = step, training.step, observed
        else:
            self._follow(training, step, training.step, observed, record)
        while self._observer.failures:
            failure = self._observer.failures.pop(0)
            training.note(step, f"At step {step:,} not all could be seen: {cause_of(failure)}.")
            self._failures.report("capture the training step", failure)
        return self.teller.after_step(is_logged=record is not None)

    def log(self, numbers: Mapping[str, float]) -> None:
        """Adds them to the curves, at the step that was trained last."""
        if self._training:
            self._training.curves.add(max(self.step - 1, 0), numbers)
        else:
            self._early_numbers |= numbers

    def add_document(self, document: Document) -> None:
        """At the step that was trained last."""
        if self._training:
            self._training.tell(max(self.step - 1, 0), document)

    def end_validation(self) -> None:
        self.teller.after_step(is_logged=True)

    def flush(self) -> None:
        if self._training:
            self._catch_up(self._training)
            self._training.write_curves()
            self._watch.write_skips(self._training)
            self._training.log.flush()

    def close(self, *, has_failed: bool = False) -> None:
        """Writes what is left. After a failure of the training itself it raises nothing."""
        self._observer.cancel()  # A Ctrl-C may have struck just after `begin`.
        if not (training := self._training):
            return self._recorder.rest()
        failures = Failures(strict=False) if has_failed else self._failures
        # The failure may be one worker's alone, which would wait for ever to read the weights.
        may_compute = not (has_failed and self._observer.sharing.is_mirrored)
        try:
            with failures.guard("log the end of training"):
                if may_compute:
                    self._catch_up(training)
                training.hand_on(self._subject(), self._observer)
                training.write_curves()
                self._watch.write_skips(training)
                if not training.may_go_on and (data := self._recorder.take_data()):
                    training.tell(max(training.step - 1, 0), *data)
                # An interrupted step may or may not have changed the weights.
                if may_compute and not self._is_within_step:
                    self._write_final_weights(training)
                    self.teller.after_nan(self._watch.at_end(training))
        finally:
            self._recorder.rest()
            with failures.guard("write the logs"):
                training.log.close()
        return None if has_failed else self.teller.at_end()

    def correct_final_weights(self) -> None:
        """After `close`, if others may have set the weights since, as early stopping does."""
        if self._training and self._final_weights:
            with self._failures.guard("log the end of training"):
                has_grown = self._write_final_weights(self._training)
                self._training.log.close()
                if has_grown:  # The run's stored row vouches only for the logs as they were.
                    self.teller.at_end()

    def _start(self, first: ObservedStep) -> Training:
        observer, outset = self._observer, self._outset
        first.read_numbers(self._recorder.arrays.to_numpy)
        counts = first.counts_before or outset.counts
        outset = outset._replace(counts=counts, worker=observer.worker, sharing=observer.sharing)
        with self._failures.guard("read the loss scale"):
            if not outset.scale and (scale := observer.loss_scale()):
                # The first step may have halved it already, so it counts as that step used it.
                events = first.outline.events if first.outline else ()
                slots = [e.scale for e in events if isinstance(e, Loss) and e.scale is not None]
                used = (
                    self._recorder.arrays.to_numpy(first.tensors[slots[0]]) if slots else scale.now
                )
                outset = outset._replace(scale=scale._replace(now=float(used)))
        if not outset.conditions.compiled:
            outset = outset._replace(conditions=Conditions(frozenset(counts), first.trained))
        earlier = latest_training(self._subject())
        self._training = training = Training(earlier, outset, self._options, self._failures)
        if self._epoch_has_begun:
            training.schedule.begin_epoch()
        training.curves.add(training.step, self._early_numbers)
        self.teller.start(training, observer.worker, observer.workers)
        self.teller.after_nan(self._watch.begin(training))
        return training

    def _record(self, training: Training, step: int, observed: ObservedStep) -> StepRecord:
        schedule, is_first = training.schedule, self._recorder.structure is None
        is_due = schedule.is_due(step)
        snapshot = is_due and schedule.wants_snapshot(step)
        start = None if observed.is_unplanned else schedule.dense_from
        with uncollected():
            record = self._recorder.record(observed, step, snapshot, start)
        if is_due or observed.is_unplanned:
            training.log.add(record, keep_room=True)
        if is_due:
            schedule.note_logged(step, observed.steps_to_update)
        self._backoff.succeed()
        if is_first:
            self._check_selection()
            if self._observer.sharing.shards_weights and not self._observer.worker:
                training.note(step, _SHARDED)
        return record

    def _lose_step(self, training: Training, step: int, error: Exception) -> None:
        if self._is_logged:
            then = self._plan_next_try(training, step)
            training.note(step, f"Step {step:,} could not be logged ({cause_of(error)}). {then}")
        self._failures.report(f"log step {step}", error)

    def _plan_next_try(self, training: Training, step: int) -> str:
        if self._observer.sharing.is_mirrored:  # The others may not have failed.
            if training.schedule.is_due(step):
                training.schedule.note_logged(step)
            return "Logging goes on as planned."
        self._backoff.fail(step)
        if self._backoff.has_given_up:
            return "This kept happening, so no later step is logged."
        return f"The next try is at step {self._backoff.retry_at:,}."

    def _catch_up(self, training: Training) -> None:
        late, self._late = self._late, None
        if late:
            self._follow(training, *late, None)

    def _follow(
        self,
        training: Training,
        step: int,
        stop: int,
        observed: ObservedStep,
        record: StepRecord | None,
    ) -> None:
        try:
            if observed.fetch:
                observed.fetch(observed)
            if graphs := self._observer.take_graphs(self._recorder.names.name_of):
                training.tell(step, *graphs)
        except Exception as error:
            self._failures.report(f"log step {step}", error)
        parts = [(at, at + 1, one) for at, one in enumerate(observed.parts, step)]
        for first, end, part in parts or [(step, stop, observed)]:
            try:
                training.follow(first, end, part, self._observer)
            except Exception as error:
                self._failures.report(f"log step {first}", error)
            self.teller.after_nan(self._watch.after_steps(training, first, end, part, record))

    def _check_selection(self) -> None:
        structure, layers = self._recorder.structure, self._options.layers
        known = [layer.name for layer in structure.layers] if structure else []
        if not any(selects(layers, name) for name in known):
            cause = "the step called no layer and no tap, and took no gradient"
            if known:
                wanted = getattr(layers, "pattern", layers)
                cause = f"layers={wanted!r} matches none of {listing(known)}"
            if known or not self._observer.failures:
                self._observer.failures.append(LayerLensError(cause))

    def _write_final_weights(self, training: Training) -> bool:
        """Returns whether they were new."""
        if not self._options.max_snapshot_bytes:
            return False
        old, now = self._final_weights, self._recorder.weights_now()
        self._final_weights = now
        if all(k in old and old[k].tobytes() == v.tobytes() for k, v in now.items()):  # NaNs too.
            return False
        training.log.add_final_weights(training.step, now)
        return True
