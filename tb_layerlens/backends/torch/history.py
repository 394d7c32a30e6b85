"""What it takes to run recent steps again: the variables once, and the batches since."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.dense.history import KeptSteps
from tb_layerlens.backends.keras.dense.python_state import PythonState
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.sightings import labelled
from tb_layerlens.backends.keras.tree import layers_within, own_variables
from tb_layerlens.backends.torch.ops import ParametersKept
from tb_layerlens.backends.torch.state import (
    buffers_of,
    copies,
    modules_kept,
    random_state,
    random_state_kept,
    restore,
    set_random_state,
)
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import Arrays, Steps

OTHER_OPTIMIZER = "the step does not train with the model's own optimizer alone"
_MOST_SETTINGS = 8
"""Single numbers that a callback may set before any step, such as a loss's weight."""


class TorchHistory(KeptSteps):
    """The `History` of a model's steps. `observe` runs a batch again: logged, and thoroughly.

    A replay runs the step's Python code again, so there is none if that code keeps state of its
    own in the model's layers, or trains with an optimizer that is not the model's. That is the
    first of `models`. The others join as the steps turn out to call them.
    """

    def __init__(
        self,
        models: Sequence[Any],
        arrays: Arrays,
        observe: Callable[[Any, bool, bool], ObservedStep],
    ) -> None:
        super().__init__(arrays)
        self._models, self._observe = models, observe
        self._tensors: list[Any] = []
        self._small: list[Any] = []
        self._settings: list[Any] = []
        self._state_bytes = 0
        self.was_set_from_outside = True

    def add(self, data: Any) -> None:
        """Call it before the step runs."""
        if self.obstacle:
            return
        size = batch_bytes(data)
        if not self.steps:
            self._begin(size)
        if self.has_room_for(size, self._state_bytes):
            changed = self._small if self.was_set_from_outside and self.steps else self._settings
            # These stay on their device, since a copy to the host would wait for it.
            step = data, copies(changed), random_state()
            self.keep(step, size, sum(one.nbytes for one in changed if one.ndim))
            self.was_set_from_outside = False

    def restart_later(self) -> None:
        """It never holds a second copy of the variables."""

    def after_step(self, optimizers: Sequence[Any]) -> None:
        """Call it after the first step that is kept."""
        if list(optimizers) != [self._models[0].optimizer]:
            self.forbid(OTHER_OPTIMIZER)
        else:
            self.check_python_state()

    def replay(self, log_from: int, thoroughly: bool = False) -> Steps:
        python = self.python
        assert python
        now = copies(self._tensors, "cpu")
        gradients = [(one, one.grad) for one in self._tensors if one.is_leaf]
        others = ParametersKept(self._tensors)  # Such as an average that no step calls.
        try:
            with random_state_kept(), modules_kept(modules_of(*self._models)), python.replaying():
                restore(self.checkpoint)
                for index, (data, changed, then) in enumerate(self.kept):
                    restore(changed)
                    python.go_to_step(index)
                    set_random_state(then)
                    for tensor, _ in gradients:
                        tensor.grad = None
                    with others:
                        observed = self._observe(data, index >= log_from, thoroughly)
                    yield observed
        finally:
            restore([*now, *others.values])
            for tensor, gradient in gradients:
                tensor.grad = gradient

    def _begin(self, batch_size: int) -> None:
        models, optimizer = self._models, self._models[0].optimizer
        variables = [one for model in models for one in private.state_of(model)]
        variables += getattr(optimizer, "variables", ())
        # Validation may draw from it too, so it is kept anew after an epoch.
        variables += [] if (seed := private.global_seed()) is None else [seed]
        tensors = [*map(private.value_of, variables), *buffers_of(modules_of(*models))]
        self._tensors = list({id(one): one for one in tensors}.values())
        small = replay_limits.small_state([one.nbytes for one in self._tensors])
        self._small = [self._tensors[at] for at in small]
        untrained = (one for model in models for one in model.non_trainable_weights)
        numbers = [one for one in untrained if math.prod(one.shape) == 1][:_MOST_SETTINGS]
        settings = filter(private.is_variable, [private.learning_rate(optimizer), *numbers])
        self._settings = list(map(private.value_of, settings))
        self.python = PythonState(*models)
        self._state_bytes = sum(one.nbytes for one in self._tensors)
        if self.has_room_for(batch_size, self._state_bytes):
            stays = self.may_stay_on_device(self._state_bytes)
            self.checkpoint = copies(self._tensors, None if stays else "cpu")


def modules_of(*models: Any) -> list[Any]:
    """Their layers and the modules that those wrap. PyTorch itself misses layers in a list."""
    layers = (layer for model in models for layer in layers_within(model))
    return list({id(one): one for layer in layers for one in layer.modules()}.values())


def batch_bytes(data: Any) -> int:
    return sum(tensor.nbytes for _, tensor in labelled(data, (torch.Tensor,)))


def undoing_passes(model: Any) -> Callable[[], None]:
    """What undoes a forward and a backward pass, which change no trained weight."""
    owned = (one for layer in layers_within(model) for one in own_variables(layer))
    weights = {id(variable) for _, variable, is_state in owned if not is_state}
    others = (one for one in private.state_of(model) if id(one) not in weights)
    tensors = [*map(private.value_of, others), *buffers_of(modules_of(model))]
    values, generators = copies(tensors), random_state()
    undo_seed = undoing_global_seed()

    def undo() -> None:
        restore(values)
        undo_seed()
        set_random_state(generators)
        model.zero_grad()

    return undo
