"""What XLA makes of a plain step and of a logged one, on JAX. Neither is run."""

import contextlib
import os
import sys
import tempfile
from typing import Any
from unittest import mock

import jax

import tb_layerlens as ll
from benchmarks.accelerator_device import use_gpu_or_stand_in
from benchmarks.accelerator_kernel import instructions, xla_compiled
from benchmarks.accelerator_step import train, warm_up
from tb_layerlens.backends.jax.twins import Twin


class Compiled(BaseException):
    """Ends the training before its first step."""


def processor_time() -> float:
    """With that of the processes in which a GPU's kernels are assembled."""
    return sum(os.times()[:4])


def main(name: str, batch: int) -> None:
    rows, make = [], Twin.__init__

    def compile_too(twin: Any, look: Any, state: Any, data: Any) -> None:
        """The twin of a step that is not logged is the user's step, op for op."""
        began = processor_time()
        make(twin, look, state, data)
        compiled = xla_compiled(twin._function, state, data)
        seconds, memory = processor_time() - began, compiled.memory_analysis()
        # A logged step also has to bear the copies of the weights that are kept for the updates.
        held = jax.live_arrays() if look.is_logged else jax.tree.leaves((state, data))
        peak = sum({one.unsafe_buffer_pointer(): one.nbytes for one in held}.values())
        given_out = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak += memory.temp_size_in_bytes + given_out
        rows.append((seconds, peak, given_out, instructions(compiled.as_text())))
        if look.is_logged:
            raise Compiled

    use_gpu_or_stand_in("jax")
    warm_up()
    with (
        tempfile.TemporaryDirectory() as logs,
        mock.patch.object(Twin, "__init__", compile_too),
        contextlib.suppress(Compiled),
    ):
        train(name, batch, ll.LayerLens(logs, trace_nan=False, strict=True), steps=1)
    for kind, (seconds, peak, given_out, size) in zip(("plain", "logged"), rows, strict=True):
        print(
            f"jax, {name}, batch {batch}, {kind}: {size}; tracing and compiling {seconds:.1f} s of "
            f"processor time ({seconds / rows[0][0]:.2f} times); "
            f"peak memory {peak / 1e6:.0f} MB ({peak / rows[0][1]:.2f} times), "
            f"of which the step gives out {given_out / 1e6:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
