"""Notes layer calls, taps and gradients while a step runs eagerly or is traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.capture import hooks, private_keras, private_tf
from tb_layerlens.capture.gradients import Tapes, variables_among
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.notes import (
    CallNote,
    InputNote,
    LossNote,
    NestedNote,
    Note,
    TensorNote,
    labelled,
    suffixed,
)
from tb_layerlens.capture.plan import Plan
from tb_layerlens.options import Selection, selects

Original = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    names: Names
    layers: Selection
    examples: int
    on_device: bool
    """Whether activations are measured within the step, so that only statistics leave it."""
    watches: bool = True
    """Whether to go back further than the step does: to outputs that no trained weight precedes."""
    is_probe: bool = False
    traces_nan: bool = False


class Recording:
    """The notes of one graph, or of one eager step.

    `run_function` decides what becomes of a `tf.function` that is called within; `before_use`
    hears of layers, variables and optimizers before an eager step can change them.
    """

    def __init__(
        self,
        settings: Settings,
        run_function: Callable[..., Any],
        before_use: Callable[[Any], None] | None = None,
    ) -> None:
        self.settings = settings
        self.run_function = run_function
        self.before_use = before_use or (lambda _: None)
        self.graph = private_tf.current_graph()
        self.notes: list[Note] = []
        self.optimizers: dict[int, Any] = {}
        self.strategy: Any = None
        self.failure: Exception | None = None
        self.undo_seeds: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def active(self, only_functions: bool = False) -> Iterator[None]:
        targets = private_tf.FUNCTION_TARGETS
        if not only_functions:
            targets = [*targets, *private_tf.STEP_TARGETS, *private_keras.targets()]
        with hooks.Installed(targets), hooks.Listening(Listener(self)):
            yield

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Our code is not listened to, and its failure does not reach the step."""
        try:
            with hooks.Listening(None):
                yield
        except Exception as error:
            self.failure = self.failure or error


