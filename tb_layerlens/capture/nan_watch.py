"""Notices the first NaN or infinity of a training, and replays recent steps to find its origin."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import private_tf, state, structures, twins
from tb_layerlens.capture.agenda import Agenda
from tb_layerlens.capture.assembly import Assembly
from tb_layerlens.capture.before import Before, read
from tb_layerlens.capture.journal import Journal, Page
from tb_layerlens.capture.layout import Layout
from tb_layerlens.capture.locating import BadInput, Harmless, Locator, bad_inputs, non_finite
from tb_layerlens.capture.observer import Capture
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.records import names, origin
from tb_layerlens.records.measurement import Flag
from tb_layerlens.records.names import Key
from tb_layerlens.records.origin import Origin
from tb_layerlens.records.step import StepRecord

# The loss is looked at after every step, the weights at least this often.
CHECK_EVERY = 200
# Under XLA and on a GPU a replay repeats a step only to rounding.
_SAME_LOSS = 1e-3
_MAPPINGS = (dict, Mapping)

Batch = Sequence[tuple[str, Any]]
"""A step's arguments by name."""


class Discovery(NamedTuple):
    origin: Origin
    record: StepRecord | None = None
    """Of the step that made it, with a snapshot."""


class Logged(NamedTuple):
    capture: Capture
    record: StepRecord


class NanWatch:
    """`name_batch` names the arguments of a call of the traced step."""

    def __init__(
        self, recorder: Recorder, is_traced: bool, name_batch: Callable[[Any, Any], Batch]
    ) -> None:
        self._recorder = recorder
        self._name_batch = name_batch
        self.journal = Journal()
        self._is_traced = is_traced
        self._clean_at: int | None = None
        """The weights were finite before this step."""
        self._journal_starts = 0
        self._harmless: set[Harmless] = set()
        self._harmless_inputs: set[str] = set()
        self._follows_result = True
        self._last_call: twins.Invocation | None = None
        self._start_journal(0)

    def before_call(self, call: twins.Invocation) -> None:
        self._last_call = call
        self.journal.add(call)

    def after_steps(
        self, first: int, stop: int, returned: object, batch: Batch, logged: Logged | None
    ) -> Discovery | None:
        """Call it after the steps from `first` up to `stop`, which is one step if it is logged."""
        is_first = self._clean_at is None
        if is_first:
            self._clean_at = self._journal_starts = first
        pages = self.journal.pages
        if not self.journal.obstacle and len(pages) != stop - self._journal_starts:
            self.journal.give_up("several steps run in one execution")
        loss = _loss_in(returned) if self._follows_result else None
        if self.journal.pages:
            pages[-1].loss = loss
        is_suspect = loss is not None and not math.isfinite(loss)

        if logged:
            if is_first:
                self._excuse_infinite_weights(logged.record)
            is_suspect = is_suspect or self._shows_harm(logged.record)
            if not is_suspect:
                self._excuse(logged, batch)
                if self._recorder.observer.settings.layers is None:
                    self._clean_at = stop
        if not is_suspect and (stop - self._journal_starts >= CHECK_EVERY or self.journal.is_full):
            is_suspect = not self._weights_are_finite()
            if not is_suspect:
                self._clean_at = stop
                self._start_journal(stop)
        return self._investigate(first, stop, batch, logged, loss) if is_suspect else None

    def at_end(self, stop: int) -> Discovery | None:
        if self._clean_at is None or self._clean_at == stop or self._weights_are_finite():
            return None
        return self._investigate(stop - 1, stop, (), None, None)

    def _start_journal(self, step: int) -> None:
        self._journal_starts = step
        self.journal.clear()
        if not self._is_traced:
            self.journal.give_up("the step runs Python code, which cannot be replayed")

    def _investigate(
        self, first: int, stop: int, batch: Batch, logged: Logged | None, loss: float | None
    ) -> Discovery | None:
        assert self._clean_at is not None
        why, last = self.journal.obstacle, stop - 1
        if not why:
            if found := self._replay():
                return found
            why = "the steps did not replay the same"
        batch = batch or self._batch_of(self._last_call)
        if logged:
            layout = self._layout_of(logged.capture)
            locator = Locator(logged.record, layout, structures.describe(layout), self._harmless)
            old = locator.old_damage()
            if old and self._clean_at == first:
                return Discovery(old)
            if old:
                last = first - 1
            elif not locator.did_harm and self._weights_are_finite():
                self._follows_result = False  # What the step returns is not what trains it.
                return None
            elif self._recorder.observer.settings.layers is None:
                found_at = locator.find(self._bad_inputs(batch, layout))
                record = self._with_snapshot(logged.capture, first, None)
                return Discovery(found_at, StepRecord(first, snapshot=record.snapshot))
        elif stop - first == 1 and loss is not None and (inputs := self._bad_inputs(batch, None)):
            name, value, examples = inputs[0]
            return Discovery(Origin(origin.INPUT, first, first, value, None, name, None, examples))
        value = "Inf" if loss is not None and math.isinf(loss) else "NaN"
        start = min(self._clean_at, last)
        return Discovery(Origin(origin.UNKNOWN, start, last, value, why_unknown=why))

    def _replay(self) -> Discovery | None:
        """Runs the journal's steps again, and then puts every variable back as it is now."""
        journal = self.journal
        handles = [handle for handle, _ in journal.checkpoint]
        now = state.save(handles)
        try:
            state.restore(journal.checkpoint)
            for step, page in enumerate(journal.pages, self._journal_starts):
                state.restore(page.patch)
                before = state.save(handles)
                loss = _loss_in(page.call.run_untouched())
                if page.loss is not None and (loss is None or not _is_same(loss, page.loss)):
                    return None
                if not (math.isfinite(page.loss or 0) and self._weights_are_finite()):
                    state.restore(before)
                    return self._examine(step, page)
            return None
        finally:
            state.restore(now)

    def _examine(self, step: int, page: Page) -> Discovery | None:
        """Runs one step with every layer captured, whatever `layers` says."""
        observer = self._recorder.observer
        twin = twins.trace_twin(page.call, replace(observer.settings, layers=None, traces_nan=True))
        if twin is None:
            return None
        before = Before(())
        before.note(observer.names.model)
        before.note_plan(twin.plan)
        returned, payload = twin.run(page.call)
        capture = Capture(twin.plan, payload, before)
        layout = self._layout_of(capture)
        agenda = Agenda(layout, None, before.values, len(payload))
        assembly = Assembly(capture, agenda, observer.settings.on_device)
        whole = assembly.record(step, None, None, self._recorder.helpers)
        locator = Locator(whole, layout, structures.describe(layout), self._harmless)
        if not (locator.did_harm or locator.old_damage()):
            return None
        found = locator.old_damage() or locator.find(
            self._bad_inputs(self._batch_of(page.call), layout)
        )
        return Discovery(found, self._with_snapshot(capture, step, returned))

    def _layout_of(self, capture: Capture) -> Layout:
        return Layout(capture, self._recorder.observer.names)

    def _with_snapshot(self, capture: Capture, step: int, returned: object) -> StepRecord:
        layout, layers = self._layout_of(capture), self._recorder.observer.settings.layers
        agenda = Agenda(layout, layers, capture.before.values, len(capture.payload))
        return self._recorder.record(capture, agenda, step, returned, snapshot=True)

    def _batch_of(self, call: twins.Invocation | None) -> Batch:
        return self._name_batch(call.args, call.kwargs) if call and self._is_traced else ()

    def _bad_inputs(self, batch: Batch, layout: Layout | None) -> list[BadInput]:
        """The model's inputs go by their own names, and come before labels."""
        found = [*_bad_model_inputs(layout), *bad_inputs(batch)]
        return [one for one in found if one.name not in self._harmless_inputs]

    def _shows_harm(self, record: StepRecord) -> bool:
        return any(not math.isfinite(v) for k, v in record.metrics.items() if k == "loss") or any(
            series.kind == names.UPDATE
            and any((series.key, value) not in self._harmless for value in non_finite(stats))
            for series, stats in record.measurements.non_finite
        )

    def _excuse_infinite_weights(self, record: StepRecord) -> None:
        """One that is infinite from the start is a constant, such as a causal mask."""
        for series, stats in record.measurements.non_finite:
            if series.kind == names.WEIGHT and non_finite(stats) == ["Inf"]:
                self._harmless |= {(series.key, "Inf"), (Key(series.name, names.UPDATE), "NaN")}

    def _excuse(self, logged: Logged, batch: Batch) -> None:
        for series, stats in logged.record.measurements.non_finite:
            if not stats.flags & Flag.STEP_SKIPPED:
                self._harmless.update((series.key, value) for value in non_finite(stats))
        if logged.record.snapshot or self._clean_at == logged.record.step == self._journal_starts:
            batch = batch or self._batch_of(self._last_call)
            found_inputs = self._bad_inputs(batch, self._layout_of(logged.capture))
            self._harmless_inputs.update(one.name for one in found_inputs)

    def _weights_are_finite(self) -> bool:
        on_device = self._recorder.observer.settings.on_device
        for weight in self._recorder.weights:
            value = read(weight.variable)
            if value.dtype.is_floating and not _is_finite(value, on_device):
                is_excused = (Key(weight.name, names.WEIGHT), "Inf") in self._harmless
                if not is_excused or tf.reduce_any(tf.math.is_nan(value)):
                    return False
        return True


