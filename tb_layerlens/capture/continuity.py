"""A training's place among its model's trainings: its first step, its schedule and its log."""

import atexit
import contextlib
import copy
import math
import statistics
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tb_layerlens import storage
from tb_layerlens.capture import step_count
from tb_layerlens.capture.curves import Curves
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import Counts, LossScale, Observer
from tb_layerlens.capture.reporting import Reporter
from tb_layerlens.capture.schedule import Schedule
from tb_layerlens.capture.sparing import SparedSteps
from tb_layerlens.capture.spikes import STEPS_AFTER, Spikes
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.records import format, start
from tb_layerlens.records.sharing import Sharing
from tb_layerlens.records.step import Document, StepRecord
from tb_layerlens.writing.attempt import AttemptStart
from tb_layerlens.writing.log import Log

# So many trainings in a row are attempts of their own. Further ones extend the last of them.
_TRAININGS_BEFORE_A_LOOP = 8
_SHORT_STEPS = 20
_LOSSES_KEPT = 32
_CONDITIONS_KEPT = 16


class Conditions(NamedTuple):
    """What a training runs under."""

    compiled: Hashable = None
    """Stands for the optimizers, the loss and the step's code."""
    trainable: Hashable = None


class Outset(NamedTuple):
    """What is known once the first step's optimizers are."""

    conditions: Conditions
    counts: Counts
    scale: LossScale | None
    step_from_epoch: int
    """The first step's number, if nothing else tells."""
    worker: int
    about: start.Start
    sharing: Sharing


