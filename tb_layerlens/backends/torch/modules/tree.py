"""A module and all within it as the core's `ModelTree`.

The core is handed nodes and weights that stand for places in the model. A place keeps its name when
its tensor or its module is replaced, and keeps no module alive.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.backends.torch.modules import facts, holding
from tb_layerlens.backends.torch.workers import own_part
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.protocols import OwnWeight
from tb_layerlens.records.facts import LayerRole, WeightFacts
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.names import unique
from tb_layerlens.records.structure import Layer, Shape

_HOLDER = Absence("holder", "not logged: it only holds other modules")
_LOSS = Absence("loss", "not logged: it computes a loss, which is a curve")
_OF_A_WEIGHT = Absence("parametrization", "not logged: it computes a weight")


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer."""

    name: str
    store: Mapping[str, Any]
    is_state: bool
    facts: WeightFacts | None = None
    is_trained: bool = False
    """In the last logged step. A GAN's loop may freeze each half in turn."""
    why_unread: Absence | None = None

    @property
    def tensor(self) -> Any:
        return self.store[self.name]

    @property
    def shape(self) -> Shape:
        return holding.shape_of(self.tensor)

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def is_there(self) -> bool:
        tensor = self.store[self.name] if self.name in self.store else None  # noqa: SIM401
        return tensor is not None and not torch.nn.parameter.is_lazy(tensor)

    @property
    def is_readable(self) -> bool:
        return not self.why_unread and self.is_there


@dataclass(eq=False)
class Node:
    """A module, or an activation function that a module calls."""

    name: str
    parent: "Node | None"
    reference: Any = None
    children: dict[str, "Node"] = field(default_factory=dict)
    functions: dict[str, "Node"] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    function: str | None = None
    """The activation function that it was seen to end in."""
    is_only_function: bool = False
    why_silent: Absence | None = None
    """Set if its calls are none of a layer."""
    has_run_untaped: bool = False
    """Whether the loop has called it without gradients, as it does a teacher."""

    @property
    def module(self) -> Any:
        return self.reference() if self.reference else None

    def within(self) -> Iterator["Node"]:
        """It and all modules below it."""
        yield self
        for child in self.children.values():
            yield from child.within()


def unwrapped(module: Any) -> Any:
    while (inner := private.wrapped_by(module)) is not None:
        module = inner
    return module


