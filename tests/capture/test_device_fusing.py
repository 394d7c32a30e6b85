"""TensorFlow's kernel gets compiled where the step is not. A CPU stands in for the device."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow import fusing, private
from tb_layerlens.backends.tensorflow.tracing import running, twins
from tb_layerlens.capture.device import placement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fusing.IS_SAFE, reason="This TensorFlow is too old to try XLA."),
]
X = np.random.default_rng(0).normal(size=(4, 300, 300)).astype("float32")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The first two steps are not compiled."""
    monkeypatch.setenv(placement.FORCE, "1")
    monkeypatch.setattr(fusing, "_CALLS_BEFORE_COMPILING", 4)  # A weight and its gradient.
    monkeypatch.setattr(running, "_RUNS_BEFORE_COMPILING", 2)


@pytest.fixture
def under_xla(monkeypatch):
    """Lets a test change what the compiled kernel is given, and so tell where it has run."""
    summary = fusing._summary

    def change(how):
        def changed(form, tensors):
            return summary(form, list(map(how, tensors)) if private.is_compiling() else tensors)

        monkeypatch.setattr(fusing, "_summary", changed)

    def forget():
        fusing._either.cache_clear()
        fusing._compiled.cache_clear()

    forget()
    yield change
    forget()


def factors(path, batches):
    """For each tensor and step, the logged maximum over the true one."""
    w = tf.Variable(X[0], name="w")

    @tf.function(input_signature=[tf.TensorSpec([None, 300])])
    def step(x):
        with tf.GradientTape() as tape:
            whole = ll.tap("whole", x @ w)
            chosen = ll.tap("chosen", tf.boolean_mask(whole, x[:, 0] > -1))
            loss = tf.reduce_mean(chosen**2)
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return {"whole": whole, "chosen": chosen}

    with ll.watch(step, log_dir=path, every=1, strict=True) as watched:
        seen = [{"w": w.numpy(), **watched(tf.constant(x))} for x in batches]
    run = ll.read(path)
    (weight,) = run.names("weight")

    def factor(name, at):
        key = (weight, "weight") if name == "w" else (name, "activation")
        return run.stats(*key, at).max / np.max(seen[at][name])

    return {name: [factor(name, at) for at in range(len(seen))] for name in seen[0]}


def test_only_sizes_that_keep_coming_are_compiled(tmp_path, under_xla):
    under_xla(lambda tensor: tensor * 2)
    assert factors(tmp_path, [*X[:3], X[3, :290], X[3]]) == {
        "whole": [1, 1, 2, 1, 2],
        "chosen": [1, 1, 1, 1, 1],
        "w": [1, 1, 2, 2, 2],
    }


@pytest.mark.parametrize("xla", [False, True])
def test_a_weight_and_its_update_are_compiled_whether_or_not_the_step_is(
    tmp_path, monkeypatch, xla
):
    monkeypatch.setattr(fusing, "_CALLS_BEFORE_COMPILING", 2)
    monkeypatch.setattr(running, "_RUNS_BEFORE_COMPILING", 4)  # The gradient is left out.
    compiled, weights = mock.Mock(wraps=fusing._compiled), []
    monkeypatch.setattr(fusing, "_compiled", compiled)
    model = keras.Sequential([keras.Input([300]), keras.layers.Dense(300, name="dense")])
    model.compile("sgd", "mse", jit_compile=xla)
    keep = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: weights.append(model.get_weights()[0])
    )
    x = X[0, :8]
    model.fit(x, x, 2, verbose=0, callbacks=[keep, ll.LayerLens(tmp_path, strict=True)])
    assert compiled.call_count == 4  # The weight and its update, in the last two steps.
    for kind, values in ("weight", weights[3]), ("update", model.get_weights()[0] - weights[3]):
        found = ll.read(tmp_path).stats("dense/kernel", kind, 3)
        assert (found.count, found.min, found.max) == (values.size, values.min(), values.max())
        assert found.std == pytest.approx(values.std(dtype="float64"), 1e-5)


def test_where_xla_fails_all_goes_on_without_it(tmp_path, under_xla):
    under_xla(lambda tensor: tf.strings.to_number(tf.strings.as_string(tensor)) * 2)
    assert factors(tmp_path, X) == {name: [1] * 4 for name in ("whole", "chosen", "w")}


def test_a_compiled_kernel_that_lacks_memory_gives_way(tmp_path, monkeypatch, under_xla):
    under_xla(lambda tensor: tensor * 2)
    run = twins.Twin.run

    def fail(twin, call):
        result = run(twin, call)
        if twin.is_faster:
            raise tf.errors.ResourceExhaustedError(None, None, "planted")
        return result

    monkeypatch.setattr(twins.Twin, "run", fail)
    assert factors(tmp_path, X) == {"whole": [1] * 4, "chosen": [1] * 4, "w": [1, 1, 2, 2]}


def test_a_masked_model_trains_and_is_logged_as_on_the_host(tmp_path, monkeypatch):
    tokens = np.random.default_rng(0).integers(0, 5, (48, 30))

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        words = keras.layers.Embedding(5, 300, mask_zero=True, name="words")
        rest = [keras.layers.Dense(300, "relu", name="wide"), keras.layers.Dropout(0.5)]
        ending = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([30], dtype="int32"), words, *rest, *ending])
        model.compile("adam", "mse", jit_compile=False)
        model.fit(tokens, tokens[:, :1], 10, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    ran, run = [], twins.Twin.run
    monkeypatch.setattr(twins.Twin, "run", lambda *x: ran.append(x[0].is_faster) or run(*x))
    for one, other in zip(
        train(ll.LayerLens(tmp_path / "device", strict=True)), train(), strict=True
    ):
        np.testing.assert_array_equal(one, other)
    assert ran == [False, False, True, True, False]  # The last batch is shorter.
    monkeypatch.delenv(placement.FORCE)
    train(ll.LayerLens(tmp_path / "host", strict=True))
    runs = [ll.read(tmp_path / name) for name in ("device", "host")]
    activations = [(x, y) for x in ("words", "wide") for y in ("activation", "activation_gradient")]
    for key in [*activations, ("wide/kernel", "weight_gradient"), ("wide/kernel", "update")]:
        ours, wanted = (one.stats(*key, 3) for one in runs)
        for field in ("count", "zero", "min", "max", "flags"):
            assert getattr(ours, field) == getattr(wanted, field), (key, field)
        assert (ours.mean, ours.std) == pytest.approx((wanted.mean, wanted.std), abs=ours.std / 1e5)
