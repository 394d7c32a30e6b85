"""Layers whose outputs are worked out again in the backward pass are logged like any others."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerlens as ll
from tb_layerlens.records.internals import Internals
from tb_layerlens.records.measurement import Flag
from tests.conformance import test_device_path as device
from tests.conformance import test_nan_watch as nans
from tests.conformance.autodiff import BACKEND, Seen
from tests.conformance.oracle import (
    ROUNDING,
    TOKENS,
    Case,
    Handwritten,
    X,
    Y,
    assert_same_weights,
    documents,
    lens,
    mlp,
    normal,
    parts,
    why,
)

pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="Keras' scope fails in its graphs.")


def recomputed(make):
    def in_scope():
        with keras.RematScope("full"):
            return make()

    return in_scope


def nested():
    inner = keras.Sequential([layers.Dense(3, "relu", name="a")], name="inner")
    base = keras.Sequential([inner, layers.Dense(3, "tanh", name="b")], name="base")
    return keras.Sequential([keras.Input((4,)), base, layers.Dense(2, name="head")])


@pytest.mark.parametrize("eager", [False, True][: 1 + (BACKEND == "jax")])
def test_every_layer_of_a_nested_model(tmp_path, eager):
    Case(recomputed(nested), x=X[:24], y=Y[:24], compile={"run_eagerly": eager}).check(tmp_path)


def test_a_block_of_the_users_own_with_a_shared_and_an_idle_layer(tmp_path):
    class Blocks(Handwritten):
        def __init__(self):
            super().__init__()
            self.shared, self.out = (
                layers.Dense(4, "tanh", name="shared"),
                layers.Dense(2, name="out"),
            )
            self.idle = layers.ReLU(name="idle")

        def call(self, x):
            for _ in range(2):
                x = keras.remat(lambda h: h + self.shared(h))(x)
            return keras.remat(lambda h: (self.idle(h), self.out(h))[1])(x)

        def parts(self, x):
            seen = Seen()
            for name in ("shared", "shared#2"):
                seen[name] = self.shared(x)
                x = x + seen[name]
            seen["idle"], seen["out"] = self.idle(x), self.out(x)
            return seen["out"], seen

    run = Case(Blocks, parts, by_hand={"idle"}).check(tmp_path)
    assert "does not depend" in why(run, "idle", "activation_gradient")


def test_masks_logits_attention_validation_and_the_graph_are_as_without(tmp_path):
    def make():
        tokens = keras.Input((5,), dtype="int32", name="tokens")
        x = layers.Embedding(9, 4, mask_zero=True, name="embed")(tokens)
        # Keras loses the mask of an attention that it recomputes.
        unmasked = layers.Embedding(9, 4, name="unmasked")(tokens)
        mixed = layers.MultiHeadAttention(2, 4, name="attend")(unmasked, unmasked)
        x = layers.Flatten(name="flatten")(mixed + layers.Dense(4, name="dense")(x))
        return keras.Model(tokens, layers.Dense(3, "softmax", name="out")(x), name="model")

    y = np.arange(27) % 3
    for name, build in (("plain", make), ("remat", recomputed(make))):
        case = Case(build, x=TOKENS, y=y, loss="sparse_categorical_crossentropy")
        case.optimizer, case.fit = keras.optimizers.SGD, {"validation_data": (TOKENS, y)}
        case.train(lens(tmp_path / name))
    run, wanted = ll.read(tmp_path / "remat"), ll.read(tmp_path / "plain")
    for name in ("embed", "attend", "dense", "out"):
        for kind in ("activation", "activation_gradient"):
            ours, theirs = (one.stats(name, kind, 2) for one in (run, wanted))
            assert (ours.count, ours.flags) == (theirs.count, theirs.flags)
            assert ours.norm == pytest.approx(theirs.norm, 1e-4)
    assert run.stats("embed", "activation", 2).flags == Flag.MASKED
    assert run.stats("out", "activation_gradient", 2).flags == Flag.LOGITS
    assert set(run.graph().edges) == set(wanted.graph().edges)
    ours, theirs = (
        documents(tmp_path / name, "internals", Internals)[0].attention["attend"].entropy
        for name in ("remat", "plain")
    )
    np.testing.assert_allclose(ours, theirs, 1e-4)


def test_on_a_device(tmp_path, force):
    device.train(callbacks=device.lens(tmp_path / "host"))
    force()
    device.train(recomputed(device.dense), callbacks=device.lens(tmp_path / "device"))
    device.assert_same_run(ll.read(tmp_path / "device"), ll.read(tmp_path / "host"))


@pytest.mark.parametrize(
    ("stage", "trap"), [("forward", nans.forward_trap), ("backward", nans.backward_trap)]
)
def test_the_origin_of_a_nan(tmp_path, stage, trap):
    origin = nans.origin_of(tmp_path, recomputed(nans.trapped(trap)), drift=1e-5)
    assert nans.place(origin) == (stage, "trap")


def test_a_probe():
    model, plain = recomputed(mlp)(), mlp()
    plain.set_weights(model.get_weights())
    for one in (model, plain):
        one.compile("sgd", "mse")
    ours, theirs = (ll.probe(one, X, Y) for one in (model, plain))
    for kind in ("activations", "activation_gradients", "input_gradients"):
        for name in ("hidden", "out"):
            np.testing.assert_allclose(
                *(getattr(one, kind)[name] for one in (ours, theirs)), 0, 1e-6
            )


@pytest.mark.skipif(BACKEND != "jax", reason="Only JAX keeps the traces of functions.")
def test_a_trace_that_jax_has_kept_is_used_as_in_plain_training(tmp_path):
    class Stale(keras.Model):
        """The layer's first trace holds its first weights as constants, so they never learn."""

        def __init__(self):
            super().__init__()
            self.inner, self.out = layers.Dense(4, name="inner"), layers.Dense(2, name="out")
            self.inner.build((None, 4))

        def call(self, x):
            return self.out(ops.tanh(keras.remat(self.inner)(x)))

    case = Case(Stale, x=normal(24, 4), y=normal(24, 2))
    assert_same_weights(
        case.train(lens(tmp_path)).get_weights(), case.train().get_weights(), ROUNDING
    )
    assert "does not depend" in why(ll.read(tmp_path), "inner/kernel", "weight_gradient")
