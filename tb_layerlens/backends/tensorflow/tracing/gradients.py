"""The gradients at layer outputs, from the user's own tape."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.sightings import SeenTensor
from tb_layerlens.backends.tensorflow import private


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
        self._on_own_tape: set[SeenTensor] = set()

    def stopped(self, tape: Any) -> None:
        self.running = [other for other in self.running if other is not tape]
        if not self.running:
            self._own_scope.close()

    def after_gradient(self, tape: Any) -> None:
        """A tape that is not persistent stops when it is asked within its own block."""
        if not private.is_running(tape):
            self.stopped(tape)

    def watch(self, output: SeenTensor) -> None:
        if not self.running or not output.values.dtype.is_floating:
            return
        output.is_taped = self._watches or private.is_on_a_tape(output.values)
        if not self._watches:
            return
        if not tf.executing_eagerly():
            for tape in self.running:
                tape.watch(output.values)
            return
        if not private.is_on_a_tape(output.values):
            self._start_own_tape()
            self._own_tape.watch(output.values)
        if self._own_tape_runs:
            self._on_own_tape.add(output)

    def _start_own_tape(self) -> None:
        if self._own_tape is None:
            self._own_tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        if not self._own_tape_runs:
            self._own_scope.enter_context(self._own_tape)
            self._own_tape_runs = True
            self._own_scope.callback(setattr, self, "_own_tape_runs", False)

    def gradients(
        self, ask: Callable[[Any, Any], Any], tape: Any, sources: Any, outputs: Sequence[SeenTensor]
    ) -> tuple[Any, list[tuple[Any, bool]]]:
        """The gradients for `sources`, and for each output one with whether it is at the logits."""
        wanted = [(n.values, n.values if n.logits is None else n.logits) for n in outputs]
        asked, pairs = ask(tape, (sources, wanted))
        missing = [
            at
            for at, (output, pair) in enumerate(zip(outputs, pairs, strict=True))
            if output in self._on_own_tape and pair[0] is None and pair[1] is None
        ]
        if missing:
            with contextlib.suppress(Exception), private.off_the_record():
                for at, pair in zip(
                    missing, ask(self._own_tape, [wanted[at] for at in missing]), strict=True
                ):
                    pairs[at] = pair
        return asked, [(logits, True) if own is None else (own, False) for own, logits in pairs]


def variables_among(sources: Iterable[Any]) -> list[Any]:
    """For each source its TensorFlow variable, or None."""
    backed = map(keras_private.backing, sources)
    return [source if isinstance(source, tf.Variable) else None for source in backed]
