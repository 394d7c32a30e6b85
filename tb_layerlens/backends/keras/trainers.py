"""Which loss each layer's gradients are of, in steps with several."""

from collections.abc import Sequence
from typing import Any

from tb_layerlens.backends.keras.sightings import SeenCall, SeenLoss
from tb_layerlens.backends.keras.tree import variables_within


class Trainers:
    """The losses that train each layer, as in a GAN."""

    def __init__(self, losses: Sequence[SeenLoss]) -> None:
        self._trained = {loss: set(map(id, loss.variables)) for loss in losses}
        self._known: dict[int, list[SeenLoss]] = {}
        self._latest: dict[int, list[SeenLoss]] = {}

    def of(self, call: SeenCall) -> list[SeenLoss]:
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

    def _of_layer(self, layer: Any) -> list[SeenLoss]:
        if id(layer) not in self._known:
            held = set(map(id, variables_within(layer)))
            self._known[id(layer)] = [loss for loss, ids in self._trained.items() if ids & held]
        return self._known[id(layer)]
