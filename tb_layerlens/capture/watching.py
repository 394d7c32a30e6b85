"""The watch over every step of a training, which has NaNs traced and spikes logged."""

import functools
import math
from collections import deque
from contextlib import closing, suppress
from dataclasses import replace

from tb_layerlens.capture.continuity import Training
from tb_layerlens.capture.nan_watch import Discovery, NanWatch
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.recent_steps import RecentSteps
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.skipping import Look, SkippedBatches
from tb_layerlens.capture.sparing import SparedSteps
from tb_layerlens.capture.spikes import STEPS_AFTER, STEPS_BEFORE
from tb_layerlens.failures import Backoff, Failures, cause_of
from tb_layerlens.records import format
from tb_layerlens.records.origin import Origin
from tb_layerlens.records.step import Document, StepRecord


class Watch:
    """It ends with the first NaN that does harm. After its own failure it starts afresh, later."""

    def __init__(self, recorder: Recorder, failures: Failures, is_on: bool) -> None:
        self._recorder, self._failures, self._is_on = recorder, failures, is_on
        self._history = recorder.observer.history
        self._nans: NanWatch | None = None
        self._backoff = Backoff()
        self._logged = deque[int](maxlen=STEPS_BEFORE + 1 + STEPS_AFTER)
        self.skipped, self._skips_written = SkippedBatches(), 0
        if is_on:
            self._history.restart()

    def can_wait(self, training: Training) -> bool:
        """Whether its latest steps may be taken in after the next one has run."""
        if not (self._is_on and self._nans):
            return not self._is_on
        with suppress(Exception):  # Then `after_steps` meets the same failure, and reports it.
            return training.last_spike is None and self._nans.can_wait(training.step)
        return False

    def after_steps(
        self,
        training: Training,
        step: int,
        stop: int,
        observed: ObservedStep,
        record: StepRecord | None,
    ) -> Origin | None:
        """Takes the steps from `step` up to `stop`, once the training has followed them."""
        if self._is_on and (training.has_met_nan or training.spared.are_too_many):
            self._end()
        if not (self._is_on and self._backoff.allows(step)):
            return None
        try:
            if record and training.schedule.last_logged == step:
                self._logged.append(step)
            nans = self._nans = self._nans or NanWatch(self._recorder, step)
            nans.recent.add(training.step, observed.losses)
            if observed.losses:
                self.skipped.note_update()
            is_late, spike = stop < training.step, training.last_spike
            # One replay serves all steps since the spike, unless a NaN ends the watch first.
            if spike is not None and not (
                is_late and step < spike + STEPS_AFTER and math.isfinite(sum(observed.losses))
            ):
                training.last_spike = None
                self._log_again(training, nans.recent, range(spike - STEPS_BEFORE, stop))
            elif spike is not None:
                nans.keep_recent_steps()
            found = _nan_in(nans, training.spared, step, stop, observed, record, is_late)
            self._backoff.succeed()
            return self._write(training, found)
        except Exception as error:
            self._nans = None
            self._backoff.fail(step)
            self._history.give_up("LayerLens had failed shortly before")
            if self._backoff.has_given_up:
                training.note(step, f"From step {step:,} no NaN is traced ({cause_of(error)}).")
            self._failures.report("trace a NaN or a spike", error)
            return None

    def after_skips(self, training: Training | None, look: Look, count: int) -> Origin | None:
        """Takes batches that the loop left out for a NaN. Gives an origin if that is news."""
        if not (self._nans if training else self._is_on):
            return None
        nans = self._nans or NanWatch(self._recorder, 0)
        self.skipped.add(nans, training.step if training else 0, look, count)
        return self._news_of_skips(training) if training else None

    def begin(self, training: Training) -> Origin | None:
        """Gives an origin if batches were skipped before the first step."""
        self.skipped.begin_at(training.step)
        return self._news_of_skips(training)

    def _news_of_skips(self, training: Training) -> Origin | None:
        if self.skipped.harm:
            return self._write(training, Discovery(self.skipped.harm))
        is_first = not self._skips_written
        is_due = self.skipped.count >= 2 * self._skips_written
        origin = self.write_skips(training) if is_due else None
        return origin if is_first else None

    def write_skips(self, training: Training) -> Origin | None:
        if not (origin := self.skipped.origin) or self.skipped.count == self._skips_written:
            return None
        self._skips_written = self.skipped.count
        return self._tell(training, format.BAD_BATCH, origin)

    def at_end(self, training: Training) -> Origin | None:
        nans, self._nans = self._nans, None
        return self._write(training, nans.at_end(training.step)) if nans else None

    def _log_again(self, training: Training, recent: RecentSteps, around: range) -> None:
        """Logs a spike's step and those around it, one of which did it."""
        if wanted := {*around} - {*self._logged}:
            with closing(recent.replay(log_from=min(wanted))) as steps:
                for step, observed in steps:
                    if step in wanted and observed.outline:
                        training.log.add(self._recorder.record(observed, step), keep_room=True)
                        self._logged.append(step)

    def _write(self, training: Training, found: Discovery | None) -> Origin | None:
        if not found:
            return None
        if not found.origin.spared_weights:
            self._end()
            training.has_met_nan = True
        if found.record:
            training.log.add(found.record)
        return self._tell(training, format.ORIGIN, found.origin)

    def _tell(self, training: Training, topic: str, origin: Origin) -> Origin:
        worker = self._recorder.observer.worker if self._recorder.has_one_share else None
        origin = replace(origin, worker=worker)
        training.tell(origin.last_step, Document(topic, origin.to_json()))
        return origin

    def _end(self) -> None:
        self._nans, self._is_on = None, False
        self._history.give_up("the first NaN has been found")


def _nan_in(
    nans: NanWatch,
    spared: SparedSteps,
    step: int,
    stop: int,
    observed: ObservedStep,
    record: StepRecord | None,
    is_late: bool,
) -> Discovery | None:
    found = None
    if record:
        nans.note_logged(step, observed, record)
    if is_spared := nans.spares_weights(observed):
        found = spared.add(step, functools.partial(nans.trace_spared, step, stop, observed, record))
    elif math.isfinite(sum(observed.losses)):
        spared.note_finite_loss()
    harm = nans.after_steps(step, stop, observed, record, is_late, is_spared)
    return (spared.unrecovered or harm) if harm else found
