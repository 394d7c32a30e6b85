"""What each framework's own functions add to a probe: variables, modules and compilation."""

import os

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tests.conformance.oracle import as_numpy, assert_stats, normal


def only_on(backend):
    return pytest.mark.skipif(os.environ["KERAS_BACKEND"] != backend, reason=f"Needs {backend}.")


X, W, V = normal(3, 2), np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
# Of the sum of (X @ W) * (X @ V) + shift.
AT_W, AT_V = X.T @ (X @ V), X.T @ (X @ W)


def assert_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, one in expected.items():
        np.testing.assert_allclose(found[name], one, 1e-5, err_msg=name)


@only_on("tensorflow")
@pytest.mark.parametrize("is_traced", [False, True])
def test_variables_without_a_scope_belong_to_the_tap_that_uses_them(tmp_path, is_traced):
    import tensorflow as tf

    w, v, shift = tf.Variable(W, name="w"), tf.Variable(V), tf.Variable(0.0, name="shift")
    with tf.name_scope("own"):
        scoped = tf.Variable(1.0, name="scale")

    def function(x):
        left, right = x @ w, x @ v * scoped  # Both are read before the first tap.
        return tf.reduce_sum(ll.tap("left", left) * ll.tap("right", right) + shift)

    def train_step(x):
        with tf.GradientTape() as tape:
            loss = function(x)
        tape.gradient(loss, [w, v, shift, scoped])

    wrap = tf.function if is_traced else lambda one: one
    total = np.sum((X @ W) * (X @ V))
    expected = {"w": AT_W, "right/Variable": AT_V, "shift": 6, "own/scale": total}
    assert_gradients(ll.probe(wrap(function), X).weight_gradients, expected)
    with ll.watch(wrap(train_step), tmp_path, strict=True) as step:
        step(tf.constant(X))
    run = ll.read(tmp_path)
    assert run.names("weight") == list(expected)
    owned = [[weight.name for weight in run.layer(tap).weights] for tap in ("left", "right")]
    assert owned == [["w"], ["right/Variable"]]
    for name, one in expected.items():
        assert_stats(run, name, "weight_gradient", 0, np.asarray(one))


def test_a_function_of_keras_layers_leaves_them_as_they_were():
    norm, drop = (
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dropout(0.5, name="drop"),
    )
    drop(norm(X))
    before = [one.numpy() for one in (*norm.variables, *drop.variables)]
    seen = ll.probe(lambda x: drop(norm(x, training=True), training=True) ** 2, X)
    np.testing.assert_equal([one.numpy() for one in (*norm.variables, *drop.variables)], before)
    dropped = as_numpy(drop(norm(X, training=True), training=True)).astype(np.float32)
    np.testing.assert_allclose(seen.outputs, dropped**2, 1e-5)
    if keras.backend.backend() == "tensorflow":
        np.testing.assert_array_equal(seen.activations["drop"], dropped)
        np.testing.assert_allclose(seen.weight_gradients["norm/beta"], 4 * dropped.sum(0), 1e-5)


def test_layers_that_a_function_builds_are_left_as_built():
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])
    seen = ll.probe(lambda x: model(x, training=True) ** 3, X)
    assert model.layers[1].moving_mean.numpy().tolist() == [0, 0, 0]
    np.testing.assert_allclose(seen.outputs, as_numpy(model(X, training=True)) ** 3, 1e-5)


def test_a_function_draws_new_noise_from_numpy_each_time():
    def noisy(x):
        return keras.ops.square(x + np.random.random())

    assert ll.probe(noisy, 1.0).target != ll.probe(noisy, 1.0).target


@only_on("torch")
def test_parameters_and_modules_of_a_pytorch_function():
    import torch

    w, x = torch.tensor(W, requires_grad=True), torch.tensor(X)
    block = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    block[0].weight.data, norm = torch.tensor(V.T), torch.nn.BatchNorm1d(2)

    def function(x):
        norm(x)
        left = ll.tap("left", x.mul_(1) @ w)
        return left.mul_(block(x))

    seen = ll.probe(function, x)
    assert_gradients(seen.weight_gradients, {"w": AT_W, "0/weight": AT_V.T})
    assert_gradients(seen.activations, {"left": X @ W})
    assert_gradients(seen.activation_gradients, {"left": X @ V})
    assert (w.grad, x.requires_grad, norm.running_mean.tolist()) == (None, False, [0, 0])
    assert ll.probe(torch.sin, torch.zeros(())).input_gradients == {"x": 1}


@only_on("jax")
def test_a_jitted_function_has_its_taps_even_once_it_is_compiled():
    import jax

    @jax.jit
    def function(params, x):
        return ll.tap("left", x @ params["w"]) * jax.vmap(lambda one: one @ params["v"])(x)

    function(params := {"w": W, "v": V}, X)
    seen = ll.probe(function, (params, X))
    at_x = (X @ V) @ W.T + (X @ W) @ V.T
    assert_gradients(seen.input_gradients, {"params:w": AT_W, "params:v": AT_V, "x": at_x})
    assert_gradients(seen.activation_gradients, {"left": X @ V})
    with pytest.warns(ll.LayerLensWarning, match="leaves out the taps row: they lie within vmap"):
        assert ll.probe(jax.vmap(lambda row: ll.tap("row", row)), X).activations == {}


def test_an_argument_that_the_result_does_not_depend_on_has_no_gradient():
    def function(x, unused, stopped):
        return 3 * x + keras.ops.stop_gradient(stopped)

    found = ll.probe(function, dict.fromkeys(("x", "unused", "stopped"), np.ones(2, "float32")))
    assert {name: one.tolist() for name, one in found.input_gradients.items()} == {"x": [3, 3]}
