"""A `train_step` on JAX may come by its gradients in many ways."""

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tests.conformance import test_nan_watch as nans
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    BATCH,
    ROUNDING,
    Case,
    X,
    Y,
    assert_same_weights,
    assert_stats,
    both_loss_scales,
    check_weight_gradients,
    lens,
    mlp,
    past_the_input,
    why,
)
from tests.conformance.own_steps import Stepping
from tests.conformance.test_executions import case_of, losses_by_hand, one_by_one, train_both

pytestmark = pytest.mark.skipif(BACKEND != "jax", reason="It is about JAX.")
if BACKEND == "jax":
    import jax
    from jax import value_and_grad, vjp


def stepping(way, make=mlp):
    """`way` takes a loss function and its arguments, and gives the loss and the gradients."""

    class Own(keras.Model):
        def train_step(self, state, data):
            def loss_of(trained, x, y):
                loss = ((self.stateless_call(trained, others, x)[0] - y) ** 2).mean()
                with keras.StatelessScope(zip(self.optimizer.variables, slots, strict=True)):
                    return self.optimizer.scale_loss(loss)

            trained, others, slots, (total, count) = state
            loss, gradients = way(loss_of, trained, *data[:2])
            trained, slots = self.optimizer.stateless_apply(slots, gradients, trained)
            return {}, (trained, others, slots, [total + loss, count + 1])

    def made():
        model = make()
        return Own(model.inputs[0], model.outputs[0])

    return made


def pulled_back(vjp, function, weights, *data):
    loss, back = vjp(lambda own: function(own, *data), weights)
    return loss, back(1.0)[0]


def mean_of(parts):
    return jax.tree.map(lambda one: one.mean(0), parts)


def in_halves(function, weights, x, y):
    halves = x.reshape(2, -1, 4), y.reshape(2, -1, 2)
    return mean_of(jax.lax.map(lambda own: jax.value_and_grad(function)(weights, *own), halves))


def by_example(function, weights, x, y):
    each = jax.vmap(jax.value_and_grad(function), (None, 0, 0))
    return mean_of(each(weights, x[:, None], y[:, None]))


SEEN = {
    "imported by name": lambda function, *args: value_and_grad(function)(*args),
    "vjp": lambda *args: pulled_back(jax.vjp, *args),
    "checkpoint": lambda function, *args: jax.value_and_grad(jax.checkpoint(function))(*args),
}
HIDDEN = {
    "loop": in_halves,
    "vmap": by_example,
    "jit around": lambda function, *args: jax.jit(jax.value_and_grad(function))(*args),
    "jit within": lambda function, *args: jax.value_and_grad(jax.jit(function))(*args),
    "vjp by name": lambda *args: pulled_back(vjp, *args),
}


@pytest.mark.parametrize("way", SEEN.values(), ids=SEEN)
def test_everything_is_logged(tmp_path, way):
    Case(stepping(way), past_the_input).check(tmp_path)


@pytest.mark.parametrize("way", HIDDEN.values(), ids=HIDDEN)
def test_of_a_hidden_pass_the_gradients_and_the_loss_are_logged(tmp_path, way):
    run, loss = check_weight_gradients(tmp_path, stepping(way))
    steps, losses = run.curve("loss")
    assert steps.tolist() == list(range(8))
    assert losses[2] == pytest.approx(loss, 1e-5)
    assert "inside a loop" in why(run, "hidden", "activation")
    assert run.problems == []
    assert "no_gradient" not in [one.rule for one in ll.diagnose(run)]


def test_a_hidden_pass_within_an_execution_has_its_own_loss(tmp_path):
    case = case_of(12, 4, make=stepping(in_halves))
    losses = train_both(case, tmp_path).curve("loss")[1]
    np.testing.assert_allclose(losses, losses_by_hand(case, one_by_one(case)[1]), 1e-4)


