"""The outline of a TensorFlow step, with those of the traced functions that it called."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import tensorflow as tf

from tb_layerlens.backends.keras import private as keras_private
from tb_layerlens.backends.keras.outliner import Outliner
from tb_layerlens.backends.keras.sightings import SeenCall, SeenInput, SeenLoss, SeenTensor
from tb_layerlens.backends.tensorflow import private
from tb_layerlens.backends.tensorflow.arrays import static_shape, unscaled
from tb_layerlens.backends.tensorflow.tracing.eager_ops import EagerOp
from tb_layerlens.backends.tensorflow.tracing.listener import GraphSightings
from tb_layerlens.backends.tensorflow.tracing.sightings import (
    Flows,
    Outlined,
    SeenFunction,
    Sighting,
    stored_values,
)
from tb_layerlens.backends.tensorflow.tracing.slots import Slots, Switches
from tb_layerlens.backends.tensorflow.tracing.tap_variables import first_taps
from tb_layerlens.capture.observed import (
    Argument,
    Call,
    Event,
    Feed,
    Input,
    Loss,
    Outline,
    Slot,
    WeightGradient,
)
from tb_layerlens.records.measurement import NO_FLAGS, Flag

FoundFlows = tuple[dict[int, list[list[Feed]]], list[list[Feed]]]


def make_outline(
    sightings: GraphSightings,
    find_flows: Callable[[], FoundFlows],
    is_reused: bool,
    switches: Switches | None = None,
    eager_ops: Sequence[EagerOp] = (),
) -> tuple[Outlined, list[Any]]:
    """Call it where the sightings' tensors live: in a trace, before the trace ends."""
    slots = Slots(sightings.settings, switches or Switches())
    outliner = _Outliner(sightings, slots)
    with private.off_the_record():
        events = [event for one in sightings.seen for event in outliner.events(one)]
    inner = {at: s.outlined for at, s in enumerate(sightings.seen) if isinstance(s, SeenFunction)}
    starts = list(outliner.starts.values())
    flows = functools.cache(lambda: _through_functions(find_flows(), starts, inner))
    optimizers = list(sightings.optimizers.values())
    inner_switches = [one for outlined in inner.values() for one in outlined.switches]
    taps = first_taps(sightings.seen, sightings.graph, eager_ops)
    trained = (
        g.variable for one in events if taps and isinstance(one, Loss) for g in one.gradients
    )
    tap_of = {id(one): taps[key] for one in trained if (key := private.variable_key(one)) in taps}
    facts = keras_private.optimizer_facts(optimizers)
    return Outlined(
        Outline(events, lambda: flows().into, *facts, is_reused, tap_of=tap_of),
        flows,
        optimizers,
        [*inner_switches, switches] if switches else inner_switches,
        sightings.strategy,
        taps,
        frozenset(slots.forms).union(*(one.forms for one in inner.values())),
    ), slots.tensors


def _through_functions(found: FoundFlows, starts: list[int], inner: dict[int, Outlined]) -> Flows:
    """The flows between sightings, as flows between events. `starts` are each one's first."""
    into, results = found

    def outer(feeds: Sequence[Feed]) -> Iterator[Feed]:
        for origin, output in feeds:
            if isinstance(origin, Argument):
                yield origin, output
            elif origin in inner:
                yield from within(origin, inner[origin].flows().results[output])
            else:
                yield starts[origin], output

    def within(index: int, feeds: Sequence[Feed]) -> Iterator[Feed]:
        for origin, output in feeds:
            if isinstance(origin, Argument):
                given = into[index][origin.position : origin.position + 1]
                outside = list(outer(given[0])) if given and origin.position >= 0 else []
                yield from outside or [(Argument(-1 - abs(origin.position), origin.name), 0)]
            else:
                yield starts[index] + origin, output

    joined = {starts[at]: list(outer(own[0])) for at, own in into.items() if at not in inner}
    for at, outlined in inner.items():
        joined |= {
            starts[at] + i: list(within(at, own)) for i, own in outlined.flows().into.items()
        }
    return Flows(joined, [list(outer(own)) for own in results])


