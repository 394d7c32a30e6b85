"""`watch`, `tap` and `probe`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerlens as ll
from tests.conformance.oracle import (
    BATCH,
    Case,
    assert_same_weights,
    assert_stats,
    normal,
)

WRAPPERS = {
    "eager": lambda step: step,
    "function": tf.function,
    "function_within": lambda step: (lambda inner: lambda *args: inner(*args))(tf.function(step)),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def own_loop(case, wrap, log_dir=None, **options):
    model = case.model()

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    def loop(step):
        history = []
        for at in range(0, 27, BATCH):
            before = model.get_weights()
            history.append((before, float(step(case.x[at : at + BATCH], case.y[at : at + BATCH]))))
        return model, history

    if log_dir is None:
        return loop(wrap(train_step))
    options = {"model": model, "every": 2, "strict": True, **options}
    with ll.watch(wrap(train_step), log_dir, **options) as step:
        return loop(step)


@wrappers
def test_a_hand_written_loop(tmp_path, wrap):
    case = Case()
    plain, history = own_loop(case, wrap)
    watched, watched_history = own_loop(case, wrap, tmp_path)
    assert_same_weights(watched.get_weights(), plain.get_weights())
    assert [loss for _, loss in watched_history] == [loss for _, loss in history]
    run = ll.read(tmp_path)
    assert run.steps == [0, 2, 4]
    case.check_step(run, 2, plain, history[2][0], history[3][0])
    assert run.graph().edges[1:] == [("hidden", "out"), ("out", "loss")]


def test_without_a_model_the_outermost_keeps_its_name(tmp_path):
    own_loop(Case(), tf.function, tmp_path, model=None)
    run = ll.read(tmp_path)
    assert run.names("activation") == ["sequential/hidden", "sequential/out", "sequential"]
    assert run.names("weight")[0] == "sequential/hidden/kernel"


@wrappers
def test_a_network_of_matmuls(tmp_path, wrap):
    x = np.linspace(-1, 1, 30, dtype="float32")[:, None]

    def train(watch):
        variables = []
        for name, shape in (("layer1", (1, 10)), ("layer2", (10, 1))):
            with tf.name_scope(name):
                variables.append(tf.Variable(normal(*shape), name="weights"))
                variables.append(tf.Variable(np.full(shape[1], 0.1, "float32"), name="biases"))
        w1, b1, w2, b2 = variables

        def train_step(x, y):
            with tf.GradientTape() as tape:
                hidden = ll.tap("layer1", tf.nn.relu(x @ w1 + b1))
                loss = tf.reduce_mean((ll.tap("layer2", hidden @ w2 + b2) - y) ** 2)
            for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
                variable.assign_sub(0.05 * gradient)
            return loss

        step = watch(wrap(train_step))
        for _ in range(6):
            step(tf.constant(x), tf.constant(x**2 - 0.5))
        getattr(step, "close", lambda: None)()
        return [variable.numpy() for variable in variables]

    watched = train(lambda step: ll.watch(step, tmp_path, every=2, strict=True))
    assert_same_weights(watched, train(lambda step: step))
    run = ll.read(tmp_path)
    names = ["layer1/weights", "layer1/biases", "layer2/weights", "layer2/biases"]
    assert run.names("weight") == names
    w1, b1, w2, b2 = (run.tensor(name, "weight", 4) for name in names)
    hidden = np.maximum(x @ w1 + b1, 0)
    at_output = 2 * (hidden @ w2 + b2 - (x**2 - 0.5)) / 30
    assert_stats(run, "layer1", "activation", 4, hidden)
    assert_stats(run, "layer1", "activation_gradient", 4, at_output @ w2.T)
    assert_stats(run, "layer2/weights", "weight_gradient", 4, hidden.T @ at_output)
    assert run.graph().edges[1:] == [("layer1", "layer2"), ("layer2", "loss")]
    assert [weight.name for weight in run.layer("layer1").weights] == names[:2]


def test_a_tap_outside_a_watched_step_does_nothing():
    tensor = tf.ones(2)
    assert ll.tap("a", tensor) is tensor
    ops = [
        [op.type for op in tf.function(body).get_concrete_function(tensor).graph.get_operations()]
        for body in (lambda x: ll.tap("a", x * 2), lambda x: x * 2)
    ]
    assert ops[0] == ops[1]


@wrappers
def test_known_answers(tmp_path, wrap):
    x, a, b, w = (tf.Variable(v, name=n) for n, v in zip("xabw", (2.0, 1.0, 1.0, 3.0), strict=True))
    optimizer = keras.optimizers.SGD(0.1)

    def train_step():
        with tf.GradientTape(persistent=True) as tape:
            square = ll.tap("square", x**2 + 2 * x + 4)
            product = a + 2 * 5 * a * b
            loss = 5 * w
        tape.gradient(square, x), tape.gradient(product, {"a": a, "b": b})
        optimizer.apply([tape.gradient(loss, w)], [w])

    with ll.watch(wrap(train_step), tmp_path, strict=True) as step:
        for _ in range(5):
            step()
    run = ll.read(tmp_path)
    assert run.stats("square", "activation", 0).mean == 12
    assert [run.stats(name, "weight_gradient", 0).mean for name in "xab"] == [6, 11, 10]
    assert [run.stats("w", "weight", step).mean for step in run.steps] == [3, 2.5, 2, 1.5, 1]
    assert [run.stats("w", "update", step).mean for step in run.steps] == [-0.5] * 5


@wrappers
def test_a_gradient_penalty_is_not_taken_for_the_loss(tmp_path, wrap):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False, name="d")])

    def train_step(x):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = model(x)
            loss = 3 * tf.reduce_sum(score) + tf.reduce_sum(inner.gradient(score, x)[0] ** 2)
        return tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")

    with ll.watch(wrap(train_step), tmp_path, model, strict=True) as step:
        (returned,) = step(tf.ones((2, 4)))
    run, by_hand = ll.read(tmp_path), 6 + 2 * model.get_weights()[0]
    np.testing.assert_allclose(returned, by_hand, 1e-6)
    assert_stats(run, "d", "activation_gradient", 0, np.full(2, 3.0))
    assert_stats(run, "d/kernel", "weight_gradient", 0, by_hand)


def test_a_restored_optimizer_sets_the_count(tmp_path):
    def restored():
        optimizer = keras.optimizers.SGD()
        optimizer.iterations.assign(41)
        return optimizer

    own_loop(Case(optimizer=restored), tf.function, tmp_path, model=None)
    assert ll.read(tmp_path).steps == [42, 44]


def test_watch_refuses_what_it_cannot_do(tmp_path):
    with pytest.raises(ValueError, match="steps in an epoch"):
        ll.watch(print, tmp_path, every="epoch")
    with pytest.raises(TypeError, match="must be callable"):
        ll.watch(None, tmp_path)
    with (
        ll.watch(lambda x: x + 1, tmp_path) as step,
        pytest.warns(ll.LayerLensWarning, match="outer"),
    ):
        assert tf.function(step, autograph=False)(tf.constant(1)) == 2


def test_variables_that_are_passed_to_the_step(tmp_path):
    @tf.function
    def train_step(w):
        with tf.GradientTape() as tape:
            loss = w * w
        w.assign_sub(0.25 * tape.gradient(loss, w))

    with ll.watch(train_step, tmp_path, strict=True) as step:
        for variable in (tf.Variable(2.0, name="a"), tf.Variable(6.0, name="b")):
            step(variable)
    run = ll.read(tmp_path)
    assert [run.stats(name, "update", step).mean for step, name in enumerate("ab")] == [-1, -3]


def test_a_step_of_tensorflow_beside_keras_on_another_back_end(tmp_path, monkeypatch):
    w = tf.Variable(2.0, name="w")

    def train_step():
        with tf.GradientTape() as tape:
            loss = w * w
        w.assign_sub(0.25 * tape.gradient(loss, w))

    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with ll.watch(train_step, tmp_path, strict=True) as step:
        step()
    assert ll.read(tmp_path).stats("w", "update", 0).mean == -1
