"""What only TensorFlow does on a device. A CPU stands in for one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow import arrays, kernel
from tb_layerlens.capture.device import placement
from tests.conformance.test_device_kernel import finished

X = np.random.default_rng(0).normal(size=(300, 300)).astype("float32")


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_noise_keeps_one_function_and_switches_the_measuring(tmp_path, monkeypatch, xla):
    monkeypatch.setenv(placement.FORCE, "1")
    w = tf.Variable(1.0, name="w")

    @tf.function(jit_compile=xla)
    def step(x):
        with tf.GradientTape() as tape:
            noisy = ll.tap("noisy", w * x + tf.random.normal(x.shape))
            loss = tf.reduce_mean(noisy**2)
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return noisy

    with ll.watch(step, log_dir=tmp_path, every=2, strict=True) as watched:
        seen = [watched(tf.constant(X)).numpy().astype("float64") for _ in range(3)]
    run = ll.read(tmp_path)
    assert run.steps == [0, 2]
    assert run.stats("noisy", "activation", 2).std == pytest.approx(seen[2].std(), 1e-5)


def test_a_mask_that_turns_out_not_to_fit_leaves_nothing_out():
    found = finished(kernel.summarize(X, -1, np.zeros(7, bool)).numpy())
    assert found.stats.count == X.size


@pytest.mark.parametrize("is_open", [False, True])
def test_compiling_does_not_take_host_memory_the_size_of_the_tensor(is_open):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1_024

    resource = pytest.importorskip("resource")
    size = max(peak(), 2**31)  # So that the peak so far cannot hide it.
    spec, before = tf.TensorSpec([size // 4_096, 1_024]), peak()
    signature = [tf.TensorSpec([None, 1_024]) if is_open else spec]
    inner = tf.function(lambda x: kernel.summarize(x, -1), signature, autograph=False)
    function = tf.function(lambda x: inner(x), jit_compile=True, autograph=False)
    program = function.experimental_get_compiler_ir(spec)(stage="hlo")
    assert " while(" not in program  # It is the fused kernel.
    assert peak() - before < size / 8


def test_a_step_on_the_host_stays_there_though_a_device_is_visible(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("This tensor lives on the host.")

    monkeypatch.setattr(arrays, "_has_accelerator", lambda: True)
    monkeypatch.setattr(kernel, "summarize", refuse)
    monkeypatch.setattr(arrays.TensorFlowArrays, "summarize", refuse)
    model = keras.Sequential([keras.Input([300]), keras.layers.Dense(300, name="wide")])
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=300, verbose=0, callbacks=[ll.LayerLens(tmp_path, strict=True)])
    assert ll.read(tmp_path).stats("wide", "activation", 0).count == X.size
