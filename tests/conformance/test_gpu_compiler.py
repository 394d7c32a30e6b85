"""XLA compiles our part of a step for a GPU, within its memory. That takes no GPU."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import h100
from tb_layerlens.capture.device import placement

FRAMEWORK = os.environ["KERAS_BACKEND"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not h100.IS_AVAILABLE or sys.version_info < (3, 11), reason="JAX has no such compiler here."
    ),
]


def check(*arguments):
    command = [sys.executable, "-m", "tests.conformance.for_h100", *map(str, arguments)]
    env = h100.environment() | {placement.FORCE: "1"}
    subprocess.run(command, env=env, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.skipif(FRAMEWORK != "jax", reason="It is about JAX.")
def test_on_jax(tmp_path):
    check("kernel")
    check("stacks")
    check("updates")
    check("sharded_kernel")
    check("logged_step", tmp_path)


@pytest.mark.skipif(FRAMEWORK != "tensorflow", reason="It is about TensorFlow.")
def test_on_tensorflow(tmp_path):
    import tensorflow as tf

    from tb_layerlens.backends.tensorflow.kernel import summarize

    @tf.function(
        jit_compile=True,
        input_signature=[tf.TensorSpec([None, None, 512]), tf.TensorSpec([None, None], tf.bool)],
    )
    def each(tensor, mask):
        update = summarize(tensor, minus=before)
        return summarize(tensor, -1), summarize(tensor, -1, mask), update

    shape = (64, 1_024, 512)
    before = tf.Variable(tf.ones(shape))
    program = each.experimental_get_compiler_ir(tf.ones(shape), tf.ones(shape[:2], tf.bool))
    (tmp_path / "program").write_text(program(stage="stablehlo"))
    check("exported", tmp_path / "program", 4 * math.prod(shape))
