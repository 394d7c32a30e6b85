"""Hooks that keep out of the parts of a step that the user has given to `torch.compile`."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tb_layerlens.backends import hooks
from tb_layerlens.backends.hooks import Original, Target
from tb_layerlens.backends.torch import private
from tb_layerlens.records.measurement import Absence

BACKWARD_TARGETS: list[Target] = [
    *((name, torch.autograd, name) for name in ("backward", "grad")),
    private.ENGINE_TARGET,
    *((f"scaler_{name}", torch.amp.GradScaler, name) for name in ("scale", "step")),
]
"""The compiler breaks its graph at these anyway, so their hooks can run between two graphs."""

_MAYBE_COMPILED = Absence("compiled", "not logged: it was not called, or only inside torch.compile")


def stand_in(hook: str, original: Original) -> Original:
    """For `hooks.Installed`. In compiled code it falls away, and breaks no graph."""
    heard = hooks.stand_in(hook, original)
    if any(hook == name for name, *_ in BACKWARD_TARGETS):
        between_graphs: Original = torch.compiler.disable(heard)
        return between_graphs

    @functools.wraps(original)
    def outside_compiled_code(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or private.compiler_callback() is not None:
            return original(*args, **kwargs)
        return heard(*args, **kwargs)

    private.never_compile_alone(outside_compiled_code)
    return outside_compiled_code


def why_uncalled(_: Any) -> Absence | None:
    return _MAYBE_COMPILED if private.has_compiled() else None
