"""A probe of a module: one forward and one backward pass, which change nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tb_layerlens.backends.torch.modules import holding, replay
from tb_layerlens.backends.torch.modules.keeping import named_tensors
from tb_layerlens.backends.torch.modules.listener import ModuleListener
from tb_layerlens.backends.torch.modules.observer import ModuleObserver
from tb_layerlens.backends.torch.modules.outliner import Outliner
from tb_layerlens.backends.torch.modules.sightings import Phase
from tb_layerlens.backends.torch.modules.tree import ModuleTree
from tb_layerlens.backends.torch.state import fresh_gradients
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.probing import Probed, Target, checked_target
from tb_layerlens.options import Options


def probe(
    model: Any, x: Any, y: Any, training: bool, options: Options, target: Target | None = None
) -> Probed:
    """A tuple holds the module's arguments, and a dict its keyword arguments."""
    if y is not None:
        raise ValueError(
            "A PyTorch module has no compiled loss to hand y to. Pass the loss as the target: "
            "target=lambda outputs: F.cross_entropy(outputs, y)."
        )
    tree = ModuleTree(model)
    _check(tree)
    module, weights = tree.root.module, [w for w in tree.parameters.values() if w.is_readable]
    listener, phase = ModuleListener(tree, None, None), Phase()
    with fresh_gradients(one.tensor for one in weights), replay.undone(tree, listener):
        module.train(training)
        outputs = _call(module, _inputs(x, module))
        total = _total(outputs, target)
        with listener.going_back([total], phase, None, retains=False):
            total.backward()
        phase.losses.append(float(total.detach()))
        graded = (one for one in weights if one.tensor.grad is not None)
        phase.gradients = {one: one.tensor.grad.to_dense() for one in graded}
    recorder, outliner = (
        ModuleObserver(tree, options).recorder,
        Outliner(tree, listener, [phase], None),
    )
    observed = ObservedStep(phase.losses, outline=outliner.outline(), tensors=outliner.tensors)
    kept = [*weights, *(one for one in tree.buffers if one.is_readable)]
    observed.weights_before = dict(zip(map(id, kept), recorder.arrays.read(kept), strict=True))
    return Probed(observed, recorder, outputs)


def _check(tree: ModuleTree) -> None:
    if tree.is_sharded:
        raise ValueError("The module is sharded, and a probe would gather it. Probe a whole copy.")
    if not all(one.is_there for one in (*tree.parameters.values(), *tree.buffers)):
        raise ValueError(
            "The module has lazy weights, which a probe would make. Call it once first."
        )


def _inputs(x: Any, module: Any) -> Any:
    """On the module's device, as leaves that take a gradient. Arrays get its type too."""
    floats = (one for one in module.parameters() if one.is_floating_point())
    weight = next((one for one in floats if not holding.why_unread(one)), torch.empty(0))

    def watched(nest: Any) -> Any:
        if isinstance(nest, np.ndarray) or _is_list_of_numbers(nest):
            nest = torch.tensor(np.asarray(nest), device=weight.device)
            nest = nest.to(weight.dtype) if nest.is_floating_point() else nest
        if isinstance(nest, Mapping):
            return {key: watched(part) for key, part in nest.items()}
        if type(nest) in (list, tuple):
            return type(nest)(map(watched, nest))
        is_float = isinstance(nest, torch.Tensor) and nest.is_floating_point()
        # A copy that is no leaf, so that the module may change it in place.
        return nest.detach().requires_grad_().clone() if is_float else nest

    return watched(x)


def _is_list_of_numbers(nest: Any) -> bool:
    if type(nest) is not list or not nest:
        return False
    return isinstance(nest[0], int | float) or _is_list_of_numbers(nest[0])


def _call(module: Any, x: Any) -> Any:
    if type(x) is dict:
        return module(**x)
    return module(*x) if type(x) is tuple else module(x)


def _total(outputs: Any, target: Target | None) -> Any:
    anchor = torch.zeros((), requires_grad=True)  # So that there is always a gradient to take.
    if target:
        return checked_target(target(outputs), (torch.Tensor,)).reshape(()) + anchor
    floats = (one for _, one in named_tensors(outputs) if one.is_floating_point())
    return sum((one.float().sum() for one in floats), anchor)
