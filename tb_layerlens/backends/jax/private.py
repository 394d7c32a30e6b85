"""Every use of JAX's private parts."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import api, distributed

from tb_layerlens.backends.hooks import Target

INNER_VJP: Target = ("vjp", api, "vjp")
"""`grad` and `value_and_grad` call this, under whatever name they are known."""
_JITTED = jax.jit(abs)


def is_jitted(function: Any) -> bool:
    """`functools.wraps` copies a jitted function's attributes to a plain one."""
    return isinstance(function, type(_JITTED))


def static_arguments(jitted: Any, count: int) -> tuple[list[int], Sequence[str]]:
    """Their places among `count` positional ones, and their names."""
    info = jitted._jit_info
    return [at + count * (at < 0) for at in info.static_argnums], info.static_argnames


def shardings_of(traced: Any) -> tuple[list[Any], list[Any]]:
    """Those that the user has asked `jit` for, or None, for each argument and each result."""
    given, made = (
        [one if isinstance(one, jax.sharding.Sharding) else None for one in traced._params[name]]
        for name in ("in_shardings", "out_shardings")
    )
    return given, made


def wait_at_barrier(name: str, seconds: float, processes: Sequence[int]) -> None:
    """It takes no device. If the time runs out, it raises in all that wait or come later."""
    client = distributed.global_state.client
    assert client
    client.wait_at_barrier(name, round(seconds * 1_000), list(processes))
