"""The hooks that see TensorFlow's tapes, functions and replicas, in eager code or in a trace."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.backends import hooks, random_numbers
from tb_layerlens.backends.hooks import Original, Target
from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.listener import KerasListener, given_to_apply, scale_of_gradients
from tb_layerlens.backends.keras.sightings import (
    SeenCall,
    SeenLoss,
    SeenTensor,
    Settings,
    Sightings,
)
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.arrays import unscaled
from tb_layerlens.backends.tensorflow.tracing.gradients import Tapes, variables_among
from tb_layerlens.backends.tensorflow.tracing.sightings import Outlined, SeenFunction


class GraphSightings(Sightings):
    """The sightings of one graph, or of one eager step.

    `run_function` decides what becomes of a `tf.function` that is called within. Unless it
    `goes_back`, any gradients that it applies are another function's, and are seen there.
    """

    def __init__(
        self,
        settings: Settings,
        run_function: Callable[..., Any],
        before_use: Callable[[Any], None] | None = None,
        goes_back: bool = True,
    ) -> None:
        super().__init__(settings, before_use)
        self.run_function, self.goes_back = run_function, goes_back
        self.graph = private.current_graph()
        self.strategy: Any = None
        self.undo_seeds: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def active(self, targets: Sequence[Target] | None = None) -> Iterator[None]:
        """Listens to function calls, and to `targets`: by default all that a step does."""
        if targets is None:
            targets = [*private.STEP_TARGETS, *keras_private.targets()]
            # A probed function may draw its own noise, as SmoothGrad does.
            if self.settings.is_probe and self.settings.names.model is not None:
                targets += random_numbers.TARGETS
        with (
            hooks.Installed([*private.FUNCTION_TARGETS, *targets], private.leave_unconverted),
            hooks.Listening(Listener(self)),
        ):
            yield


class Listener(KerasListener, random_numbers.StandInRandom):
    sightings: GraphSightings

    def __init__(self, sightings: GraphSightings, replica: int = 0) -> None:
        super().__init__(sightings, replica)
        self._tapes = Tapes(sightings.settings.watches)
        self._scalings: list[tuple[Any, Any, Any, bool]] = []
        self._variables_read: set[int] = set()
        self._is_vectorizing = False

    @property
    def is_in_own_graph(self) -> bool:
        return private.current_graph() is self.sightings.graph and not self._is_vectorizing

    @property
    def is_differentiating(self) -> bool:
        return bool(self._tapes.running)

    def function_call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_own_graph:
            return original(function, *args, **kwargs)
        return self.sightings.run_function(self, original, function, args, kwargs)

    def vectorize(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """`tf.vectorized_map` traces its function for one example, as a pattern for other ops."""
        was_vectorizing, self._is_vectorizing = self._is_vectorizing, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_vectorizing = was_vectorizing

    def saw_function(
        self, outlined: Outlined, arguments: Sequence[Any], result: Any, tensors: Sequence[Any]
    ) -> None:
        sightings, within = self.sightings, tuple(self._calls)
        results = tf.nest.flatten(result, expand_composites=True)
        seen = SeenFunction(outlined, self._replica, within, arguments, results, tensors)
        sightings.seen.append(seen)
        sightings.optimizers.update((id(one), one) for one in outlined.optimizers)
        sightings.strategy = sightings.strategy or outlined.strategy
        events = outlined.outline.events
        if within and any(not isinstance(getattr(one, "layer", ""), str) for one in events):
            within[-1].is_leaf = False

    def tap(self, name: str, tensor: Any, is_attention: bool) -> Any:
        with self.sightings.own_work():
            is_variable = isinstance(keras_private.backing(tensor), tf.Variable)
            super().tap(name, tf.convert_to_tensor(tensor) if is_variable else tensor, is_attention)
            self.sightings.seen[-1].variables_read = frozenset(self._variables_read)
            self._variables_read.clear()
        return tensor

    def variable_read(self, original: Original, variable: Any) -> Any:
        self._variables_read.add(id(variable))
        return original(variable)

    def tape_start(self, original: Original, tape: Any) -> None:
        original(tape)
        self._tapes.running.append(tape)

    def tape_stop(self, original: Original, tape: Any) -> None:
        original(tape)
        with self.sightings.own_work():
            self._tapes.stopped(tape)

    def scale_loss(self, original: Original, optimizer: Any, loss: Any) -> Any:
        with hooks.Listening(None):
            scaled = original(optimizer, loss)
        if scaled is not loss and self.is_in_own_graph:
            with self.sightings.own_work(), private.off_the_record():
                scale = original(optimizer, tf.ones((), tf.float32))
                skips = keras_private.skips_overflows(optimizer)
                self._scalings.append((scaled, loss, scale, skips))
        return scaled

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

        taped = self._taped()
        with hooks.Listening(None):  # Going back may call layers again, to save memory.
            gradients, found = self._tapes.gradients(ask, tape, flat, taped)
        with self.sightings.own_work():
            self._tapes.after_gradient(tape)
            trained = [(v, g) for v, g in zip(variables, gradients, strict=True) if v is not None]
            loss = self._saw_loss(target, trained)
            for seen, (gradient, at_logits) in zip(taped, found, strict=True):
                if gradient is not None:
                    seen.gradients[loss] = (gradient, at_logits)
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            pairs = zip(gradients, flat, strict=True)
            gradients = [tf.zeros_like(source) if g is None else g for g, source in pairs]
        return tf.nest.pack_sequence_as(sources, gradients)

    def optimizer_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        """Keras 3 passes them all on to `apply`, which tf-keras lacks. There they come unscaled."""
        if not hasattr(optimizer, "apply"):
            pairs = list(args[0] if args else kw.pop("grads_and_vars"))  # Often an iterator.
            args = (pairs, *args[1:])
            with self.sightings.own_work():
                self._saw_applied(optimizer, pairs)
        elif original.__name__ == "apply":
            with self.sightings.own_work(), private.off_the_record():
                if loss := self._saw_applied(optimizer, given_to_apply(optimizer, *args, **kw)):
                    loss.scale = scale_of_gradients(optimizer)
        return super().optimizer_apply(original, optimizer, *args, **kw)

    def replicas(self, original: Original, strategy: Any, function: Any, *args: Any) -> Any:
        self.sightings.strategy = strategy

        def in_replica(*args: Any, **kwargs: Any) -> Any:
            with hooks.Listening(Listener(self.sightings, private.replica_of_thread())):
                return function(*args, **kwargs)

        return original(strategy, in_replica, *args)

    def all_reduce(self, original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the sum over workers from the step's own collective: we add none."""
        result = original(owner, *args, **kwargs)
        with self.sightings.own_work():
            strategy = self.sightings.strategy
            is_sum = len(args) > 1 and str(getattr(args[0], "name", args[0])).upper() == "SUM"
            if is_sum and private.worker_of(strategy)[1] > 1:
                self._saw_sums(strategy, original.__name__, args[1], result)
        return result

    def _saw_sums(self, strategy: Any, method: str, values: Any, sums: Any) -> None:
        if method == "batch_reduce_to":
            values = [value for value, _ in values]
        by_part = {
            id(part): strategy.experimental_local_results(total)[0]
            for value, total in zip(tf.nest.flatten(values), tf.nest.flatten(sums), strict=True)
            for part in strategy.experimental_local_results(value)
        }
        for seen in self.sightings.seen if self.is_in_own_graph else ():
            if isinstance(seen, SeenLoss):
                found = ((at, by_part.get(id(g))) for at, g in enumerate(seen.gradients))
                seen.summed.update((at, total) for at, total in found if total is not None)

    def _begin(self, layer: Any, args: Sequence[Any], kwargs: Any) -> SeenCall | None:
        if self.sightings.graph is not None and (undo := keras_private.seed_keeper(layer)):
            self.sightings.undo_seeds.append(undo)
        return super()._begin(layer, args, kwargs)

    def _watch_inputs(self, call: SeenCall, arguments: Any) -> Any:
        for one in call.inputs if self.sightings.settings.is_probe else ():
            if not isinstance(one.tensor, np.ndarray):
                self._tapes.watch(one)
        return arguments

    def _watch_outputs(self, call: SeenCall, outputs: Any) -> Any:
        """An identity op on an output would lose Keras' masks and logits, so they stay as is."""
        for one in call.outputs:
            if isinstance(one.tensor, np.ndarray):
                one.tensor = one.values = tf.constant(one.tensor)
            one.logits = _logits_of(one.tensor)
            if call.is_reachable and call.is_selected:
                self._tapes.watch(one)
        return outputs

    def _taped(self) -> list[SeenTensor]:
        return [
            tensor
            for seen in self.sightings.seen
            if isinstance(seen, SeenCall) and seen.replica == self._replica
            for tensor in (*seen.outputs, *seen.inputs)
            if tensor.is_taped
        ]

    def _trained(self) -> set[int]:
        functions = (one for one in self.sightings.seen if isinstance(one, SeenFunction))
        own = (one.outlined.trained for one in functions if one.replica == self._replica)
        return super()._trained().union(*own)

    def _saw_applied(self, optimizer: Any, pairs: Sequence[tuple[Any, Any]]) -> SeenLoss | None:
        variables = variables_among(variable for _, variable in pairs)
        if not (self.sightings.goes_back and (loss := self._hidden_loss(optimizer, variables))):
            return None
        loss.variables = variables
        # Accumulated ones are often variables, which the step goes on to clear.
        loss.gradients = [
            one if one is None or isinstance(one, tf.IndexedSlices) else tf.convert_to_tensor(one)
            for one, _ in pairs
        ]
        return self._add_loss(loss)

    def _saw_loss(self, target: Any, trained: Sequence[tuple[Any, Any]]) -> SeenLoss:
        variables, gradients = map(list, zip(*trained, strict=True))
        seen = SeenLoss(self._replica, tf.nest.flatten(target), variables, gradients)
        matching = [at for at, scaling in enumerate(self._scalings) if scaling[0] is target]
        if self._scalings:
            # Without a match, the step went on computing with the scaled loss.
            _, loss, seen.scale, seen.skips_overflows = self._scalings.pop(
                matching[0] if matching else -1
            )
            seen.targets = [loss] if matching else [unscaled(t, seen.scale) for t in seen.targets]
        return self._add_loss(seen)

    def _add_loss(self, seen: SeenLoss) -> SeenLoss:
        for variable in seen.variables:
            self.sightings.before_use(variable)
        self.sightings.seen.append(seen)
        return seen


def _logits_of(tensor: Any) -> Any:
    """What Keras' cross-entropies use in place of a softmax or a sigmoid."""
    logits = keras_private.logits_of(tensor)
    is_traced = tf.is_symbolic_tensor(tensor)
    if logits is None and is_traced and tensor.op.type in ("Softmax", "Sigmoid"):
        return tensor.op.inputs[0]
    return logits if isinstance(logits, tf.Tensor) else None