class Training:
    """One training, which goes on from `earlier`. It holds nothing that keeps the model alive."""

    def __init__(
        self, earlier: "Training | None", outset: Outset, options: Options, failures: Failures
    ) -> None:
        initial_step, options = options.initial_step, options.for_logs()
        self._options = options
        self._about, self._scale = outset.about, outset.scale
        self._skips: list[step_count.Skip] = list(earlier._skips) if earlier else []
        # Mirrored workers must choose the same steps, though they may not see the same folder.
        self._heeds_folder = not outset.sharing.is_mirrored
        if outset.scale and not earlier and any(outset.counts.values()) and self._heeds_folder:
            with failures.guard("read how many steps the loss scaler had skipped"):
                self._skips = step_count.logged_skips(options.location)
        self._batches = step_count.batches_seen(outset.counts, outset.scale, self._skips)
        # Without an optimizer, only the folder tells going on from starting over.
        if earlier and not self._batches and options.location != earlier._options.location:
            earlier = None
        counted = min(self._batches.values(), default=0)
        first = earlier._next_step(self._batches) if earlier else counted or outset.step_from_epoch
        if not earlier and 0 < counted < outset.step_from_epoch and self._heeds_folder:
            with failures.guard(f"look into {options.location}"):
                first = step_count.resumed_step(options.location, counted, outset.step_from_epoch)
        self.step: int = first if initial_step is None else initial_step
        """The number of the next step."""
        self._first_step = self.step
        self._uncounted = self.step - counted

        reasons: Sequence[str] = [start.RESTART if self.step else start.FIRST]
        self.schedule, self.curves, self._spikes = Schedule(options.every), Curves(), Spikes()
        self.last_spike: int | None = None
        self.log = Log(options, AttemptStart(self.step, outset.worker, outset.sharing), failures)
        self.reporter = Reporter(options.location)
        self._losses = deque[float](maxlen=_LOSSES_KEPT)
        self._learning_rate: float | None = None
        self._seen: tuple[Conditions, ...] = (outset.conditions,)
        self._trained: set[Hashable] = set()
        self._in_a_row = 1
        self.is_in_a_loop = False
        self.has_met_nan = False
        """Whether a harmful NaN is on record, from this training or one that it continues."""
        self.spared = SparedSteps()
        if earlier:
            with failures.guard(f"look into {options.location}"):
                reasons = self._go_on_from(earlier, outset.conditions)
        self.schedule.go_to(self.step)
        if reasons:
            self._start_densely(self.step, reasons)
        _UNENDED.add(self)

    def follow(self, step: int, stop: int, observed: ObservedStep, observer: Observer) -> None:
        """Takes in the steps from `step` up to `stop`, logged or not, once they are counted."""
        self.curves.add_step(step, observed)
        if self.curves.is_full:
            self.write_curves()
        self._losses.extend(observed.losses[:1])
        # Workers must log the same steps, and one's own loss tells the others nothing.
        is_followed = len(observed.losses) == 1 and not observer.sharing.averages_losses
        if is_followed and self._spikes.is_spike(observed.losses[0]):
            self.last_spike, self.schedule.all_until = step, stop + STEPS_AFTER
        if observed.learning_rate is not None:
            self._learning_rate = observed.learning_rate
        if observed.trained and observed.trained not in self._trained:
            if self._trained:
                self._start_densely(stop, [start.OTHER_WEIGHTS])
            self._trained.add(observed.trained)
        if before := self._scale:
            late = observed.scaler_after
            self._scale = scale = before._replace(now=late[0]) if late else observer.loss_scale()
            if scale and scale.now < before.now:
                applied = late[1] if late else min(observer.counts().values(), default=0)
                skip = step_count.Skip(applied, scale.now, stop - self._uncounted - applied)
                self._skips = [*(one for one in self._skips if one.skipped < skip.skipped), skip]
                self.tell(stop - 1, skip.to_document())

    def would_be_spike(self, loss: float) -> bool:
        """If it were the next step's."""
        return copy.copy(self._spikes).is_spike(loss)

    @property
    def may_go_on(self) -> bool:
        """Whether it is one of several short trainings in a row, and so may not be the last."""
        return self._in_a_row > 1 and self.step - self._first_step < _SHORT_STEPS

    def tell(self, step: int, *documents: Document) -> None:
        self.log.add(StepRecord(step, documents=documents), keep_room=True)

    def note(self, step: int, message: str) -> None:
        """Adds a sentence to the run's problems."""
        self.tell(step, Document(format.NOTE, {"message": message}))

    def write_curves(self) -> None:
        if record := self.curves.take():
            self.log.add(record, keep_room=True)

    def hand_on(self, subject: Any, observer: Observer) -> None:
        """Makes this what the next training of `subject` goes on from."""
        _UNENDED.discard(self)
        self._batches = step_count.batches_seen(observer.counts(), self._scale, self._skips)
        if subject is not None:
            _LATEST[id(subject)] = weakref.ref(subject), self
        for key, (reference, _) in list(_LATEST.items()):
            if reference() is None:
                _LATEST.pop(key, None)

    def _next_step(self, batches: Counts) -> int:
        """The optimizer may have trained without us since, or have been restored to before."""
        moves = [seen - self._batches[key] for key, seen in batches.items() if key in self._batches]
        return max(self.step + min(moves, default=0), 0)

    def _go_on_from(self, earlier: "Training", conditions: Conditions) -> list[str]:
        """Gives what is new."""
        options, last, is_new = self._options, earlier._seen[0], conditions not in earlier._seen
        folder = storage.join(options.location, format.FOLDER)
        is_gone = self._heeds_folder and not storage.is_folder(folder)
        differences = {
            start.NEW_FOLDER: options.location != earlier._options.location or is_gone,
            start.NEW_COMPILE: is_new and conditions.compiled != last.compiled,
            start.OTHER_WEIGHTS: is_new and conditions.trainable != last.trainable,
            start.RESTART: self.step < earlier.step,
        }
        self._seen = tuple(dict.fromkeys([conditions, *earlier._seen]))[:_CONDITIONS_KEPT]
        self._losses, self._learning_rate = earlier._losses.copy(), earlier._learning_rate
        if not differences[start.NEW_FOLDER]:
            all_until = 0 if differences[start.RESTART] else earlier.schedule.all_until
            self.schedule = replace(earlier.schedule, every=options.every, all_until=all_until)
        if not (differences[start.NEW_FOLDER] or differences[start.RESTART]):
            self.reporter, self._spikes = earlier.reporter, earlier._spikes
            self._in_a_row = earlier._in_a_row + 1
            if self._in_a_row > _TRAININGS_BEFORE_A_LOOP and options == earlier._options:
                self.log, self.is_in_a_loop = earlier.log, True
        if not any(differences.values()):
            self.has_met_nan, self.spared = earlier.has_met_nan, earlier.spared
        return [reason for reason, differs in differences.items() if differs]

    def _start_densely(self, step: int, reasons: Sequence[str]) -> None:
        if self.schedule.start_densely(step):
            finite = list(filter(math.isfinite, self._losses))
            about = replace(
                self._about,
                reasons=tuple(reasons),
                earlier_loss=statistics.fmean(finite) if finite else None,
                earlier_learning_rate=self._learning_rate,
            )
            self.tell(step, Document(format.START, about.to_json()))
            self._losses.clear()
            self._spikes = Spikes()


# Kept beside the models, so that a saved model carries nothing of ours. A `WeakKeyDictionary` has
# a finalizer, which would swallow a Ctrl-C.
_LATEST: dict[int, tuple["weakref.ref[Any]", Training]] = {}
_UNENDED: set[Training] = set()


@atexit.register
def _write_last_curves() -> None:
    """Of a `watch` that was never closed, or a `fit` that raised."""
    for training in list(_UNENDED):
        with contextlib.suppress(Exception):  # In a forked child they are the parent's to write.
            training.write_curves()
            training.log.flush()


def latest_training(subject: Any) -> Training | None:
    found = _LATEST.get(id(subject))
    return found[1] if found and found[0]() is subject else None