class Listener:
    """One thread's part in a recording. Its public methods are hooks: see `hooks`."""

    def __init__(self, recording: Recording, replica: int = 0) -> None:
        self.recording = recording
        self._replica = replica
        self._calls: list[CallNote] = []
        self._layers: list[Any] = []
        self._tapes = Tapes(recording.settings.watches)
        self._scalings: list[tuple[Any, Any, Any, bool]] = []
        self._variables_read: set[int] = set()

    @property
    def is_in_own_graph(self) -> bool:
        return private_tf.current_graph() is self.recording.graph

    def function_call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_own_graph:
            return original(function, *args, **kwargs)
        return self.recording.run_function(self, original, function, args, kwargs)

    def note_nested(
        self, plan: Plan, arguments: Sequence[Any], result: Any, payload: Sequence[Any]
    ) -> None:
        recording = self.recording
        results = tf.nest.flatten(result, expand_composites=True)
        within = tuple(self._calls)
        recording.notes.append(NestedNote(plan, self._replica, within, arguments, results, payload))
        recording.optimizers.update((id(optimizer), optimizer) for optimizer in plan.optimizers)
        recording.strategy = recording.strategy or plan.strategy
        if within and any(not isinstance(getattr(v.entry, "layer", ""), str) for v in plan.walk()):
            within[-1].is_leaf = False

    def layer_call(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not private_keras.is_layer(layer):
            return original(layer, *args, **kwargs)
        note = None
        with self.recording.own_work():
            note = self._begin(layer, args, kwargs)
        self._layers.append(layer)
        self._calls += [note] if note else []
        try:
            outputs = original(layer, *args, **kwargs)
        finally:
            self._layers.pop()
            if note:
                self._calls.pop()
        if note:
            with self.recording.own_work():
                self._end(note, outputs)
        return outputs

    def layer_build(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built:
            return original(layer, *args, **kwargs)
        with hooks.Listening(None):  # Building may call inner layers, on stand-ins for data.
            result = original(layer, *args, **kwargs)
        with self.recording.own_work():
            self.recording.before_use(layer)
        return result

    def tap(self, name: str, tensor: Any) -> None:
        with self.recording.own_work():
            if isinstance(private_keras.backing(tensor), tf.Variable):
                tensor = tf.convert_to_tensor(tensor)
            note = self._new_call(name, tensor)
            note.variables_read = frozenset(self._variables_read)
            self._variables_read.clear()
            self._end(note, tensor)

    def variable_read(self, original: Original, variable: Any) -> Any:
        self._variables_read.add(id(variable))
        return original(variable)

    def tape_start(self, original: Original, tape: Any) -> None:
        original(tape)
        self._tapes.running.append(tape)

    def tape_stop(self, original: Original, tape: Any) -> None:
        original(tape)
        with self.recording.own_work():
            self._tapes.stopped(tape)

    def scale_loss(self, original: Original, optimizer: Any, loss: Any) -> Any:
        with hooks.Listening(None):
            scaled = original(optimizer, loss)
        if scaled is not loss and self.is_in_own_graph:
            with self.recording.own_work(), private_tf.off_the_tapes():
                scale = original(optimizer, tf.ones((), tf.float32))
                skips = private_keras.skips_overflows(optimizer)
                self._scalings.append((scaled, loss, scale, skips))
        return scaled

    def optimizer_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        with self.recording.own_work():
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            self.recording.optimizers[id(inner)] = inner
            self.recording.before_use(inner)
        return original(optimizer, *args, **kw)

    def gradient(
        self,
        original: Original,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        flat = tf.nest.flatten(sources)
        variables = variables_among(flat)
        # A gradient with respect to data alone, as in a gradient penalty, trains nothing.
        if all(v is None for v in variables) or not self.is_in_own_graph or target is None:
            return original(tape, target, sources, output_gradients, unconnected_gradients)

        def ask(of: Any, wanted: Any) -> Any:
            return original(of, target, wanted, output_gradients)

        notes = self._taped_notes()
        with hooks.Listening(None):  # Going back may call layers again, to save memory.
            gradients, found = self._tapes.gradients(ask, tape, flat, notes)
        with self.recording.own_work():
            self._tapes.after_gradient(tape)
            trained = [(v, g) for v, g in zip(variables, gradients, strict=True) if v is not None]
            loss = self._note_loss(target, trained)
            for note, (gradient, at_logits) in zip(notes, found, strict=True):
                if gradient is not None:
                    note.gradients[loss] = (gradient, at_logits)
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            pairs = zip(gradients, flat, strict=True)
            gradients = [tf.zeros_like(source) if g is None else g for g, source in pairs]
        return tf.nest.pack_sequence_as(sources, gradients)

    def replicas(self, original: Original, strategy: Any, function: Any, *args: Any) -> Any:
        self.recording.strategy = strategy

        def in_replica(*args: Any, **kwargs: Any) -> Any:
            with hooks.Listening(Listener(self.recording, private_tf.replica_of_thread())):
                return function(*args, **kwargs)

        return original(strategy, in_replica, *args)

    def all_reduce(self, original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the sum over workers from the step's own collective: we add none."""
        result = original(owner, *args, **kwargs)
        with self.recording.own_work():
            strategy = self.recording.strategy
            is_sum = len(args) > 1 and str(getattr(args[0], "name", args[0])).upper() == "SUM"
            if is_sum and strategy and private_tf.worker_of(strategy)[1] > 1:
                self._note_sums(strategy, original.__name__, args[1], result)
        return result

    def _note_sums(self, strategy: Any, method: str, values: Any, sums: Any) -> None:
        if method == "batch_reduce_to":
            values = [value for value, _ in values]
        by_part = {
            id(part): strategy.experimental_local_results(total)[0]
            for value, total in zip(tf.nest.flatten(values), tf.nest.flatten(sums), strict=True)
            for part in strategy.experimental_local_results(value)
        }
        for note in self.recording.notes if self.is_in_own_graph else ():
            if isinstance(note, LossNote):
                found = ((at, by_part.get(id(g))) for at, g in enumerate(note.gradients))
                note.summed.update((at, total) for at, total in found if total is not None)

    def _begin(self, layer: Any, args: Sequence[Any], kwargs: Any) -> CallNote | None:
        recording = self.recording
        recording.before_use(layer)
        if recording.graph is not None and (undo := private_keras.seed_keeper(layer)):
            recording.undo_seeds.append(undo)
        data = [*args, *(value for key, value in kwargs.items() if "mask" not in key)]
        data = [part for part in data if labelled(part)]
        inputs = data[0] if len(data) == 1 else data
        if layer is recording.settings.names.model:
            if not self._layers:
                self._note_inputs(layer, inputs)
            return None
        # A cell runs once for each time step, and in a trace once more only to learn its shapes.
        if any(map(private_keras.loops_over_time, self._layers)):
            return None
        if not self._layers:
            arrays = [part for _, part in labelled(inputs) if isinstance(part, np.ndarray)]
            recording.notes += [InputNote("input", array) for array in arrays]
        if self._calls:
            self._calls[-1].is_leaf = False
        note = self._new_call(layer, inputs)
        if recording.settings.is_probe:
            for one in note.inputs:
                if not isinstance(one.tensor, np.ndarray):
                    self._tapes.watch(one)
        return note

    def _note_inputs(self, model: Any, inputs: Any) -> None:
        tensors = suffixed(inputs)
        names = private_keras.input_names(model)
        if len(names) != len(tensors) or isinstance(inputs, dict):
            is_keyed = isinstance(inputs, dict)
            names = [label[1:] if is_keyed else f"input{label}" for label, _ in tensors]
        self.recording.notes += map(InputNote, names, (tensor for _, tensor in tensors))

    def _new_call(self, layer: Any, inputs: Any) -> CallNote:
        settings = self.recording.settings
        enclosing = self._layers[-1] if self._layers else None
        return CallNote(
            layer,
            self._replica,
            tuple(self._calls),
            enclosing,
            selects(settings.layers, settings.names.layer(layer, enclosing).name),
            self.is_in_own_graph,
            len(self.recording.notes),
            [TensorNote(*pair) for pair in suffixed(inputs)],
        )

    def _end(self, note: CallNote, outputs: Any) -> None:
        note.outputs = [
            TensorNote(suffix, tensor, private_keras.mask_of(tensor), _logits_of(tensor))
            for suffix, found in suffixed(outputs)
            for tensor in [tf.constant(found) if isinstance(found, np.ndarray) else found]
        ]
        if note.is_reachable and note.is_selected:
            for output in note.outputs:
                self._tapes.watch(output)
        self.recording.notes.append(note)

    def _taped_notes(self) -> list[TensorNote]:
        return [
            tensor
            for note in self.recording.notes
            if isinstance(note, CallNote) and note.replica == self._replica
            for tensor in (*note.outputs, *note.inputs)
            if tensor.is_taped
        ]

    def _note_loss(self, target: Any, trained: Sequence[tuple[Any, Any]]) -> LossNote:
        variables, gradients = map(list, zip(*trained, strict=True))
        note = LossNote(self._replica, tf.nest.flatten(target), variables, gradients)
        matching = [at for at, scaling in enumerate(self._scalings) if scaling[0] is target]
        if self._scalings:
            # Without a match, the step went on computing with the scaled loss.
            _, loss, note.scale, note.skips_overflows = self._scalings.pop(
                matching[0] if matching else -1
            )
            unscaled = functools.partial(_unscaled, note.scale)
            note.targets = [loss] if matching else list(map(unscaled, note.targets))
        for variable in variables:
            self.recording.before_use(variable)
        self.recording.notes.append(note)
        return note


def _unscaled(scale: Any, target: Any) -> Any:
    return tf.cast(target, tf.float32) / scale


def _logits_of(tensor: Any) -> Any:
    """What Keras' cross-entropies use in place of a softmax or a sigmoid."""
    logits = private_keras.logits_of(tensor)
    is_traced = tf.is_symbolic_tensor(tensor)
    if logits is None and is_traced and tensor.op.type in ("Softmax", "Sigmoid"):
        return tensor.op.inputs[0]
    return logits if isinstance(logits, tf.Tensor) else None
