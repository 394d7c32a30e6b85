"""`watch` finds the weights among the arguments and results of any jitted step."""

import functools
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance import own_loops
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    ROUNDING,
    SPIKE,
    Case,
    X,
    Y,
    assert_same_weights,
    assert_stats,
    fresh,
    mlp,
    spiked,
)
from tests.conformance.own_loops import check, watched

pytestmark = pytest.mark.skipif(BACKEND != "jax", reason="It is about JAX.")
if BACKEND == "jax":
    import jax
    import jax.numpy as jnp

NAMES = ["hidden/kernel", "hidden/bias", "out/kernel", "out/bias"]


def values_of(model):
    return [jnp.copy(one.value) for one in model.trainable_variables]


def loss_of(model, weights, x, y):
    return jnp.mean((model.stateless_call(weights, [], x)[0] - y) ** 2)


def descent(model, weights, x, y):
    gradients = jax.grad(functools.partial(loss_of, model))(weights, x, y)
    return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]


def assert_updates(run, step, before, after):
    for name, old, new in zip(NAMES, before, after, strict=True):
        assert_stats(run, name, "weight", step, old)
        assert_stats(run, name, "update", step, np.asarray(new) - np.asarray(old))


def test_lookalikes_of_the_weights_are_told_from_them(tmp_path):
    """Averages, momenta, gradients and the old weights all have their shapes, and come first."""
    model = fresh(mlp)

    def train_step(state, batch, rate):
        def loss(weights):
            teacher = model.stateless_call(state["average"], [], batch["x"])[0]
            decay = sum(jnp.sum(one**2) for one in weights)
            return loss_of(model, weights, batch["x"], batch["y"] + 0.1 * teacher) + 0.01 * decay

        key, used = jax.random.split(state["key"])
        gradients = jax.grad(loss)(state["weights"])
        momenta = jax.tree.map(lambda m, g: 0.9 * m + g, state["momenta"], gradients)
        weights = jax.lax.cond(
            jax.random.uniform(used) < 2,
            lambda: jax.tree.map(lambda w, m: 0.99 * w - rate * m, state["weights"], momenta),
            lambda: state["weights"],
        )
        average = jax.tree.map(lambda a, w: a + 0.5 * (w - a), state["average"], weights)
        new = {"average": average, "key": key, "momenta": momenta, "weights": weights}
        return (gradients, state["weights"]), new | {"count": state["count"] + 1}

    def train(log_dir):
        state = {name: values_of(model) for name in ("average", "momenta", "weights")}
        states = [state | {"key": jax.random.key(0), "count": 0}]
        with watched(jax.jit(train_step), log_dir, model=model) as step:
            for _ in range(4):
                states.append(step(states[-1], {"x": X, "y": Y}, rate=0.1)[1])
        return states

    plain, states = train(None), train(tmp_path)
    for name in ("average", "momenta", "weights", "count"):
        assert_same_weights(*(jax.tree.leaves(one[-1][name]) for one in (plain, states)), ROUNDING)
    run = ll.read(tmp_path)
    assert_updates(run, 2, states[2]["weights"], states[3]["weights"])
    assert run.names("weight_gradient") == NAMES


