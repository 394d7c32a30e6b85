"""The series that an outline gives, and where each one's values lie in an observed step."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from tb_layerlens.capture.data import DataPlaces
from tb_layerlens.capture.internals import attention_slots, normalizations
from tb_layerlens.capture.named_outline import NamedCall, NamedOutline
from tb_layerlens.capture.naming import NamedWeight
from tb_layerlens.capture.observed import Loss, Port, Tensor, WeightGradient
from tb_layerlens.capture.protocols import Arrays, ModelTree
from tb_layerlens.options import Selection, selects
from tb_layerlens.records import measurement, names
from tb_layerlens.records.catalog import Series
from tb_layerlens.records.measurement import NO_FLAGS, Absence, Flag
from tb_layerlens.records.names import Key


class Whole(NamedTuple):
    """A tensor that is measured as it is.

    Places count through the step's tensors, the weights before the step, and the weights after it.
    """

    place: int
    unit_axis: int | None = None
    flags: Flag = NO_FLAGS
    minus: int | None = None


class Pooled(NamedTuple):
    """A batch that is measured share by share: one for each replica."""

    shares: Sequence[tuple[Port, Tensor]]
    unit_axis: int | None


class Summed(NamedTuple):
    """A weight's gradient that must first be summed over replicas or rows, unscaled or unpacked."""

    shares: Sequence[WeightGradient]
    loss: Loss
    size: int


Location = Whole | Pooled | Summed