class ModuleTree:
    def __init__(self, module: Any) -> None:
        self._held = unwrapped(module)
        self.root = Node("", None, weakref.ref(self._held))
        self.names = Names(self, self.root)
        self.nodes: dict[int, Node] = {}
        """By the id of each module, and of the wrappers within the root."""
        self.parameters: dict[int, Weight] = {}
        """By the tensor's id."""
        self.buffers: list[Weight] = []
        self.is_sharded = False
        self.input_names: dict[tuple[Node, str], str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Follows changes such as a new head, added adapters, or sharding."""
        if (module := self.root.module) is not None:
            self.nodes, self.parameters, self.buffers = {}, {}, []
            self._visit(self.root, module, set())
            # FSDP leaves weights gathered after a pass that no backward pass has followed.
            self.is_sharded |= any(private.is_sharded(w.tensor) for w in self.parameters.values())

    def state(self) -> list[object]:
        """What can change about the model, and bears on what is logged of it."""
        weights = (one for one in (*self.parameters.values(), *self.buffers) if one.is_readable)
        return [
            *((node, self.moving_average(node)) for node in self.nodes.values()),
            *((one, one.shape, one.dtype, one.tensor.requires_grad) for one in weights),
        ]

    def let_go(self) -> None:
        """From now on only the user keeps the model alive. A mere container has nobody else."""
        self._held = None

    def node_of(self, module: Any) -> Node | None:
        """Of a wrapper, that of the module in it."""
        node = self.nodes.get(id(module))
        if node and node.module is module:
            return node
        inner = private.wrapped_by(module)
        return None if inner is None else self.node_of(inner)

    def function_in(self, owner: Node, name: str) -> Node:
        if name not in owner.functions:
            free = unique(name, owner.children)
            owner.functions[name] = Node(free, owner, function=name, is_only_function=True)
        return owner.functions[name]

    def lone_layer(self) -> Node:
        """The root has no name, so one that holds no other module needs this for its output."""
        return self.root.functions.setdefault("", Node("output", self.root, self.root.reference))

    def input_name(self, node: Node, label: str) -> str:
        if (node, label) not in self.input_names:
            self.input_names[node, label] = unique(label, self.input_names.values())
        return self.input_names[node, label]

    def local_value(self, weight: Weight, tensor: Any = None) -> Any:
        """This worker's part of the weight or its gradient."""
        tensor = weight.tensor if tensor is None else tensor
        return own_part(tensor) if self.is_sharded else private.local_part(tensor).detach()

    def children(self, layer: Node) -> Sequence[Node]:
        return list(layer.children.values())

    def name(self, layer: Node) -> str:
        return layer.name

    def describe(self, layer: Node) -> Layer:
        if (module := layer.module) is None:
            role = LayerRole.ACTIVATION if layer.function else LayerRole.CUSTOM
            return Layer("", layer.function or "Module", role=role, function=layer.function)
        role = LayerRole.ACTIVATION if layer.is_only_function else facts.role_of(module)
        function = layer.function if role is LayerRole.CUSTOM or layer.is_only_function else None
        function = function or facts.function_of(module)
        return Layer(
            "", type(module).__name__, facts.config_of(module), (), (), None, role, function
        )

    def weights(self, layer: Node) -> Iterator[OwnWeight]:
        for one in layer.weights.values():
            if one.is_there:
                yield self.loose_weight(one)

    def loose_weight(self, variable: Weight) -> OwnWeight:
        is_frozen = not (variable.is_state or variable.is_trained or variable.tensor.requires_grad)
        about = variable.is_state, is_frozen, variable.facts, self.is_sharded
        own = OwnWeight(variable.name, variable, *about, why_unread=variable.why_unread)
        return own._replace(is_there=lambda: variable.is_there)

    def loops(self, layer: Node) -> bool:
        return False

    def moving_average(self, layer: Node) -> tuple[float, float] | None:
        module = layer.module
        is_moving = isinstance(module, private.BatchNorm) and module.momentum is not None
        return (1 - module.momentum, module.eps) if is_moving else None

    def framework(self, has_layers: bool) -> str:
        return facts.FRAMEWORK

    def _visit(self, node: Node, module: Any, tensors: set[int]) -> None:
        """As in `named_modules` and `named_parameters`, what is shared has its first name."""
        self.nodes[id(module)] = node
        node.reference, node.why_silent = weakref.ref(module), _why_silent(node, module)
        self._visit_weights(node, module, tensors)
        earlier, node.children = node.children, {}
        for name, child in private.children(module).items():
            if child is not None and id(inner := unwrapped(child)) not in self.nodes:
                node.children[name] = earlier.get(name) or Node(name, node)
                if name not in earlier:
                    self.names.layer(node.children[name], node)
                self._visit(node.children[name], inner, tensors)
        for gone in earlier.keys() - node.children.keys():
            for one in earlier[gone].within():
                one.weights = {}

    def _visit_weights(self, node: Node, module: Any, tensors: set[int]) -> None:
        earlier, node.weights = node.weights, {}
        for store, is_state in (
            (private.parameters(module), False),
            (private.buffers(module), True),
        ):
            for name, tensor in store.items():
                if tensor is None or id(tensor) in tensors:
                    continue
                if is_state and not (tensor.is_floating_point() and private.is_saved(module, name)):
                    continue
                tensors.add(id(tensor))
                weight = node.weights[name] = earlier.get(name) or Weight(name, store, is_state)
                if weight.is_there and (weight.facts is None or weight.store is not store):
                    weight.facts = facts.weight_facts(module, name, holding.shape_of(tensor))
                weight.store, weight.why_unread = store, holding.why_unread(tensor)
                if is_state:
                    self.buffers.append(weight)
                else:
                    self.parameters[id(tensor)] = weight


def _why_silent(node: Node, module: Any) -> Absence | None:
    if node.name == "parametrizations" or (node.parent and node.parent.why_silent is _OF_A_WEIGHT):
        return _OF_A_WEIGHT
    if type(module).forward is torch.nn.Module.forward if facts.is_plain(module) else False:
        return _HOLDER
    return _LOSS if isinstance(module, private.Loss) and facts.is_built_in(module) else None
