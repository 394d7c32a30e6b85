"""The device kernel's temporary memory and operations, in the framework of KERAS_BACKEND."""

import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import h100
from benchmarks.accelerator_device import Peak, use_gpu_or_stand_in
from tb_layerlens.capture.device.reducing import LEAST_BUDGET

FOR_H100 = "--h100" in sys.argv


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    unit_axis: int | None = None
    is_masked: bool = False
    is_change: bool = False

    def arrays(self) -> list[Any]:
        values = np.random.default_rng(0).random(self.shape[1:], np.float32).astype(self.dtype)
        values = np.repeat(values[None], self.shape[0], 0)
        mask = values[..., 0] > 0.2 if self.is_masked else None
        return [values, mask, values[::-1].copy() if self.is_change else None]


CASES = (
    Case("activation", (48, 1024, 1024), "float32", -1),
    Case("activation", (3, 1024, 1024), "float32", -1),
    Case("masked, half", (16, 1024, 1024), "float16", -1, is_masked=True),
    Case("masked, one unit", (4_096, 4_096, 1), "float32", -1, is_masked=True),
    Case("update", (16, 1024, 1024), "float32", is_change=True),
)
Row = tuple[str, int, str]
"""How it ran, the bytes of temporary memory, and its operations."""


def instructions(hlo: str) -> str:
    return f"{hlo.count(' = ')} HLO instructions in {hlo.count(' fusion(')} kernels"


def xla_compiled(jitted: Any, *arguments: Any) -> Any:
    return h100.compiled(jitted, *arguments) if FOR_H100 else jitted.lower(*arguments).compile()


def with_jax(case: Case) -> Iterator[Row]:
    import jax

    from tb_layerlens.backends.jax.kernel import summarize

    function = jax.jit(lambda tensor, *more: summarize(tensor, case.unit_axis, *more))
    compiled = xla_compiled(function, *case.arrays())
    size = compiled.memory_analysis().temp_size_in_bytes
    yield (
        f"XLA, {'H100' if FOR_H100 else jax.default_backend()}",
        size,
        instructions(compiled.as_text()),
    )


def with_torch(case: Case) -> Iterator[Row]:
    import torch

    from tb_layerlens.backends.torch import tiling
    from tb_layerlens.backends.torch.kernel import summarize

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensor, mask, minus = (
        x if x is None else torch.from_numpy(x).to(device) for x in case.arrays()
    )
    for how in ["op by op", *["Triton"] * (device == "cuda" and not case.is_masked)]:
        with mock.patch.object(tiling, "_has_failed", how != "Triton"):
            summarize(tensor, case.unit_axis, mask, minus).cpu()
            with Peak("torch") as peak:
                peak.reset()
                summarize(tensor, case.unit_axis, mask, minus).cpu()
            began = time.perf_counter()
            summarize(tensor, case.unit_axis, mask, minus).cpu()
            took = f"{(time.perf_counter() - began) * 1e3:.2f} ms"
            with torch.profiler.profile() as profile:
                summarize(tensor, case.unit_axis, mask, minus)
        calls = sum(x.cpu_parent is None and x.name.startswith("aten") for x in profile.events())
        yield (
            f"{how}, {device}",
            peak.bytes,
            took if how == "Triton" else f"{calls} operations, {took}",
        )


def with_tensorflow(case: Case) -> Iterator[Row]:
    import tensorflow as tf

    from tb_layerlens.backends.tensorflow.kernel import summarize

    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    tensors = [x if x is None else tf.identity(x) for x in case.arrays()]
    for xla in (False, True):
        function = tf.function(
            lambda x, *more: summarize(x, case.unit_axis, *more), jit_compile=xla, autograph=False
        )
        function(*tensors).numpy()
        tf.config.experimental.reset_memory_stats(device)
        before = tf.config.experimental.get_memory_info(device)["current"]
        function(*tensors).numpy()
        size = tf.config.experimental.get_memory_info(device)["peak"] - before
        graph = function.get_concrete_function(*tensors).graph.as_graph_def()
        ops = f"{sum(len(one.node_def) for one in graph.library.function)} ops in shared functions"
        if xla:
            hlo = function.experimental_get_compiler_ir(*tensors)(stage="optimized_hlo")
            ops = instructions(re.sub(r"metadata=\{.*?\}", "", hlo))
        yield f"{'XLA' if xla else 'graph'}, {device}", size, ops


def main(framework: str) -> None:
    measure = {"jax": with_jax, "torch": with_torch, "tensorflow": with_tensorflow}[framework]
    for case in CASES:
        size = np.prod(case.shape) * np.dtype(case.dtype).itemsize
        began = time.process_time()
        for how, temporary, ops in measure(case):
            print(
                f"{framework} ({how}), {case.name} of {size / 1e6:.0f} MB: "
                f"{temporary / 1e6:.1f} MB temporary of {max(size / 4, LEAST_BUDGET) / 1e6:.0f} "
                f"allowed, {ops}, "
                f"{time.process_time() - began:.1f} s of processor time",
                flush=True,
            )
            began = time.process_time()


if __name__ == "__main__":
    use_gpu_or_stand_in(os.environ["KERAS_BACKEND"])
    main(os.environ["KERAS_BACKEND"])
