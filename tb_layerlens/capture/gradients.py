"""Asks the user's own tape for the gradients at layer outputs, and picks the loss for each."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tb_layerlens.capture import private_keras, private_tf
from tb_layerlens.capture.naming import layers_within, own_variables
from tb_layerlens.capture.notes import CallNote, LossNote, TensorNote


class Tapes:
    """One replica's running tapes.

    Outputs that no trained weight precedes are on no tape, so we watch them. Going back to them
    could fail, which a trace survives but an eager step does not: there a tape of ours does it.
    """

    def __init__(self, watches: bool) -> None:
        self.running: list[Any] = []
        self._watches = watches
        self._own_tape: Any = None
        self._own_tape_runs = False
        self._own_scope = contextlib.ExitStack()
        self._on_own_tape: set[TensorNote] = set()

    def stopped(self, tape: Any) -> None:
        self.running = [other for other in self.running if other is not tape]
        if not self.running:
            self._own_scope.close()

    def after_gradient(self, tape: Any) -> None:
        """A tape that is not persistent stops when it is asked within its own block."""
        if not private_tf.is_running(tape):
            self.stopped(tape)

    def watch(self, note: TensorNote) -> None:
        if not self.running or not note.values.dtype.is_floating:
            return
        note.is_taped = self._watches or private_tf.is_on_a_tape(note.values)
        if not self._watches:
            return
        if not tf.executing_eagerly():
            for tape in self.running:
                tape.watch(note.values)
            return
        if not private_tf.is_on_a_tape(note.values):
            self._start_own_tape()
            self._own_tape.watch(note.values)
        if self._own_tape_runs:
            self._on_own_tape.add(note)

    def _start_own_tape(self) -> None:
        if self._own_tape is None:
            self._own_tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        if not self._own_tape_runs:
            self._own_scope.enter_context(self._own_tape)
            self._own_tape_runs = True
            self._own_scope.callback(setattr, self, "_own_tape_runs", False)

    def gradients(
        self, ask: Callable[[Any, Any], Any], tape: Any, sources: Any, notes: Sequence[TensorNote]
    ) -> tuple[Any, list[tuple[Any, bool]]]:
        """The gradients for `sources`, and for each note one with whether it is at the logits."""
        wanted = [(n.values, n.values if n.logits is None else n.logits) for n in notes]
        asked, pairs = ask(tape, (sources, wanted))
        missing = [
            at
            for at, (note, pair) in enumerate(zip(notes, pairs, strict=True))
            if note in self._on_own_tape and pair[0] is None and pair[1] is None
        ]
        if missing:
            with contextlib.suppress(Exception), private_tf.off_the_tapes():
                for at, pair in zip(
                    missing, ask(self._own_tape, [wanted[at] for at in missing]), strict=True
                ):
                    pairs[at] = pair
        return asked, [(logits, True) if own is None else (own, False) for own, logits in pairs]


def variables_among(sources: Iterable[Any]) -> list[Any]:
    """For each source its TensorFlow variable, or None."""
    backed = map(private_keras.backing, sources)
    return [source if isinstance(source, tf.Variable) else None for source in backed]


class Trainers:
    """Knows which losses train which layers, for steps with several (as in a GAN)."""

    def __init__(self, losses: Sequence[LossNote]) -> None:
        self._trained = {loss: set(map(id, loss.variables)) for loss in losses}
        self._known: dict[int, list[LossNote]] = {}
        self._latest: dict[int, list[LossNote]] = {}

    def of(self, call: CallNote) -> list[LossNote]:
        """The losses whose gradients belong to the call. Ask in execution order."""
        own = [loss for loss in self._trained if loss.replica == call.replica]
        if len(own) <= 1:
            return own
        for around in (call, *reversed(call.within)):
            if found := [loss for loss in self._of_layer(around.layer) if loss in own]:
                self._latest[call.replica] = found
                return found
        if found := [loss for loss in own if self._trained[loss] & call.variables_read]:
            return found
        # A weightless layer of its own goes with the layer before it, if that loss reaches it.
        return [*self._latest.get(call.replica, ()), *own]

    def _of_layer(self, layer: Any) -> list[LossNote]:
        if id(layer) not in self._known:
            held = {id(v) for inner in layers_within(layer) for _, v, _ in own_variables(inner)}
            self._known[id(layer)] = [loss for loss, ids in self._trained.items() if ids & held]
        return self._known[id(layer)]