def test_keras_own_loop_takes_over_if_ours_cannot_be_traced(tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerlens.backends.jax.executions._Numbers", None)
    case = case_of(12, 4)
    with pytest.warns(ll.LayerLensWarning, match="not callable"):
        logged = case.train(ll.LayerLens(tmp_path, every=100))
    assert_same_weights(logged.get_weights(), case.train().get_weights(), ROUNDING)
    each = losses_by_hand(case, one_by_one(case)[1])
    wanted = [*each[:4], np.mean(each[4:8]), np.mean(each[8:])]
    np.testing.assert_allclose(ll.read(tmp_path).curve("loss")[1], wanted, 1e-4)


@both_loss_scales
def test_hidden_gradients_are_unscaled(tmp_path, optimizer):
    check_weight_gradients(tmp_path, stepping(in_halves), optimizer=optimizer)


def test_gradients_at_the_inputs_in_rare_forms(tmp_path):
    class Own(Stepping):
        def step(self, x, y):
            x += jax.grad(lambda factor, x: self(factor * x).sum(), -1)(0.1, x)
            outputs, back = jax.vjp(self, x)
            x += jax.jit(lambda back, outputs: back(outputs)[0])(back, outputs)
            x *= jax.grad(lambda z: z * z / 4, holomorphic=True)(1 + 0j).real
            self.apply(self.gradients(lambda: self.error(x, y)))

    case = Case(Own, x=X[:12], y=Y[:12])
    plain = case.train()
    assert_same_weights(case.train(lens(tmp_path)).get_weights(), plain.get_weights(), ROUNDING)
    assert ll.read(tmp_path).names("activation_gradient") == ["hidden#3", "out#3"]


def test_a_pull_back_from_the_predictions(tmp_path):
    class Own(keras.Sequential):
        def train_step(self, state, data):
            (trained, others, slots, metrics), (x, y) = state, data[:2]
            predicted, back = jax.vjp(lambda own: self.stateless_call(own, others, x)[0], trained)
            (gradients,) = back(2 * (predicted - y) / y.size)
            trained, slots = self.optimizer.stateless_apply(slots, gradients, trained)
            return {}, (trained, others, slots, metrics)

    Case(lambda: Own([keras.Input((4,)), *mlp().layers])).train(lens(tmp_path, examples=BATCH))
    run = ll.read(tmp_path)
    by_hand = 2 * (run.tensor("out", "activation", 0) - Y[:BATCH]) / Y[:BATCH].size
    assert_stats(run, "out", "activation_gradient", 0, by_hand)
    assert_stats(run, "out/bias", "weight_gradient", 0, np.sum(by_hand, 0))
    assert "loss" not in run.curves


@pytest.mark.parametrize("trap", [nans.forward_trap, nans.backward_trap])
def test_a_nan_in_a_hidden_pass_gets_its_step_and_no_layer(tmp_path, trap):
    origin = nans.origin_of(tmp_path, stepping(in_halves, nans.trapped(trap)), drift=1e-5)
    assert nans.place(origin) == ("unknown", None)
    assert "at step 13; its origin is unknown" in ll.diagnose(tmp_path)[0].message


def test_a_weight_that_the_step_takes_for_a_constant(tmp_path, force):
    class Forgetful(keras.Sequential):
        def call(self, x):
            return super().call(x) + self.first_bias.sum()

    def make():
        model = Forgetful([keras.Input((4,)), *mlp().layers])
        vars(model)["first_bias"] = model.layers[0].bias.value
        return model

    case = Case(make, x=X[:24], y=Y[:24])
    plain = case.train()
    force()
    assert_same_weights(case.train(lens(tmp_path)).get_weights(), plain.get_weights(), ROUNDING)
    assert ll.read(tmp_path).steps == [0, 2, 4, 6]


def test_a_loop_around_train_on_batch_under_a_distribution(tmp_path):
    """Keras lays out the step's results by the variables that exist when it makes the step."""
    with keras.distribution.DataParallel().scope():
        model = mlp()
        model.compile("adam", "mse")
        callbacks = keras.callbacks.CallbackList([ll.LayerLens(tmp_path)], model=model)
        with pytest.warns(ll.LayerLensWarning, match="must have run once before"):
            callbacks.on_train_begin()
        model.train_on_batch(X, Y)
        callbacks.on_train_begin()
        callbacks.on_train_batch_begin(0)
        model.reset_metrics()
        loss = model.train_on_batch(X, Y)
        callbacks.on_train_end()
    assert ll.read(tmp_path).metrics(1)["loss"] == pytest.approx(loss)
