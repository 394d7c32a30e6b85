"""The probe of a plain function of PyTorch's tensors, with its taps and parameters."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from tb_layerlens.backends import hooks
from tb_layerlens.backends.attributes import Undo
from tb_layerlens.backends.functions import FunctionCall, TapNames, mapped, names_used_by
from tb_layerlens.backends.keras.private import backend_in_use, keras_ops, value_of
from tb_layerlens.backends.keras.sightings import labelled
from tb_layerlens.backends.keras.unchanged import layers_unchanged
from tb_layerlens.backends.torch.arrays import TorchArrays
from tb_layerlens.backends.torch.state import copies, modules_kept, random_state_kept, restore
from tb_layerlens.capture.naming import UNNAMED
from tb_layerlens.capture.probing import Probe, Target, as_arrays, checked_target, log_arrays
from tb_layerlens.options import Options
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.names import unique


def probe(call: FunctionCall, target: Target | None, options: Options, is_logged: bool) -> Probe:
    floats: dict[str, Any] = {}
    device = _device_of(call)

    def as_tensor(name: str, leaf: Any) -> Any:
        leaf = torch.tensor(leaf, device=device) if isinstance(leaf, np.ndarray) else leaf
        if not (isinstance(leaf, torch.Tensor) and leaf.is_floating_point()):
            return leaf
        floats[name] = leaf.detach().requires_grad_()
        return floats[name].clone()  # The function may change it in place.

    taps, modules = _Taps(), _Modules()
    with (
        random_state_kept(),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        modules.unchanged(),
        taps.scope,
        hooks.Listening(taps),
        layers_unchanged(_undoing),
    ):
        outputs = call.run(mapped(call.arguments, as_tensor))
        total = checked_target(target(outputs), (torch.Tensor,)) if target else _sum_of(outputs)
        own = {id(one) for one in (*floats.values(), *taps.constants)}
        known = {id(one): name for name, one in names_used_by(call.function).items()}
        weights: dict[str, Any] = {}
        for tap, leaf in _leaves_by_tap([*taps.nodes, ("", _node_of(total))]):
            if id(leaf) not in own:
                loose = known.get(id(leaf), f"{tap}/{UNNAMED}" if tap else UNNAMED)
                weights[unique(modules.names.get(id(leaf), loose), weights)] = leaf
        sources = [*floats.values(), *weights.values(), *taps.constants]
        found: Any = ()
        if total.requires_grad:
            with hooks.Listening(None):  # Going back may call layers again, to save memory.
                found = torch.autograd.grad(total, sources, allow_unused=True)
    by_id = {id(one): _array(g) for one, g in zip(sources, found, strict=False) if g is not None}
    seen = Probe(
        taps.values,
        {name: taps.gradients[name] for name in taps.values if name in taps.gradients},
        {name: by_id[id(one)] for name, one in floats.items() if id(one) in by_id},
        {name: by_id[id(one)] for name, one in weights.items() if id(one) in by_id},
        float(total.detach()),
        as_arrays(outputs, _array),
    )
    if is_logged:
        log_arrays(seen, options)
    return seen


def _device_of(call: FunctionCall) -> Any:
    """Where the function computes, as far as can be told. Arrays are sent there."""
    for clue in (*call.clues(), getattr(call.function, "__self__", None)):
        for one in clue.parameters() if isinstance(clue, torch.nn.Module) else [clue]:
            if isinstance(one, torch.Tensor) and one.ndim:
                return one.device
    is_keras = "keras" in call.packages() and backend_in_use() == "torch"
    return keras_ops().zeros(()).device if is_keras else None


def _undoing(variable: Any) -> Undo:
    value = value_of(variable)
    return functools.partial(restore, copies([] if value is None else [value]))


def _array(tensor: Any) -> Array:
    return np.array(TorchArrays().to_numpy(tensor))


def _sum_of(outputs: Any) -> Any:
    tensors = (torch.as_tensor(one) for _, one in labelled(outputs, (torch.Tensor,)))
    floats = (one for one in tensors if one.is_floating_point())
    wide = (one.sum(dtype=torch.promote_types(one.dtype, torch.float32)) for one in floats)
    return sum(wide, torch.zeros(()))


def _node_of(tensor: Any) -> Any:
    return torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None


def _leaves_by_tap(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each tensor that autograd would give a `.grad`, with the first root that it flows into."""
    visited = set()
    for name, root in roots:
        waiting = [root]
        while waiting:
            if (node := waiting.pop()) is not None and node not in visited:
                visited.add(node)
                waiting += (earlier for earlier, _ in reversed(node.next_functions))
                if hasattr(node, "variable"):
                    yield name, node.variable


class _Taps:
    """The listener."""

    def __init__(self) -> None:
        self.values: dict[str, Array] = {}
        self.gradients: dict[str, Array] = {}
        self.nodes: list[tuple[str, Any]] = []
        self.constants: list[Any] = []
        """Stand-ins for tapped tensors that autograd did not follow."""
        self.scope = contextlib.ExitStack()
        self._names = TapNames((torch.Tensor,))

    def tap(self, name: str, nest: Any, is_attention: bool) -> Any:
        caught = {id(one): self._catch(name, own, one) for own, one in self._names.of(name, nest)}
        return mapped({name: nest}, lambda _, one: caught.get(id(one), one))[name]

    def _catch(self, tap: str, name: str, tensor: Any) -> Any:
        def keep(gradient: Any) -> None:
            if gradient is not None:
                self.gradients[name] = _array(gradient)

        self.values[name] = _array(tensor)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            if not tensor.requires_grad and torch.is_grad_enabled():
                self.constants.append(tensor.detach().requires_grad_())
                tensor = self.constants[-1].clone()
            if tensor.requires_grad:
                self.scope.callback(tensor.register_hook(keep).remove)
                self.nodes.append((tap, _node_of(tensor)))
        return tensor


class _Modules:
    """Those that the function calls. They name their parameters, and are left as they were."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._met: set[int] = set()
        self._thread = threading.get_ident()
        """The hook is heard in others too."""
        self._scope = contextlib.ExitStack()

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        with self._scope, torch.nn.modules.module.register_module_forward_pre_hook(self._meet):
            yield

    def _meet(self, module: Any, _: Any) -> None:
        if threading.get_ident() == self._thread and id(module) not in self._met:
            self._met.add(id(module))
            for name, parameter in module.named_parameters():
                self.names.setdefault(id(parameter), name.replace(".", "/"))
            # Building sets attributes that must stay.
            if not isinstance(module, LazyModuleMixin) and getattr(module, "built", True):
                self._scope.enter_context(modules_kept([module]))
