"""Every use of JAX's private parts."""

from jax._src import api

from tb_layerlens.backends.hooks import Target

INNER_VJP: Target = ("vjp", api, "vjp")
"""From JAX 0.10.2 on, `grad` and `value_and_grad` call this, under whatever name they are known."""
