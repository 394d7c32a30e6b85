"""Names everything in a captured step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tb_layerlens.capture.naming import NamedLayer, NamedWeight, Names
from tb_layerlens.capture.observer import Capture
from tb_layerlens.capture.plan import Call, Input, Loss, Path, ShapeRef
from tb_layerlens.capture.readings import Values
from tb_layerlens.records.names import call_name
from tb_layerlens.records.structure import Shape


class CallPart(NamedTuple):
    call: Call
    values: Values


class LossPart(NamedTuple):
    loss: Loss
    values: Values


@dataclass(eq=False)
class NamedCall:
    name: str
    layer: NamedLayer
    within: tuple[Path, ...]
    parts: list[CallPart] = field(default_factory=list)
    """One for each replica."""

    @property
    def first(self) -> Call:
        return self.parts[0].call

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.name + output.suffix for output in self.first.outputs)

    def shape(self, refs: Sequence[ShapeRef]) -> Shape:
        """Of the whole batch, from one shape for each replica."""
        shapes = [part.values.shape(ref) for part, ref in zip(self.parts, refs, strict=True)]
        if len(shapes) == 1 or not all(shape and shape[0] is not None for shape in shapes):
            return shapes[0]
        return (sum(shape[0] or 0 for shape in shapes), *shapes[0][1:])

    def output_shape(self, position: int) -> Shape:
        return self.shape([part.call.outputs[position].shape for part in self.parts])


class Layout:
    def __init__(self, capture: Capture, names: Names) -> None:
        self.plan = capture.plan
        self.calls: list[NamedCall] = []
        self.call_at: dict[Path, NamedCall] = {}
        self.losses: dict[str, list[LossPart]] = defaultdict(list)
        self.loss_at: dict[Path, str] = {}
        self.input_at: dict[Path, tuple[Input, Values]] = {}
        self._name_entries(capture, names)
        self.layers = self._order_layers(names)
        self.weights: list[NamedWeight] = [
            weight for layer in (*self.layers, None) for weight in names.weights_of(layer)
        ]
        trained = (g.variable for parts in self.losses.values() for g in parts[0].loss.gradients)
        self.weights = list(dict.fromkeys([*self.weights, *map(names.weight, trained)]))

    def _name_entries(self, capture: Capture, names: Names) -> None:
        visits = list(capture.plan.walk())
        # A loop body may be traced more than once, so its calls cannot be counted.
        counted = {
            names.layer(visit.entry.layer, visit.entry.enclosing)
            for visit in visits
            if isinstance(visit.entry, Call) and visit.entry.is_reachable
        }
        counts: Counter[object] = Counter()
        by_name: dict[str, NamedCall] = {}
        for path, entry, offset, replica, within in visits:
            values = Values(capture.payload, offset)
            if isinstance(entry, Input):
                self.input_at[path] = (entry, values)
            elif isinstance(entry, Loss):
                name = f"loss_{counts[replica]}" if counts[replica] else "loss"
                counts[replica] += 1
                self.losses[name].append(LossPart(entry, values))
                self.loss_at[path] = name
            else:
                layer = names.layer(entry.layer, entry.enclosing)
                is_repeat = not entry.is_reachable and (
                    layer in counted or counts[replica, layer] > 0
                )
                counts[replica, layer] += not is_repeat
                name = call_name(layer.name, max(counts[replica, layer], 1))
                if name not in by_name and not is_repeat:
                    by_name[name] = NamedCall(name, layer, within)
                    self.calls.append(by_name[name])
                if not is_repeat:
                    by_name[name].parts.append(CallPart(entry, values))
                if name in by_name:
                    self.call_at[path] = by_name[name]

    def _order_layers(self, names: Names) -> list[NamedLayer]:
        """By first call; one that was not called stands before the layer that holds it."""
        called = dict.fromkeys(call.layer for call in self.calls)
        uncalled: dict[NamedLayer | None, list[NamedLayer]] = defaultdict(list)
        for layer in names.all_layers():
            if layer not in called:
                uncalled[layer.parent].append(layer)

        def with_uncalled(layer: NamedLayer) -> list[NamedLayer]:
            return [*(one for inner in uncalled[layer] for one in with_uncalled(inner)), layer]

        return [one for layer in (*called, *uncalled[None]) for one in with_uncalled(layer)]
