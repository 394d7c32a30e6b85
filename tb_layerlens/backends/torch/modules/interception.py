"""Stand-ins for the few of PyTorch's functions that every training loop calls.

They sit on PyTorch's classes and never on a model, which so pickles and copies as ever. They are
installed while there is a follower. In compiled code they fall away, and break no graph.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original, Target
from tb_layerlens.backends.torch import private
from tb_layerlens.backends.torch.private import compiler_callback

Run = Callable[[], Any]
"""Does what the user's code asked for."""


class Follower:
    """It hears of each function through the method of that name, which gets the arguments."""

    is_asleep = False
    """Whether it wants to hear of no module for now."""

    def call(self, run: Run, module: Any, args: Any, kwargs: Any) -> Any:
        return run()

    def before_step(self, optimizer: Any, frame: Any, closure: Run | None) -> Run | None:
        """Gives the closure that the optimizer gets. `frame` lasts as long as the step."""
        return closure

    def after_step(self, optimizer: Any, frame: Any) -> None:
        pass


_IN_COMPILED_CODE: list[Target] = [
    ("call", torch.nn.Module, "__call__"),
    private.CLIPPING_TARGET,
    ("clip_value", torch.nn.utils, "clip_grad_value_"),
]
# The compiler breaks its graph at these anyway.
_BETWEEN_GRAPHS: list[Target] = [
    ("backward", torch.Tensor, "backward"),
    ("backward_all", torch.autograd, "backward"),
    ("grad", torch.autograd, "grad"),
    private.ENGINE_TARGET,
    ("scale", torch.amp.GradScaler, "scale"),
    ("scaled_step", torch.amp.GradScaler, "step"),
]

_followers: tuple[Follower, ...] = ()
_installed = contextlib.ExitStack()


def add(follower: Follower) -> None:
    _set_followers((*_followers, follower))


def remove(follower: Follower) -> None:
    _set_followers(tuple(one for one in _followers if one is not follower))


@contextlib.contextmanager
def alone(follower: Follower) -> Iterator[None]:
    """A scope for passes of our own, of which no other follower must hear."""
    others = _followers
    _set_followers((follower,))
    try:
        yield
    finally:
        _set_followers(others)


def _set_followers(followers: tuple[Follower, ...]) -> None:
    global _followers
    if followers and not _followers:
        # This also imports the compiler, which must first see PyTorch's own functions.
        before, after = map(torch.compiler.disable, (_before_step, _after_step))
        _installed.enter_context(hooks.Installed(_IN_COMPILED_CODE + _BETWEEN_GRAPHS, make=_make))
        _installed.enter_context(register_optimizer_step_pre_hook(before))
        _installed.enter_context(register_optimizer_step_post_hook(after))
    _followers = followers
    if not followers:
        _installed.close()


def _forget_in_child() -> None:
    """A data loader's worker may call modules too."""
    global _followers
    _followers = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def _make(hook: str, original: Original) -> Original:
    def of_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or compiler_callback() is not None:
            return original(module, *args, **kwargs)
        run = None
        for follower in _followers:
            if not follower.is_asleep:
                inner = run or functools.partial(original, module, *args, **kwargs)
                run = functools.partial(follower.call, inner, module, args, kwargs)
        return run() if run else original(module, *args, **kwargs)

    def of_function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or compiler_callback() is not None:
            return original(*args, **kwargs)
        run: Run = functools.partial(original, *args, **kwargs)
        for follower in _followers:
            if handler := getattr(follower, hook, None):
                run = functools.partial(handler, run, *args, **kwargs)
        return run()

    stand_in = functools.wraps(original)(of_call if hook == "call" else of_function)
    private.never_compile_alone(stand_in)
    is_between = any(hook == name for name, *_ in _BETWEEN_GRAPHS)
    return torch.compiler.disable(stand_in) if is_between else stand_in


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    given = closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if given is not None and not callable(given):
        given = closure = None
    frame = private.frame_of_step()
    for follower in _followers:
        closure = follower.before_step(optimizer, frame, closure)
    if closure is given:
        return None
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    frame = private.frame_of_step()
    for follower in _followers:
        follower.after_step(optimizer, frame)