class SeriesList:
    """What to measure. `kept` has the ids of the variables that were read before the step."""

    def __init__(
        self,
        named: NamedOutline,
        tree: ModelTree,
        arrays: Arrays,
        layers: Selection,
        kept: Container[int],
        tensor_count: int,
        data: DataPlaces,
    ) -> None:
        self.series: list[Series] = []
        self.locations: list[Location] = []
        self.outputs: list[tuple[Key, Pooled]] = []
        """The activations and their gradients, for snapshots."""
        self.absences: dict[Key, Absence] = {}
        self.weights: list[NamedWeight] = []
        self.losses = named.losses
        self.accumulates = named.outline.accumulates
        self.clipping = named.outline.clipping
        self.data = data
        self.with_data: dict[tuple[Key, ...], list[Series]] = {}
        """`series`, behind those of the data that a step had."""
        self.attention = attention_slots(named)
        self._arrays = arrays
        self._unseen = named.outline.unseen
        self._is_hidden = not self.losses and named.outline.is_blind
        for call in named.calls:
            if selects(layers, call.layer.name):
                self._add_call(named, call)
        self._add_uncalled(named, tree, layers)
        for weight in named.weights:
            if not selects(layers, weight.layer_name):
                continue
            if weight.own.why_unread:
                self.absences[Key(weight.name, names.WEIGHT)] = weight.own.why_unread
            elif id(weight.variable) in kept:
                if arrays.describe(weight.variable).is_real:
                    self.weights.append(weight)
                else:
                    self.absences[Key(weight.name, names.WEIGHT)] = measurement.NOT_NUMERIC
        gradients = self._gradients()
        for place, weight in enumerate(self.weights, tensor_count):
            own = None if weight.own.is_overwritten else gradients.get(id(weight.variable))
            self._add_weight(weight, place, own)
        self.weight_places = {
            weight.name: at for at, weight in enumerate(self.weights, tensor_count)
        }
        logged = self.weight_places.keys()
        self.normalizations = [n for n in normalizations(named, tree) if logged >= {*n.weights}]
        kinds = (series.kind for series in self.series)
        self.gradient_places = [
            at for at, kind in enumerate(kinds) if kind == names.WEIGHT_GRADIENT
        ]
        self.places = list({one.place for one in self.locations if isinstance(one, Whole)})

    def _add(self, series: Series, location: Location) -> None:
        self.series.append(series)
        self.locations.append(location)

    def _add_call(self, named: NamedOutline, call: NamedCall) -> None:
        for position, name in enumerate(call.output_names):
            ports = [one.outputs[position] for one in call.replicas]
            shape, axes = named.output_shape(call, position), ports[0].axes
            for kind, seen, unit_axis in (
                (names.ACTIVATION, [port.activation for port in ports], ports[0].unit_axis),
                (names.ACTIVATION_GRADIENT, [port.gradient for port in ports], None),
            ):
                shares = [(p, t) for p, t in zip(ports, seen, strict=True) if isinstance(t, Tensor)]
                if shares:
                    pooled = Pooled(shares, unit_axis)
                    series = Series(name, kind, call.layer.name, shape, shares[0][1].dtype, axes)
                    self._add(series, _simplest(pooled))
                    self.outputs.append((Key(name, kind), pooled))
                elif isinstance(seen[0], Absence):
                    is_vague = seen[0] is measurement.NO_TAPE
                    self.absences[Key(name, kind)] = (is_vague and self._unseen) or seen[0]

    def _add_uncalled(self, named: NamedOutline, tree: ModelTree, layers: Selection) -> None:
        called = {call.layer for call in named.calls}
        for layer in named.layers:
            if layer not in called and selects(layers, layer.name):
                around = layer.parent
                while around and not tree.loops(around.layer):
                    around = around.parent
                why = self._unseen or (
                    measurement.INNER_GRAPH if around else measurement.NOT_CALLED
                )
                why = named.outline.why_uncalled(layer.layer) or why
                self.absences |= {Key(layer.name, kind): why for kind in names.PER_EXAMPLE_KINDS}

    def _gradients(self) -> dict[int, list[tuple[Sequence[WeightGradient], Loss]]]:
        """By the variable's id, the replicas' shares from each loss that depends on it."""
        found: dict[int, list[tuple[Sequence[WeightGradient], Loss]]] = defaultdict(list)
        for replicas in self.losses.values():
            for shares in zip(*(loss.gradients for loss in replicas), strict=True):
                own = found[id(shares[0].variable)]
                if shares[0].values is not None:
                    own.append((shares[:1] if shares[0].is_summed else shares, replicas[0]))
        return found

    def _add_weight(
        self,
        weight: NamedWeight,
        place: int,
        gradients: Sequence[tuple[Sequence[WeightGradient], Loss]] | None,
    ) -> None:
        shape, dtype, _ = self._arrays.describe(weight.variable)
        about = (weight.layer_name, shape, dtype, None, weight.own.facts)
        self._add(Series(weight.name, names.WEIGHT, *about), Whole(place))
        if not gradients:
            why = measurement.NOT_REQUESTED if gradients is None else measurement.DISCONNECTED
            why = measurement.INNER_GRADIENT if gradients is None and self._is_hidden else why
            why = self._unseen or (measurement.FROZEN if weight.own.is_frozen else why)
            why = measurement.STATE if weight.own.is_state else why
            self.absences[Key(weight.name, names.WEIGHT_GRADIENT)] = why
        for count, (shares, loss) in enumerate(gradients or (), 1):
            location: Location = Summed(shares, loss, math.prod(size or 0 for size in shape))
            is_plain = shares[0].rows is None and loss.scale is None and not shares[0].is_summary
            if len(shares) == 1 and is_plain:
                location = Whole(shares[0].values or 0, flags=shares[0].flags)
            name = names.call_name(weight.name, count)
            self._add(Series(name, names.WEIGHT_GRADIENT, *about), location)
        after = Whole(place + len(self.weights), minus=place)
        self._add(Series(weight.name, names.UPDATE, *about), after)


def _simplest(pooled: Pooled) -> Location:
    (_, one), *others = pooled.shares
    if others or one.mask is not None or one.examples is not None or one.flags & Flag.SPARSE:
        return pooled
    return Whole(one.values, pooled.unit_axis, one.flags)
