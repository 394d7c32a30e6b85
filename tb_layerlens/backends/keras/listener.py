"""The hooks that see Keras' layers, losses, attentions and optimizers, on any back end."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original
from tb_layerlens.backends.keras import losses, private
from tb_layerlens.backends.keras.attention import Product, Scores, scores_given_to
from tb_layerlens.backends.keras.sightings import (
    SeenCall,
    SeenInput,
    SeenLoss,
    SeenTensor,
    SeenTerm,
    Sightings,
    labelled,
    suffixed,
)
from tb_layerlens.options import selects


class KerasListener(ABC):
    """One thread's part in the sightings. Its public methods are hooks: see `hooks`."""

    def __init__(self, sightings: Sightings, replica: int = 0) -> None:
        self.sightings = sightings
        self._dialect = sightings.settings.dialect
        self._replica = replica
        self._calls: list[SeenCall] = []
        self._layers: list[Any] = []

    @property
    @abstractmethod
    def is_in_own_graph(self) -> bool:
        """False within a loop or a branch, whose tensors cannot leave it."""

    @property
    @abstractmethod
    def is_differentiating(self) -> bool: ...

    @abstractmethod
    def _watch_outputs(self, call: SeenCall, outputs: Any) -> Any:
        """Arranges for their gradients, and gives the outputs that the step goes on with."""

    @abstractmethod
    def _watch_inputs(self, call: SeenCall, arguments: Any) -> Any:
        """The same for a call's arguments, where the settings ask for that."""

    def layer_call(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not private.is_layer(layer):
            return original(layer, *args, **kwargs)
        seen = None
        with self.sightings.own_work():
            if self._calls and private.is_softmax(layer):
                self._saw_softmax(layer, args, kwargs)
            seen = self._begin(layer, args, kwargs)
            args, kwargs = self._watch_inputs(seen, (args, kwargs)) if seen else (args, kwargs)
        self._layers.append(layer)
        self._calls += [seen] if seen else []
        try:
            outputs = original(layer, *args, **kwargs)
        finally:
            self._layers.pop()
            if seen:
                self._calls.pop()
        if seen:
            with self.sightings.own_work():
                outputs = self._end(seen, outputs)
        return outputs

    def layer_build(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built:
            return original(layer, *args, **kwargs)
        with hooks.Listening(None):  # Building may call inner layers, on stand-ins for data.
            result = original(layer, *args, **kwargs)
        with self.sightings.own_work():
            self.sightings.before_use(layer)
        return result

    def tap(self, name: str, tensor: Any, is_attention: bool) -> Any:
        with self.sightings.own_work():
            seen = self._new_call(name, tensor)
            seen.attention += [Scores(tensor)] if is_attention else []
            return self._end(seen, tensor)
        return tensor

    def loss_call(self, original: Original, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A loss of the user's own counts only if it calls none of Keras'."""
        seen, count = self.sightings.seen, len(self.sightings.seen)
        result = original(loss, *args, **kwargs)
        with self.sightings.own_work():
            given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
            pair = given["y_true"], given["y_pred"]
            is_used = self.is_differentiating or self.sightings.settings.is_validation
            is_outer = any(isinstance(one, SeenTerm) for one in seen[count:])
            if (
                is_used
                and self.is_in_own_graph
                and all(map(self._dialect.is_dense, pair))
                and not is_outer
            ):
                settings = losses.settings_of(loss, given.get("sample_weight") is not None)
                seen.append(SeenTerm(self._replica, settings, losses.unit_axis_of(loss), *pair))
        return result

    def attention(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with self.sightings.own_work(), contextlib.suppress(TypeError):  # Of a later Keras.
            result = self._saw_attention(Product(*args, **kwargs), result)
        return result

    def attention_softmax(
        self, original: Original, layer: Any, scores: Any, attention_mask: Any = None
    ) -> Any:
        mask = attention_mask
        if mask is not None and len(mask.shape) == len(scores.shape) - 1:
            mask = mask[:, None]  # Keras' masks have no axis of heads.
        self._saw_attention(Scores(scores, mask), None)
        return original(layer, scores, attention_mask)

    def attention_scores(
        self,
        original: Original,
        layer: Any,
        scores: Any,
        value: Any,
        scores_mask: Any = None,
        **kw: Any,
    ) -> Any:
        self._saw_attention(Scores(scores, scores_mask), None)
        return original(layer, scores, value, scores_mask, **kw)

    def _saw_softmax(self, layer: Any, args: Any, kwargs: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):  # Of a tensor whose rank is not known.
            if scores := scores_given_to(layer, self._calls[-1].layer, *args, **kwargs):
                self._saw_attention(scores, None)

    def _saw_attention(self, attention: Scores | Product, output: Any) -> Any:
        """It belongs to the layer around it. Outside any layer it becomes a tap."""
        if self._calls and self.is_in_own_graph:
            self._calls[-1].attention.append(attention)
        elif output is not None and not self._calls:
            seen = self._new_call("attention", output)
            seen.attention.append(attention)
            output = self._end(seen, output)
        return output

    def optimizer_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        with self.sightings.own_work():
            self._saw_optimizer(optimizer)
        return original(optimizer, *args, **kw)

    def stateless_apply(self, original: Original, optimizer: Any, /, *args: Any, **kw: Any) -> Any:
        return self.optimizer_apply(original, optimizer, *args, **kw)

    def _saw_optimizer(self, optimizer: Any) -> None:
        known = self.sightings.optimizers
        if all(getattr(one, "inner_optimizer", 0) is not optimizer for one in known.values()):
            known[id(optimizer)] = optimizer
            self.sightings.before_use(optimizer)

    def _trained(self) -> set[int]:
        """The ids of the variables whose gradients have been seen."""
        losses = (one for one in self.sightings.seen if isinstance(one, SeenLoss))
        return {id(v) for loss in losses if loss.replica == self._replica for v in loss.variables}

    def _hidden_loss(self, optimizer: Any, variables: Sequence[Any]) -> SeenLoss | None:
        """Gradients that were taken out of our sight, as in a loop, show once they are applied.

        None unless these are such. `variables` has None for what is no weight.
        """
        own = {id(one) for one in variables if one is not None}
        if not (own and self.is_in_own_graph and own.isdisjoint(self._trained())):
            return None
        skips = private.skips_overflows(optimizer)
        return SeenLoss(self._replica, [], [], [], skips_overflows=skips, is_hidden=True)

    def _begin(self, layer: Any, args: Sequence[Any], kwargs: Any) -> SeenCall | None:
        sightings = self.sightings
        sightings.before_use(layer)
        data = [*args, *(value for key, value in kwargs.items() if "mask" not in key)]
        data = [part for part in data if labelled(part, self._dialect.types)]
        inputs = data[0] if len(data) == 1 else data
        if layer is sightings.settings.names.model:
            if not self._layers and self.is_in_own_graph:
                self._saw_inputs(layer, inputs)
            return None
        # A cell runs once for each time step, and in a trace once more only to learn its shapes.
        if any(map(private.loops_over_time, self._layers)):
            return None
        if not self._layers and self.is_in_own_graph:
            arrays = [part for _, part in labelled(inputs, ())]
            sightings.seen += [SeenInput("input", array, self._replica) for array in arrays]
        if self._calls:
            self._calls[-1].is_leaf = False
        return self._new_call(layer, inputs)

    def _saw_inputs(self, model: Any, inputs: Any) -> None:
        tensors = suffixed(inputs, self._dialect.types)
        names = private.input_names(model)
        if len(names) != len(tensors) or isinstance(inputs, dict):
            is_keyed = isinstance(inputs, dict)
            names = [label[1:] if is_keyed else f"input{label}" for label, _ in tensors]
        for name, (_, tensor) in zip(names, tensors, strict=True):
            self.sightings.seen.append(SeenInput(name, tensor, self._replica))

    def _new_call(self, layer: Any, inputs: Any) -> SeenCall:
        settings = self.sightings.settings
        caller = self._layers[-1] if self._layers else None
        return SeenCall(
            layer,
            self._replica,
            tuple(self._calls),
            caller,
            selects(settings.layers, settings.names.layer(layer, caller).name),
            self.is_in_own_graph,
            len(self.sightings.seen),
            [
                SeenTensor(label, one, self._dialect.values(one))
                for label, one in suffixed(inputs, self._dialect.types)
            ],
        )

    def _end(self, seen: SeenCall, outputs: Any) -> Any:
        seen.outputs = [
            SeenTensor(suffix, one, self._dialect.values(one), private.mask_of(one))
            for suffix, one in suffixed(outputs, self._dialect.types)
        ]
        self.sightings.seen.append(seen)
        return self._watch_outputs(seen, outputs)


def given_to_apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> list[Any]:
    """For the arguments of Keras 3's `apply`, each gradient with its variable."""
    given = private.built_for(optimizer) if trainable_variables is None else trainable_variables
    return list(zip(grads, given, strict=False))


def scale_of_gradients(optimizer: Any) -> Any:
    """What a Keras 3 optimizer takes them to be multiplied by, if anything."""
    is_scaled = private.skips_overflows(optimizer) or optimizer.loss_scale_factor is not None
    return optimizer.scale_loss(private.keras_ops().ones((), "float32")) if is_scaled else None