def _is_finite(tensor: Any, on_device: bool) -> bool:
    if on_device:
        return bool(tf.reduce_all(tf.math.is_finite(tensor)))
    return bool(np.isfinite(private_tf.view(tensor)).all())


def _bad_model_inputs(layout: Layout | None) -> list[BadInput]:
    inputs = layout.input_at.values() if layout and not layout.plan.strategy else ()
    return bad_inputs([(e.name, v.tensor(e.values)) for e, v in inputs if e.values is not None])


def _loss_in(returned: object) -> float | None:
    """Of a dict, the sum of the entries named like losses; else the first single float."""
    # The usual types come first: asking an abstract class is slow, and this runs on every step.
    if type(returned) is private_tf.EagerTensor:
        return private_tf.single_float(returned)
    if isinstance(returned, _MAPPINGS):
        total = None
        for name, value in returned.items():
            if "loss" in str(name) and (loss := _loss_in(value)) is not None:
                total = loss if total is None else total + loss
        return total
    if isinstance(returned, tuple | list):
        return next((loss for loss in map(_loss_in, returned) if loss is not None), None)
    return float(returned) if isinstance(returned, float | np.floating) else None


def _is_same(loss: float, other: float) -> bool:
    if not (math.isfinite(loss) or math.isfinite(other)):
        return True
    return math.isclose(loss, other, rel_tol=_SAME_LOSS, abs_tol=1e-6)
