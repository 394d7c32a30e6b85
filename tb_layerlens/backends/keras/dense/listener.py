"""The hooks that JAX and PyTorch share. Each catches the gradient at a tensor in its own way."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.lineage import Lineage
from tb_layerlens.backends.keras.listener import KerasListener
from tb_layerlens.backends.keras.sightings import (
    SeenCall,
    SeenLoss,
    SeenTensor,
    SeenTerm,
    Sightings,
    is_float,
    labelled,
)
from tb_layerlens.capture.observed import Batch, Feed

Gradients = dict[SeenLoss, tuple[Any, bool]]
"""As in `SeenTensor`. They are filled in during the backward pass."""


class DenseListener(KerasListener):
    def __init__(self, sightings: Sightings) -> None:
        super().__init__(sightings)
        self.made_from: dict[int, Sequence[int]] = {}
        """By a tensor's key, those of the tensors that it was computed from."""
        self._caught: dict[int, Gradients] = {}
        self._at_logits: dict[int, Gradients] = {}
        self._scaling: tuple[Any, Any, Any, bool] | None = None

    @abstractmethod
    def _catch(self, tensor: Any, alone: bool) -> tuple[Any, Gradients] | None:
        """The tensor to go on with, and its gradients to come; None if it will have none.

        With `alone` those are only what comes back through the tensor given out.
        """

    def feeds(self, batch: Batch) -> dict[int, Sequence[Feed]]:
        seen = self.sightings.seen
        lineage = Lineage(seen, batch, self._dialect, lambda _, key: self.made_from.get(key, ()))
        return {at: found for at in range(len(seen)) if (found := lineage.into(at)) is not None}

    def watched(self, nest: Any) -> Any:
        """Its tensors, such that each has one gradient for all its users."""
        ports = [SeenTensor("", one, one) for _, one in labelled(nest, self._dialect.types)]
        with hooks.Listening(None):
            return private.substituted(nest, self._watch_all(ports, alone=False))

    def stateless_call(
        self, original: Original, layer: Any, trained: Any, others: Any, /, *args: Any, **kw: Any
    ) -> Any:
        """It goes past `__call__`, and gives the new state behind the outputs."""
        rest: list[Any] = []

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            outputs, *rest[:] = original(layer, trained, others, *args, **kwargs)
            return outputs

        return (self.layer_call(call, layer, *args, **kw), *rest)

    def probabilities(self, original: Original, logits: Any, /, *args: Any, **kwargs: Any) -> Any:
        caught = None
        with self.sightings.own_work():
            caught = self._watch(logits) if self._calls and self._calls[-1].is_selected else None
        result = original(caught[0] if caught else logits, *args, **kwargs)
        if caught:
            self._at_logits[self._dialect.key(result)] = caught[1]
        return result

    def scale_loss(self, original: Original, optimizer: Any, loss: Any) -> Any:
        with hooks.Listening(None):
            scaled = original(optimizer, loss)
        if scaled is not loss:
            with self.sightings.own_work():
                scale = self._scale_of(original, optimizer)
                self._scaling = scaled, loss, scale, private.skips_overflows(optimizer)
        return scaled

    def _scale_of(self, original: Original, optimizer: Any) -> Any:
        return original(optimizer, private.keras_ops().ones((), "float32"))

    def _new_loss(self, target: Any) -> SeenLoss:
        """Call it before the backward pass."""
        loss, scaling, self._scaling = SeenLoss(0, [target], [], []), self._scaling, None
        if scaling:
            scaled, unscaled, loss.scale, loss.skips_overflows = scaling
            # Without a match, the step went on computing with the scaled loss.
            loss.targets = [unscaled if scaled is target else target / loss.scale]
        return loss

    def _after_backward(self) -> None:
        for one, at_logits in self._heads():
            one.gradients = {loss: (own, True) for loss, (own, _) in at_logits.items()}

    def _heads(self) -> Iterator[tuple[SeenTensor, Gradients]]:
        """Probabilities for a cross-entropy get the gradient at their logits, as on TensorFlow.

        Not if it takes them for logits: only TensorFlow's then looks behind them.
        """
        seen, key, outer = self.sightings.seen, self._dialect.key, self._outer_key
        terms = (one for one in seen if isinstance(one, SeenTerm))
        heads = {outer(term.predictions) for term in terms if term.settings.from_logits is False}
        for call in seen if heads and self._at_logits else ():
            for one in call.outputs if isinstance(call, SeenCall) else ():
                if key(one.tensor) in self._at_logits and outer(one.tensor) in heads:
                    yield one, self._at_logits[key(one.tensor)]

    def _outer_key(self, tensor: Any) -> int:
        """Of the tensor that stands for it where the step is now."""
        return self._dialect.key(tensor)

    def _watch(self, tensor: Any, alone: bool = False) -> tuple[Any, Gradients] | None:
        key, is_own = self._dialect.key, isinstance(tensor, self._dialect.types)
        if not (is_own and is_float(tensor) and self.is_differentiating and self.is_in_own_graph):
            return None
        if not alone and key(tensor) in self._caught:
            return tensor, self._caught[key(tensor)]
        if caught := self._catch(tensor, alone):
            self._caught[key(caught[0])] = caught[1]
            if caught[0] is not tensor:
                private.hand_over_mask(tensor, caught[0])
                self.made_from[key(caught[0])] = [key(tensor)]
                if key(tensor) in self._at_logits:
                    self._at_logits[key(caught[0])] = self._at_logits[key(tensor)]
        return caught

    def _watch_outputs(self, call: SeenCall, outputs: Any) -> Any:
        if not (call.is_reachable and call.is_selected):
            return outputs
        replaced = self._watch_all(call.outputs, alone=False)
        for one in call.outputs:
            one.tensor = one.values = replaced.get(id(one.tensor), one.tensor)
        return private.substituted(outputs, replaced)

    def _watch_inputs(self, call: SeenCall, arguments: Any) -> Any:
        settings = self.sightings.settings
        if not (settings.is_probe or settings.traces_nan):
            return arguments
        return private.substituted(arguments, self._watch_all(call.inputs, settings.traces_nan))

    def _watch_all(self, ports: Sequence[SeenTensor], alone: bool) -> dict[int, Any]:
        """By a tensor's id, the one that takes its place."""
        caught = {id(one.tensor): one.tensor for one in ports}
        caught = {key: self._watch(tensor, alone) for key, tensor in caught.items()}
        for one in ports:
            if found := caught[id(one.tensor)]:
                one.is_taped, one.gradients = True, found[1]
        return {key: found[0] for key, found in caught.items() if found and id(found[0]) != key}
