"""A twin runs only where it is shown to compute just what the user's own trace computes."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow.tracing.fingerprints import Fingerprint
from tests.conformance.oracle import BATCH, Case, assert_same_weights, assert_stats, lens, mlp


@pytest.mark.parametrize("module", [np.random, random], ids=["numpy", "python"])
@pytest.mark.slow
def test_a_seed_drawn_while_tracing(tmp_path, module):
    class Seeded(layers.Layer):
        def call(self, x):
            return keras.random.dropout(x, 0.5, seed=module.randint(0, 10**6))

    def train(*callbacks):
        model = Case(lambda: keras.Sequential([mlp(), Seeded()])).train(*callbacks)
        return [*model.get_weights(), module.random()]

    with pytest.warns(ll.LayerLensWarning, match="a random number"):
        logged = train(ll.LayerLens(tmp_path))
    assert_same_weights(logged, train())
    with pytest.raises(ll.LayerLensError, match="a random number"):
        train(ll.LayerLens(tmp_path, strict=True))


@pytest.mark.slow
def test_a_layer_that_jax_has_traced(tmp_path):
    """Its module differs by where it was traced from."""
    jnp = pytest.importorskip("jax.numpy")

    def make():
        def call(params, inputs):
            return jnp.tanh(inputs @ params["w"])

        own = layers.JaxLayer(call, params={"w": np.eye(4, dtype="float32")}, name="own")
        return keras.Sequential([keras.Input((4,)), own, layers.Dense(2, name="out")])

    case = Case(make)
    assert_same_weights(case.train(lens(tmp_path)).get_weights(), case.train().get_weights())
    assert_stats(ll.read(tmp_path), "own", "activation", 0, np.tanh(case.x[:BATCH]))
    assert_stats(ll.read(tmp_path), "own/w", "weight", 0, np.eye(4))


def test_fingerprints_see_into_loops_branches_and_inner_functions():
    v = tf.Variable(1.0)

    def fingerprint(turns=3, factor=2.0, inner=tf.sin, reads_first=True, looks=False):
        def step(x):
            if looks:
                tf.reduce_max(x * v)
            early = v.read_value()
            v.assign_add(tf.cond(x > 0, lambda: x * factor, lambda: x))
            x += early if reads_first else v.read_value()
            x = tf.while_loop(lambda i, _: i < turns, lambda i, x: (i + 1, x * x), (0, x))[1]
            return tf.function(inner)(x)

        return Fingerprint(tf.function(step).get_concrete_function(tf.constant(1.0)))

    assert fingerprint(looks=True).computes(fingerprint())
    for other in ({"turns": 4}, {"factor": 3.0}, {"inner": tf.cos}, {"reads_first": False}):
        assert not fingerprint(**other).computes(fingerprint()), other


def test_an_error_of_an_unlogged_step_still_says_where_it_was_made(tmp_path):
    w = tf.Variable(1.0)

    @tf.function
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.debugging.check_numerics(w * x, "planted")
        w.assign_sub(0.1 * tape.gradient(loss, w))

    with ll.watch(train_step, tmp_path, every=10, strict=True) as step:
        step(tf.constant(1.0))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_twins.py.*in train_step"):
            step(tf.constant(np.nan))
