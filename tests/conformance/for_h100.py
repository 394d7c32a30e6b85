"""The checks of test_gpu_compiler.py, which need the compiler in a process of their own."""

import contextlib
import functools
import math
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks import h100
from tb_layerlens.backends.jax.kernel import summarize, summarize_stacked
from tb_layerlens.backends.jax.stacks import stack_height

# The type, the shape, the axis of the units, and the rank of the mask.
TENSORS = [
    ("float32", (32, 56, 56, 256), 3, 0),
    ("float32", (32, 256, 56, 56), 1, 0),
    ("float32", (61, 223, 227, 7), 3, 0),
    ("float32", (4_096, 16_384), None, 0),
    ("float32", (4_096, 1_000), 1, 0),
    ("float32", (2, 1_024, 768), 2, 0),
    ("bfloat16", (32, 128, 5_120), 2, 2),
    ("float16", (1_000, 16_384), 1, 0),
    ("bfloat16", (256, 4_096, 512), 2, 2),
    ("float16", (8, 1_023, 50_257), 2, 2),
    ("float16", (8_192, 8_192, 1), 2, 2),
    ("float64", (32, 56, 56, 256), 3, 0),
]
STACKED = [
    ("float32", (32, 128, 256), 2, 0),
    ("float32", (32, 128, 256), None, 0),
    ("float32", (32, 256, 14, 14), 1, 0),
    ("bfloat16", (700, 1_024), 1, 0),
    ("bfloat16", (32, 128, 256), 2, 2),
    ("float16", (1_000, 260), 1, 1),
    ("float32", (12, 12, 12, 64), 3, 0),
    ("float32", (16, 64, 1_000), 1, 0),
]
WEIGHTS = [
    ("float32", (50_257, 768)),
    ("float32", (8, 2_048, 4_096)),
    ("bfloat16", (8_192, 8_192)),
    ("float64", (4_096, 4_096)),
]


def assert_within_budget(memory, size, what):
    used = memory.temp_size_in_bytes
    assert 0 < used <= max(size / 4, 32e6), f"{what} takes {used:,} bytes"


def kernel():
    for dtype, shape, axis, mask_rank in TENSORS:
        with jax.enable_x64(dtype == "float64"):
            tensor = jax.ShapeDtypeStruct(shape, dtype)
            mask = jax.ShapeDtypeStruct(shape[:mask_rank], bool) if mask_rank else None
            function = jax.jit(lambda tensor, mask, axis=axis: summarize(tensor, axis, mask))
            program = h100.compiled(function, tensor, mask)
        assert_within_budget(program.memory_analysis(), tensor.size * tensor.dtype.itemsize, tensor)


def stacks():
    for dtype, shape, axis, mask_rank in STACKED:
        tensor = jax.ShapeDtypeStruct(shape, dtype)
        mask = jax.ShapeDtypeStruct(shape[:mask_rank], bool) if mask_rank else None
        tensors = [tensor] * stack_height(tensor, axis, mask)
        function = jax.jit(lambda own, mask, axis=axis: summarize_stacked(own, axis, mask))
        assert len(tensors) > 1
        program = h100.compiled(function, tensors, mask)
        assert_within_budget(program.memory_analysis(), 0, tensor)
        assert longest_loop(program.as_text()) <= 1_000, tensor
    weight = jax.ShapeDtypeStruct((1_024, 256), "float32")
    weights = [weight] * stack_height(weight, None, None, weight)
    function = jax.jit(lambda after, before: summarize_stacked(after, None, None, before))
    assert_within_budget(h100.compiled(function, weights, weights).memory_analysis(), 0, weight)


def longest_loop(hlo):
    """The most values that a single thread reduces, in the kernels that share out no reduction."""
    lengths = [0]
    for name in re.findall(r"kind=kLoop, calls=(%[\w.]+)", hlo):
        body = hlo[hlo.index(f"\n{name} ") :].partition("\n}")[0]
        for operand, axes in re.findall(r" reduce\((%[\w.]+),.*?dimensions=\{([\d,]+)", body):
            shape = re.search(rf"{operand} = \w+\[([\d,]+)", body)[1].split(",")
            lengths.append(math.prod(int(shape[int(at)]) for at in axes.split(",")))
    return max(lengths)


def updates():
    function = jax.jit(lambda after, before: summarize(after, minus=before))
    for dtype, shape in WEIGHTS:
        with jax.enable_x64(dtype == "float64"):
            weight = jax.ShapeDtypeStruct(shape, dtype)
            program = h100.compiled(function, weight, weight)
        assert_within_budget(program.memory_analysis(), weight.size * weight.dtype.itemsize, weight)


def sharded_kernel():
    mesh = jax.sharding.Mesh(np.reshape(h100.devices(4), (2, 2)), ["batch", "model"])
    sharding = jax.NamedSharding(mesh, jax.P("batch", None, "model"))
    tensor = jax.ShapeDtypeStruct((64, 1_024, 4_096), "float32")
    function = jax.jit(functools.partial(summarize, unit_axis=2))
    program = h100.compiled(function, tensor, sharding=sharding)
    assert_within_budget(program.memory_analysis(), 0, tensor)


def logged_step(logs):
    import keras

    import tb_layerlens as ll
    from tb_layerlens.backends.jax.twins import Twin

    class Compiled(BaseException):
        pass

    def compile_instead(twin, state, data):
        programs.append(h100.compiled(twin._function, state, data).as_text())
        raise Compiled

    programs, layers = [], keras.layers
    stack = [layers.Conv2D(64, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((34, 34, 8)), *stack], name="model")
    model.compile("adam", "mse")
    with mock.patch.object(Twin, "__call__", compile_instead), contextlib.suppress(Compiled):
        x, y = np.ones((32, 34, 34, 8), "f"), np.ones((32, 64), "f")
        model.fit(x, y, verbose=0, callbacks=[ll.LayerLens(logs, strict=True)])
    (program,) = programs
    assert "cudnn" in program or jax.__version_info__ >= (0, 12)
    assert "kind=kInput" in program  # Only a GPU's program has such fusions.
    # Forward and backward. Newer versions of XLA leave the choice of cuDNN to a fusion.
    assert len(re.findall(r'target="__cudnn\$conv| convolution\(', program)) == 2
    assert "f32[2,3,64]" in program  # The units' counts, of two layers at once.


def exported(path, size):
    """A program that TensorFlow wrote as StableHLO."""
    from jax._src.interpreters import mlir
    from jax.extend.backend import get_compile_options
    from jaxlib.xla_client import DeviceList

    (device,) = h100.devices()
    options = get_compile_options(1, 1, env_options_overrides=h100.OPTIONS)
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(Path(path).read_text())
        program = device.client.compile(module, DeviceList((device,)), options)
    assert_within_budget(program.get_compiled_memory_stats(), int(size), path)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
