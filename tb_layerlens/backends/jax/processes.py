"""A training in several processes, all of which must run the same programs in the same order."""

import hashlib
import itertools

import jax

from tb_layerlens.backends.jax.private import wait_at_barrier
from tb_layerlens.backends.keras import private
from tb_layerlens.errors import LayerLensError
from tb_layerlens.options import Options

PATIENCE_SECONDS = 60.0
_meetings = itertools.count()


def processes() -> list[int]:
    """The numbers of those that train together with this one, which is among them."""
    mesh = private.device_mesh() if jax.process_count() > 1 else None
    devices = mesh.devices.flat if mesh else ()
    return sorted({jax.process_index(), *(one.process_index for one in devices)})


def meet(options: Options) -> None:
    """Raises unless all will log the same. Else one would wait for ever in a collective."""
    if len(everyone := processes()) == 1:
        return
    layers = getattr(options.layers, "pattern", options.layers is None)
    kept = options.examples, options.max_snapshot_bytes, options.trace_nan
    plan = repr((everyone, options.every, layers, kept, options.initial_step))
    name = f"layerlens-{next(_meetings)}-{hashlib.sha256(plan.encode()).hexdigest()}"
    try:
        wait_at_barrier(name, PATIENCE_SECONDS, everyone)
    except jax.errors.JaxRuntimeError as error:
        raise LayerLensError(
            "on JAX every process needs the callback, with the same options, "
            f"and not all came within {PATIENCE_SECONDS:g} seconds"
        ) from error
