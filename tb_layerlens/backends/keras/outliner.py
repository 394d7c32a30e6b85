"""The turning of sightings into an outline's events, and the tensors that they point to."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Protocol

from tb_layerlens.backends.keras import facts
from tb_layerlens.backends.keras.private import keras_ops
from tb_layerlens.backends.keras.sightings import (
    Dialect,
    SeenCall,
    SeenInput,
    SeenLoss,
    SeenTensor,
    SeenTerm,
    Sightings,
    is_float,
)
from tb_layerlens.backends.keras.trainers import Trainers
from tb_layerlens.capture.observed import (
    Call,
    Event,
    Input,
    Loss,
    LossTerm,
    Port,
    Slot,
    Tensor,
    WeightGradient,
)
from tb_layerlens.records import measurement
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import NO_FLAGS, Absence, Flag
from tb_layerlens.records.structure import Shape


class Slots(Protocol):
    """The tensors that leave a step."""

    tensors: list[Any]

    def add(self, tensor: Any) -> Slot: ...

    def finished(self) -> Sequence[Any]: ...

    def reduces(self, tensor: Any) -> bool:
        """Whether it is measured within the step."""

    def summary(self, tensor: Any) -> Slot: ...

    def sample(self, tensor: Any) -> Slot:
        """All of it on the host, and from a device its first examples."""

    def shape(self, tensor: Any) -> Shape | Slot: ...

    def measured(self, tensor: Any, flags: Flag, unit_axis: int | None, mask: Any) -> Tensor: ...


class Layouts:
    """The axes of a step's outputs. Ask in the order in which the calls ended."""

    def __init__(self, dialect: Dialect) -> None:
        self._shape = dialect.shape
        self._latest: dict[Shape, Axes] = {}

    def of(self, call: SeenCall, output: SeenTensor) -> Axes:
        shape, given = self._shape(output.tensor), [self._shape(one.tensor) for one in call.inputs]
        axes = self._latest[shape] = facts.output_axes(call.layer, shape, given, self._latest)
        return axes


