"""The saving and restoring of what a pass changes: tensors in place, and random generators."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tb_layerlens.backends.attributes import MOST_COPIED_BYTES, Undo, attributes_kept
from tb_layerlens.backends.torch import private
from tb_layerlens.backends.torch.arrays import accelerator

Values = list[tuple[Any, Any]]


def copies(tensors: Iterable[Any], device: str | None = None) -> Values:
    return [(one, one.detach().to(device or one.device, copy=True)) for one in tensors]


def restore(values: Values) -> None:
    """Autograd does not count this as a change, so a graph that the user kept stays usable."""
    for tensor, value in values:
        tensor.data.copy_(value)


def buffers_of(modules: Iterable[Any]) -> list[Any]:
    return [one for module in modules for one in module.buffers(recurse=False)]


@contextlib.contextmanager
def modules_kept(modules: Sequence[Any]) -> Iterator[None]:
    """Their own attributes and buffers are put back, but not the values of their parameters."""
    stores: list[Any] = [store for one in modules for store in (vars(one), private.buffers(one))]
    buffers = copies(buffers_of(modules))
    try:
        with attributes_kept(stores, _undoing):
            yield
    finally:
        restore(buffers)


@contextlib.contextmanager
def fresh_gradients(weights: Iterable[Any]) -> Iterator[None]:
    """Frozen ones get theirs too, and no optimizer steps within the backward pass."""
    with contextlib.ExitStack() as scope:
        for one in weights:
            scope.callback(_set_gradient, one, one.requires_grad, one.grad)
            _set_gradient(one, one.is_floating_point(), None)
            if hooks := private.hooks_after_gradient(one):
                scope.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _set_gradient(weight: Any, is_wanted: bool, gradient: Any) -> None:
    weight.requires_grad_(is_wanted).grad = gradient


def _undoing(value: Any) -> Undo | None:
    """For an attribute that is a generator, or a tensor that a pass may change in place."""
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
        return None
    if value.is_inference() or value.nbytes > MOST_COPIED_BYTES or not private.has_storage(value):
        return None
    version, before = private.version_of(value), copies([value])

    def undo() -> None:
        if private.version_of(value) != version and value.shape == before[0][1].shape:
            restore(before)

    return undo


def random_state() -> list[Any]:
    """The CPU's, and that of each device of an accelerator that is in use."""
    own = _accelerator()
    on_devices = map(own.get_rng_state, range(own.device_count())) if own else ()
    return [torch.get_rng_state(), *on_devices]


def set_random_state(state: Sequence[Any]) -> None:
    torch.set_rng_state(state[0])
    for device, one in enumerate(state[1:]):
        _accelerator().set_rng_state(one, device)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)
        if len(before) == 1 and (own := _accelerator()):  # It has been started meanwhile.
            own.manual_seed_all(own.initial_seed())


def _accelerator() -> Any:
    """Its module, such as `torch.cuda`. None until it is started, which Apple's need not be."""
    kind = accelerator()
    own = torch.get_device_module(kind) if kind else None
    is_started = getattr(own, "is_initialized", lambda: True)
    return own if hasattr(own, "get_rng_state") and is_started() else None