@pytest.mark.parametrize("is_on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
def test_only_what_the_step_donates_is_used_up(tmp_path, force, is_on_device, donated):
    if is_on_device:
        force()
    model = fresh(mlp)

    @functools.partial(jax.jit, donate_argnums=donated)
    def train_step(first, second):
        weights = descent(model, first + second, X, Y)
        return weights[:2], weights[2:]

    values = values_of(model)
    states, copies = [(values[:2], values[2:])], [list(map(np.array, values))]
    with watched(train_step, tmp_path, model=model) as step:
        for _ in range(4):
            states.append(step(*states[-1]))
            copies.append(list(map(np.array, jax.tree.leaves(jax.tree.map(jnp.copy, states[-1])))))
    assert not any(one.is_deleted() for _, second in states for one in second)
    assert states[1][0][0].is_deleted() == (donated == 0)
    assert_updates(ll.read(tmp_path), 2, copies[2], copies[3])


def test_a_spike_is_replayed_from_donated_state(tmp_path):
    case = spiked(mlp)
    run = check(case, tmp_path, step=SPIKE, every=100, jit={"donate_argnums": 0})
    assert run.steps[:5] == [0, *range(SPIKE - 3, SPIKE + 1)]


def test_static_arguments_choose_between_two_models(tmp_path):
    models = [
        keras.Sequential([keras.Input((4,)), layers.Dense(2, name="out")], name=n) for n in "ab"
    ]

    class Trainer:
        @functools.partial(jax.jit, static_argnums=0, static_argnames="turn")
        def step(self, weights, x, y, turn):
            new = descent(models[turn], weights[turn], x, y)
            return [new if at == turn else one for at, one in enumerate(weights)]

    states = [list(map(values_of, models))]
    with watched(functools.partial(Trainer().step, x=X, y=Y), tmp_path, every=1) as step:
        for at in range(5):
            states.append(step(states[-1], turn=at % 2))
    run = ll.read(tmp_path)
    for at in range(1, 5):
        for which, name in enumerate("ab"):
            old, new = (np.asarray(states[own][which][0]) for own in (at, at + 1))
            assert_stats(run, f"{name}/out/kernel", "weight", at, old)
            assert_stats(run, f"{name}/out/kernel", "update", at, new - old)


def test_weights_that_the_step_only_reads(tmp_path):
    model = fresh(mlp)
    model.layers[0].trainable = False

    @jax.jit
    def train_step(head, base):
        def loss(head):
            return jnp.mean(model.stateless_call(head, base, X)[0] ** 2)

        return jax.tree.map(lambda w, g: w - 0.1 * g, head, jax.grad(loss)(head))

    heads, base = [values_of(model)], [2 * one.value + 1 for one in model.non_trainable_variables]
    with watched(train_step, tmp_path, model=model) as step:
        for _ in range(3):
            heads.append(step(heads[-1], base))
    assert_updates(ll.read(tmp_path), 2, base + heads[2], base + heads[3])


def only_gradients(model):
    return jax.jit(jax.grad(functools.partial(loss_of, model)))


def without_the_model(model):
    return jax.jit(lambda weights, x, y: [one / 2 for one in weights])


def around_jit(model):
    inner = jax.jit(functools.partial(descent, model))
    return functools.wraps(inner)(lambda *args: inner(*args))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (only_gradients, "does not return the new weights"),
        (without_the_model, "reaches a Keras model as its weights"),
        (around_jit, "the function that jax.jit gave"),
    ],
)
def test_a_step_that_cannot_be_followed_still_trains(tmp_path, make, cause):
    model = fresh(mlp)
    plain, arguments = make(model), (values_of(model), X, Y)
    with ll.watch(plain, tmp_path, model) as step, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_weights(step(*arguments), plain(*arguments))
    assert [cause in str(one.message) for one in caught] == [True]


def test_a_call_within_a_trace_is_left_alone(tmp_path):
    model = fresh(mlp)
    plain, arguments = jax.jit(functools.partial(descent, model)), (values_of(model), X, Y)
    with ll.watch(plain, tmp_path, model) as step, pytest.warns(match="outer function"):
        assert_same_weights(jax.jit(step)(*arguments), plain(*arguments))


def test_state_that_the_model_replaces_whole(tmp_path):
    class Latest(layers.Layer):
        def build(self, shape):
            self.mean = self.add_weight((shape[-1],), "zeros", trainable=False, name="mean")

        def call(self, x):
            self.mean.assign(x.mean(0))
            return x

    def make():
        return keras.Sequential([keras.Input((4,)), layers.Dense(2), Latest(name="latest")])

    _, history = own_loops.train(Case(make), tmp_path)
    assert_stats(ll.read(tmp_path), "latest/mean", "update", 2, history[3][2] - history[2][2])


def test_a_loop_over_small_batches_within_the_step(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(name="norm")])

    @jax.jit
    def train_step(weights, others):
        def loss(weights, others, x):
            outputs, others = model.stateless_call(weights, others, x, training=True)
            return jnp.mean((outputs - 1) ** 2), others

        def half(others, x):
            return jax.grad(loss, has_aux=True)(weights, others, x)[::-1]

        others, gradients = jax.lax.scan(half, others, X[:26].reshape(2, 13, 4))
        return [w - g.mean(0) for w, g in zip(weights, gradients, strict=True)], others

    states = [(values_of(model), [one.value for one in model.non_trainable_variables])]
    with watched(train_step, tmp_path, model=model) as step:
        for _ in range(3):
            states.append(step(*states[-1]))
    update = states[3][1][0] - states[2][1][0]
    assert_stats(ll.read(tmp_path), "norm/moving_mean", "update", 2, update)


def test_a_loader_that_fills_the_same_array_again(tmp_path):
    model, batch = fresh(mlp), X.copy()
    weights = values_of(model)
    with watched(jax.jit(functools.partial(descent, model)), tmp_path, every=100) as step:
        for at in range(9):
            batch[:] = X + at / 10
            batch[3, 0] = np.nan if at == 7 else 0
            weights = jax.block_until_ready(step(weights, batch, Y))
    assert "(example 3 of the batch), step 7." in ll.diagnose(tmp_path)[0].message
    assert ll.read(tmp_path).steps == [0, 7]
