"""Which weights each loss of a Keras step trains, told by what the optimizers then apply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tb_layerlens.backends.keras.sightings import SeenLoss
from tb_layerlens.backends.torch.arrays import DIALECT


@dataclass
class _Pass:
    """A backward pass fills every gradient on its way, also those that no optimizer takes."""

    loss: SeenLoss
    variables: Sequence[Any]
    gradients: Sequence[Any]
    keys: dict[int, int]
    """By a variable's id, the key of the tensor that its gradient arrived in."""
    applied: set[int] = field(default_factory=set)


class Applying:
    """Unless the step `is_logged`, it matters only which weights are trained at all."""

    def __init__(self, is_logged: bool) -> None:
        self._is_logged = is_logged
        self._passes: list[_Pass] = []
        """Those whose gradients the next optimizer may apply."""

    def add(self, loss: SeenLoss, arrived: Sequence[Any]) -> None:
        """`arrived` has the step's own gradient for each of the loss's variables."""
        if any(one.applied for one in self._passes):
            self._passes = []
        pairs = zip(loss.variables, arrived, strict=False)
        keys = {id(variable): DIALECT.key(one) for variable, one in pairs if one is not None}
        self._passes.append(_Pass(loss, loss.variables, loss.gradients, keys))

    def apply(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Takes each gradient that an optimizer is given, with its variable."""
        for gradient, variable in pairs:
            for one in self._makers(gradient, id(variable)) if self._is_logged else self._passes:
                one.applied.add(id(variable))
        for one in self._passes:
            kept = [at for at, variable in enumerate(one.variables) if id(variable) in one.applied]
            one.loss.variables = [one.variables[at] for at in kept]
            one.loss.gradients = [one.gradients[at] for at in kept if self._is_logged]

    def _makers(self, gradient: Any, variable: int) -> list[_Pass]:
        if gradient is None:
            return self._passes[-1:]
        reaching = [one for one in self._passes if variable in one.keys]
        key = DIALECT.key(gradient) if isinstance(gradient, DIALECT.types) else None
        return [one for one in reaching if one.keys[variable] == key] or reaching[-1:]