class Outliner:
    """It serves dense tensors. `sizes` says how many events each sighting gives, if not one."""

    why_untaped = measurement.NO_TAPE

    def __init__(self, sightings: Sightings, slots: Slots, sizes: Sequence[int] = ()) -> None:
        self.slots = slots
        seen = sightings.seen
        starts = accumulate(sizes or [1] * len(seen), initial=0)
        self.starts = dict(zip(seen, starts, strict=False))
        self._settings, self._dialect = sightings.settings, sightings.settings.dialect
        self._losses = [one for one in seen if isinstance(one, SeenLoss)]
        self._trainers = Trainers(self._losses)
        self._layouts = Layouts(self._dialect)

    def events(self, seen: Any) -> Iterator[Event]:
        if isinstance(seen, SeenCall):
            yield self._call(seen)
        elif isinstance(seen, SeenLoss):
            yield self._loss(seen)
        else:
            yield self._term(seen) if isinstance(seen, SeenTerm) else self._input(seen)

    def _input(self, seen: SeenInput) -> Input:
        values = self.slots.add(seen.tensor) if self._dialect.is_dense(seen.tensor) else None
        return Input(seen.name, self.slots.shape(seen.tensor), values, seen.replica)

    def _term(self, seen: SeenTerm) -> LossTerm:
        makers = (
            (self.starts[call] - self.starts[seen], position)
            for call in reversed(self.starts)
            if isinstance(call, SeenCall) and call.is_leaf
            for position, output in enumerate(call.outputs)
            if self._dialect.key(output.tensor) == self._dialect.key(seen.predictions)
        )
        predictions, targets = self.slots.sample(seen.predictions), self.slots.add(seen.targets)
        output = next(makers, None)
        return LossTerm(seen.settings, predictions, targets, output, seen.unit_axis, seen.replica)

    def _attention(self, seen: SeenCall) -> tuple[Slot, ...]:
        samples = []
        for one in seen.attention if seen.is_selected and seen.is_reachable else ():
            # Shapes that are no attention's cost only this.
            with contextlib.suppress(Exception):
                samples.append(self.slots.add(one.sample()))
        return tuple(samples)

    def _within(self, seen: Any, at: int = 0) -> tuple[int, ...]:
        # A call that raised, and whose error the step caught, has no event.
        own = self.starts[seen] + at
        return tuple(self.starts[one] - own for one in seen.within if one in self.starts)

    def _call(self, seen: SeenCall) -> Call:
        losses = self._trainers.of(seen)
        inputs = tuple(
            Port(one.suffix, self._shape(seen, one), gradient=gradient)
            for one in seen.inputs
            for gradient in [self._gradient(one, losses) if one.is_taped else None]
        )
        checks: tuple[Slot | None, Slot | None] = (None, None)
        if self._settings.traces_nan and seen.is_reachable:
            checks = self._finite([one.values for one in seen.inputs]), self._backward(seen, losses)
        return Call(
            seen.layer,
            seen.caller,
            inputs,
            tuple(self._output(seen, one, losses) for one in seen.outputs),
            seen.replica,
            self._within(seen),
            seen.is_leaf,
            seen.is_reachable,
            self._scope(seen),
            self._attention(seen),
            *checks,
        )

    def _output(self, call: SeenCall, one: SeenTensor, losses: Sequence[SeenLoss]) -> Port:
        axes = self._layouts.of(call, one)
        port = functools.partial(Port, one.suffix, self._shape(call, one), axes)
        if not call.is_selected:
            return port()
        if not (call.is_reachable and self._dialect.is_dense(one.values)):
            why = measurement.NOT_NUMERIC if call.is_reachable else measurement.INNER_GRAPH
            return port(why, why)
        # The trace may not know the rank. The first axis of stored values counts no examples.
        unit_axis = (axes.unit or -1) if self._dialect.is_dense(one.tensor) else None
        activation = self.slots.measured(
            self._whole(one, one.values), NO_FLAGS, unit_axis, one.mask
        )
        return port(activation, self._gradient(one, losses), unit_axis)

    def _shape(self, call: SeenCall, one: SeenTensor) -> Shape | Slot:
        return (
            self.slots.shape(one.tensor) if call.is_reachable else self._dialect.shape(one.tensor)
        )

    def _gradient(self, seen: SeenTensor, losses: Sequence[SeenLoss]) -> Tensor | Absence:
        loss = next((loss for loss in losses if loss in seen.gradients), None)
        if loss is None:
            if not is_float(seen.values):
                return measurement.NOT_FLOAT
            if any(one.is_hidden for one in losses):
                return measurement.HIDDEN_PASS
            if not seen.is_taped or not self._losses:
                return self.why_untaped if self._losses else measurement.NO_TAPE
            return measurement.OTHER_LOSS if seen.gradients else measurement.DISCONNECTED
        gradient, at_logits = seen.gradients[loss]
        gradient, flags = self._unscaled(gradient, None), Flag.LOGITS if at_logits else NO_FLAGS
        scale = loss.batch_scale
        if scale is not None and self.slots.reduces(gradient):  # Unscaling would copy it.
            found = self.slots.measured(self._whole(seen, gradient), flags, None, seen.mask)
            dtype = "float64" if found.dtype == "float64" else "float32"
            return replace(found, dtype=dtype, scale=self.slots.add(scale))
        whole = self._whole(seen, self._unscaled(gradient, scale))
        return self.slots.measured(whole, flags, None, seen.mask)

    def _loss(self, seen: SeenLoss) -> Loss:
        add = self.slots.add
        gradients = tuple(self._weight_gradient(seen, at) for at in range(len(seen.variables)))
        scale = None if seen.scale is None else add(seen.scale)
        all_finite = self._finite(seen.gradients) if seen.skips_overflows else None
        terms = tuple(add(self._dialect.values(one)) for one in seen.targets)
        return Loss(terms, gradients, seen.replica, scale, all_finite)

    def _weight_gradient(self, loss: SeenLoss, at: int) -> WeightGradient:
        gradient = loss.gradients[at]
        if gradient is not None and self.slots.reduces(gradient):
            return WeightGradient(loss.variables[at], self.slots.summary(gradient), is_summary=True)
        return WeightGradient(
            loss.variables[at], None if gradient is None else self.slots.add(gradient)
        )

    def _finite(self, tensors: Sequence[Any]) -> Slot:
        ops = keras_ops()
        dense = (self._dialect.values(tensor) for tensor in tensors if tensor is not None)
        checks = [ops.all(ops.isfinite(_widened(one))) for one in dense if is_float(one)]
        return self.slots.add(ops.all(ops.stack(checks)) if checks else ops.convert_to_tensor(True))

    def _backward(self, seen: SeenCall, losses: Sequence[SeenLoss]) -> Slot | None:
        """Whether the gradients that the call itself sent back are finite."""
        own = [gradient for one in seen.inputs for gradient, _ in one.gradients.values()]
        return self._finite(own) if own and seen.is_leaf else None

    def _unscaled(self, gradient: Any, scale: Any) -> Any:
        if scale is None:
            return gradient
        is_double = "float64" in str(gradient.dtype)
        return (gradient if is_double else keras_ops().cast(gradient, "float32")) / scale

    def _whole(self, seen: SeenTensor, values: Any) -> Any:
        """`values` in the form of the tensor."""
        return values

    def _scope(self, seen: SeenCall) -> str:
        return ""


def _widened(tensor: Any) -> Any:
    """Few ops take float8."""
    return keras_ops().cast(tensor, "float32") if "float8" in str(tensor.dtype) else tensor
