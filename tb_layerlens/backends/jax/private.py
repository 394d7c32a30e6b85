"""Every use of JAX's private parts."""

from collections.abc import Sequence

from jax._src import api, distributed

from tb_layerlens.backends.hooks import Target

INNER_VJP: Target = ("vjp", api, "vjp")
"""`grad` and `value_and_grad` call this, under whatever name they are known."""


def wait_at_barrier(name: str, seconds: float, processes: Sequence[int]) -> None:
    """It takes no device. If the time runs out, it raises in all that wait or come later."""
    client = distributed.global_state.client
    assert client
    client.wait_at_barrier(name, round(seconds * 1_000), list(processes))
