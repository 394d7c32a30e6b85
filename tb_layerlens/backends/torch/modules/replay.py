"""Forward passes of our own, which leave no trace: a probe's, and those that find a NaN."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tb_layerlens.backends.torch import private, state
from tb_layerlens.backends.torch.modules import interception
from tb_layerlens.backends.torch.modules.listener import ModuleListener
from tb_layerlens.backends.torch.modules.tree import ModuleTree, Node
from tb_layerlens.capture.protocols import NoHistory

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class KeptPass:
    """What it takes to make a call again. It copies no tensor."""

    def __init__(self, node: Node, args: Any, kwargs: Any, trains_in_eval: bool) -> None:
        self.node = node
        self.was_in_eval = not node.module.training
        self.is_training = trains_in_eval or not self.was_in_eval
        self._versions: list[tuple[Any, int]] = []
        self.args, self.kwargs = self._detached(args), self._detached(kwargs)
        self._random = state.random_state()
        self._autocast = [
            (device, torch.get_autocast_dtype(device))
            for device in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(device)
        ]

    @property
    def is_intact(self) -> bool:
        return all(private.version_of(one) == version for one, version in self._versions)

    def forget(self) -> None:
        self.args, self.kwargs, self._versions = (), {}, []

    def run(self) -> Any:
        """Within `undone`, which also puts the modules' mode back."""
        if not (self.was_in_eval or self.node.module.training):
            for one in self.node.module.modules():
                one.training = True  # An own `train` may do more, such as merging weights.
        state.set_random_state(self._random)
        with contextlib.ExitStack() as scope:
            for device, dtype in self._autocast:
                scope.enter_context(torch.autocast(device, dtype))
            return self.node.module(*self.args, **self.kwargs)

    def _detached(self, nest: Any) -> Any:
        if isinstance(nest, torch.Tensor):
            tensor = nest.detach() if nest.requires_grad else nest
            if not tensor.is_inference():
                self._versions.append((tensor, private.version_of(tensor)))
            return tensor
        if type(nest) is dict:
            return {key: self._detached(part) for key, part in nest.items()}
        return type(nest)(map(self._detached, nest)) if type(nest) in (list, tuple) else nest


class OneStepHistory(NoHistory):
    """A loop hands over no step to run again. This only learns whether NaNs are still traced."""

    is_wanted = False

    def __init__(self) -> None:
        super().__init__(
            "only the forward pass of a step whose loss is not finite can be run again"
        )

    def restart(self) -> None:
        self.is_wanted = True

    def give_up(self, obstacle: str) -> None:
        self.is_wanted = False


class _Hearing(interception.Follower):
    def __init__(self, tree: ModuleTree, listener: ModuleListener) -> None:
        self._tree, self._listener = tree, listener

    def call(self, run: interception.Run, module: Any, args: Any, kwargs: Any) -> Any:
        node = self._tree.node_of(module)
        return self._listener.call(run, module, node, args, kwargs) if node else run()

    def backward_all(self, run: interception.Run, /, *args: Any, **kwargs: Any) -> Any:
        self._listener.before_inner_backward()
        return run()


def can_replay(tree: ModuleTree, passes: Sequence[KeptPass]) -> bool:
    """Not with collectives, which the other workers would not answer, nor from spoilt state."""
    modules = [node.module for node in tree.nodes.values()]
    if tree.is_sharded or any(isinstance(one, torch.nn.SyncBatchNorm) for one in modules):
        return False
    # In training, a batch normalisation does not read what it keeps.
    reading = (one for one in modules if not (isinstance(one, private.BatchNorm) and one.training))
    buffers = (b for one in reading for b in one.buffers(recurse=False) if b.is_floating_point())
    is_intact = all(one.is_intact for one in passes)
    return bool(passes) and is_intact and not any(b.isnan().any() for b in buffers if not b.is_meta)


@contextlib.contextmanager
def undone(tree: ModuleTree, listener: ModuleListener) -> Iterator[None]:
    """A scope for uncompiled passes that only `listener` hears of, and whose effects are undone."""
    python_random, numpy_random = random.getstate(), np.random.get_state()
    try:
        with (
            state.modules_kept([node.module for node in tree.nodes.values()]),
            contextlib.closing(listener),
            state.random_state_kept(),
            interception.alone(_Hearing(tree, listener)),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    finally:
        random.setstate(python_random)
        np.random.set_state(numpy_random)