def _shifted(part: Any, offset: int) -> Any:
    """A part of an outline whose tensors now lie `offset` further on."""
    if isinstance(part, Slot):
        return Slot(part + offset)
    if type(part) is tuple:
        return tuple(_shifted(one, offset) for one in part)
    if type(part).__module__ != Slot.__module__ or not is_dataclass(part):
        return part
    changes = {one.name: _shifted(getattr(part, one.name), offset) for one in fields(part)}
    return type(part)(**changes)  # type: ignore[misc]


class _Outliner(Outliner):
    def __init__(self, sightings: GraphSightings, slots: Slots) -> None:
        seen = sightings.seen
        sizes = [len(s.outlined.outline.events) if isinstance(s, SeenFunction) else 1 for s in seen]
        super().__init__(sightings, slots, sizes)
        self._graph = sightings.graph
        self._is_alone = sightings.strategy is None and not tf.distribute.has_strategy()
        self._is_one_of_several = private.worker_of(sightings.strategy)[1] > 1

    def events(self, seen: Sighting) -> Iterator[Event]:
        if not isinstance(seen, SeenFunction):
            yield from super().events(seen)
            return
        offset = len(self.slots.tensors)
        self.slots.tensors += seen.tensors
        for at, event in enumerate(seen.outlined.outline.events):
            event = _shifted(event, offset) if offset else event
            if isinstance(event, Call) and seen.within:
                event = replace(event, within=(*self._within(seen, at), *event.within))
            yield replace(event, replica=event.replica + seen.replica) if seen.replica else event

    def _input(self, seen: SeenInput) -> Input:
        if getattr(stored_values(seen.tensor), "graph", None) is self._graph:
            return super()._input(seen)
        return Input(seen.name, static_shape(seen.tensor), None, seen.replica)

    def _weight_gradient(self, loss: SeenLoss, at: int) -> WeightGradient:
        gradient, is_summed = loss.summed.get(at, loss.gradients[at]), at in loss.summed
        if self._is_alone and isinstance(gradient, tf.Tensor):  # Else there is a sum to be taken.
            return super()._weight_gradient(loss, at)
        values = None if gradient is None else self.slots.add(stored_values(gradient))
        rows = self.slots.add(gradient.indices) if isinstance(gradient, tf.IndexedSlices) else None
        flags = Flag.PARTIAL if self._is_one_of_several and not is_summed else NO_FLAGS
        return WeightGradient(loss.variables[at], values, rows, is_summed, flags)

    def _unscaled(self, gradient: Any, scale: Any) -> Any:
        gradient = tf.convert_to_tensor(gradient)
        return gradient if scale is None else unscaled(gradient, scale)

    def _whole(self, seen: SeenTensor, values: Any) -> Any:
        if values is seen.values:
            return seen.tensor
        if isinstance(seen.tensor, tf.RaggedTensor):
            return seen.tensor.with_flat_values(values)
        return (
            seen.tensor.with_values(values) if isinstance(seen.tensor, tf.SparseTensor) else values
        )

    def _backward(self, seen: SeenCall, losses: Sequence[SeenLoss]) -> Slot | None:
        """Goes back through this call alone: at a shared input, the tape adds all users' shares."""
        if self._graph is None or not seen.is_leaf or isinstance(seen.layer, str):
            return None
        outputs, gradients = [], []
        for one in seen.outputs:
            if loss := next((loss for loss in losses if loss in one.gradients), None):
                gradient, at_logits = one.gradients[loss]
                outputs.append(one.logits if at_logits else one.values)
                gradients.append(tf.convert_to_tensor(gradient))
        inputs = [one.values for one in seen.inputs if tf.is_symbolic_tensor(one.values)]
        inputs = [one for one in inputs if one.dtype.is_floating]
        if not (outputs and inputs):
            return None
        try:
            return self._finite(tf.gradients(outputs, inputs, gradients, stop_gradients=inputs))
        except LookupError:  # An op without a gradient, which the step never went back through.
            return None

    def _scope(self, seen: SeenCall) -> str:
        """The name scope of the op that made the output, up to the layer's own part of it."""
        name = seen.layer if isinstance(seen.layer, str) else seen.layer.name
        for one in seen.outputs:
            parts = one.values.op.name.split("/") if tf.is_symbolic_tensor(one.values) else []
            for end in range(len(parts) - 1, 0, -1):
                stem, _, counter = parts[end - 1].rpartition("_")
                if parts[end - 1] == name or (stem == name and counter.isdigit()):
                    return "/".join(parts[:end])
        return ""
