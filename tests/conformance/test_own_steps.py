"""A `train_step` may go back several times, change weights in between, and call further layers."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerlens as ll
from tests.conformance import test_nan_watch as nans
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    ROUNDING,
    SPIKE,
    Case,
    X,
    Y,
    assert_same_weights,
    assert_stats,
    lens,
    spiked,
)
from tests.conformance.own_steps import Stepping

WEIGHTS = "hidden/kernel", "hidden/bias", "out/kernel", "out/bias"
pytestmark = pytest.mark.slow


class Twice(Stepping):
    """As for a critic, which is trained more often than its generator."""

    def step(self, x, y):
        for _ in range(2):
            self.apply(self.gradients(lambda: self.error(x, y)))


class Halves(Stepping):
    def step(self, x, y):
        halves = [self.gradients(lambda k=k: self.error(x[k::2], y[k::2])) for k in range(2)]
        self.apply([one + other for one, other in zip(*halves, strict=True)])


class Clipped(Stepping):
    def step(self, x, y):
        for weight in self.trainable_weights:
            weight.assign(ops.clip(weight, -0.7, 0.7))
        self.apply(self.gradients(lambda: self.error(x, y)))


class Adversarial(Stepping):
    def step(self, x, y):
        direction = self.direction(self.gradient_at(x, lambda x: self.error(x, y)), x)
        self.apply(self.gradients(lambda: self.error(x + 0.1 * direction, y)))

    def direction(self, gradient, x):
        return ops.sign(gradient)


@pytest.mark.parametrize(
    ("make", "losses", "calls"),
    [(Twice, 2, 2), (Halves, 2, 2), (Clipped, 1, 1), (Adversarial, 1, 2)],
)
def test_each_pass_that_trains_has_its_own_gradients(tmp_path, make, losses, calls):
    options = {"x": X[:12], "y": Y[:12], "fit": {"epochs": 1}}
    plain = Case(make, compile={"run_eagerly": True}, **options).train()
    logged = Case(make, **options).train(lens(tmp_path, every=1))
    assert_same_weights(logged.get_weights(), plain.get_weights(), 2e-6)
    run = ll.read(tmp_path)
    assert len(run.names("activation")) == 2 * calls
    assert len(run.names("weight_gradient")) == 4 * losses
    assert [one for one in run.curves if "loss" in one] == ["loss", "loss_1"][:losses]
    for suffix, gradients in zip(("", "#2"), plain.taken[losses:], strict=False):
        for name, gradient in zip(WEIGHTS, gradients, strict=True):
            assert_stats(run, name + suffix, "weight_gradient", 1, gradient)


@pytest.mark.parametrize("share", [1, 0.25])
@pytest.mark.parametrize("can_learn", [True, False])
def test_passes_over_the_same_weights_are_judged_by_the_first(tmp_path, can_learn, share):
    class Parts(Stepping):
        def step(self, x, y):
            def error(k):
                return share * keras.losses.MeanSquaredError()(y[k::2], self(x[k::2]))

            halves = [self.gradients(lambda k=k: error(k)) for k in range(2)]
            self.apply([(one + other) / share for one, other in zip(*halves, strict=True)])

    x, noise = np.random.default_rng(0).normal(size=(2, 256 * 64, 4)).astype("float32")
    y = (x if can_learn else noise)[:, :2] / 2
    Case(Parts, x=x, y=y, fit={"batch_size": 64, "epochs": 1}).train(lens(tmp_path, every=50))
    faults = [one.rule for one in ll.diagnose(tmp_path) if one.severity != "note"]
    assert faults == ([] if can_learn else ["no_progress"])


def test_a_nan_that_the_step_puts_into_the_input(tmp_path):
    class Dividing(Adversarial):
        def direction(self, gradient, x):
            return gradient * x[:, :1] / x[:, :1]

    origin = nans.origin_of(tmp_path, Dividing, drift=ROUNDING)
    assert (origin.stage, origin.first_step, origin.examples) == ("input", nans.STEP, (2,))
    found = ll.diagnose(tmp_path)[0]
    assert "first appeared in the ops that make the input" in found.message
    assert "The batch was finite" in found.advice


def test_the_rate_is_that_of_the_optimizer_that_trains(tmp_path):
    class Own(Clipped):
        def __init__(self):
            super().__init__()
            vars(self)["trainer"] = keras.optimizers.SGD(0.25)
            self.trainer.build(self.trainable_weights)

    Case(Own, x=X[:12], y=Y[:12]).train(lens(tmp_path))
    steps, rates = ll.read(tmp_path).curve("learning_rate")
    assert (steps.tolist(), rates.tolist()) == ([0, 1, 2, 3], [0.25] * 4)


def judged(is_averaged=False):
    """The loss goes through a network that the model does not hold."""
    judge = keras.Sequential([keras.Input((2,)), layers.Dense(2, name="dense")], name="judge")
    judge.trainable = False

    class Judged(Stepping):
        def step(self, x, y):
            self.apply(self.gradients(lambda: ops.mean((judge(self(x)) - y) ** 2)))
            if is_averaged:
                judge.weights[1].assign(0.9 * judge.weights[1] + 0.1 * self.out.bias)

    vars(model := Judged())["judge"] = judge
    return model


def test_a_network_outside_the_model_has_its_weights_logged(tmp_path):
    model = Case(judged, x=X[:12], y=Y[:12]).train(lens(tmp_path))
    assert_stats(ll.read(tmp_path), "judge/dense/kernel", "weight", 0, model.judge.weights[0])


@pytest.mark.skipif(BACKEND == "jax", reason="Its steps cannot change such a network.")
def test_a_replay_leaves_a_network_outside_the_model(tmp_path):
    case = spiked(lambda: judged(is_averaged=True), optimizer=keras.optimizers.SGD)
    logged, plain = case.train(lens(tmp_path, every=100)), case.train()
    assert_same_weights(*(one.get_weights() + one.judge.get_weights() for one in (logged, plain)))
    assert SPIKE in ll.read(tmp_path).steps


@pytest.mark.skipif(BACKEND != "torch", reason="Only there a replay runs the step's own code.")
def test_a_replay_leaves_an_average_that_no_step_calls(tmp_path):
    def make():
        average = keras.Variable(np.zeros(2, "float32"))

        class Averaged(Stepping):
            def step(self, x, y):
                self.apply(self.gradients(lambda: self.error(x, y)))
                average.assign(0.9 * average + 0.1 * self.out.bias)

        vars(model := Averaged())["average"] = average
        return model

    case = spiked(make, optimizer=keras.optimizers.SGD)
    logged, plain = case.train(lens(tmp_path, every=100)), case.train()
    assert_same_weights([logged.average.numpy()], [plain.average.numpy()])
    assert SPIKE in ll.read(tmp_path).steps


def test_a_metric_that_the_first_step_builds(tmp_path):
    class Scored(keras.Model):
        def __init__(self):
            super().__init__()
            self.out, self.score = layers.Dense(2), keras.metrics.R2Score()

        def call(self, x):
            return self.out(x)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.score.update_state(y, y_pred)
            return super().compute_metrics(x, y, y_pred, sample_weight)

    case = spiked(Scored, optimizer=keras.optimizers.SGD)
    logged, plain = case.train(lens(tmp_path, every=100)), case.train()
    scores = [one.history.history["r2_score"] for one in (logged, plain)]
    np.testing.assert_allclose(*scores, rtol=0, atol=ROUNDING)
    run = ll.read(tmp_path)
    assert SPIKE in run.steps
    assert run.curve("loss")[1].mean() == pytest.approx(plain.history.history["loss"][0], 1e-5)


def test_a_loss_weight_that_a_callback_sets_before_each_step(tmp_path):
    class Weighted(Stepping):
        def build(self, _):
            self.beta = self.add_weight(shape=(), initializer="ones", trainable=False)

        def step(self, x, y):
            self.apply(self.gradients(lambda: self.beta * self.error(x, y)))

    class Annealing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if BACKEND == "jax":
                self.model.jax_state_sync()
            self.model.beta.assign(1 - batch / 100)

    case = spiked(Weighted, optimizer=keras.optimizers.SGD)
    logged = case.train(lens(tmp_path, every=100), Annealing())
    assert_same_weights(logged.get_weights(), case.train(Annealing()).get_weights(), ROUNDING)
    assert SPIKE in ll.read(tmp_path).steps
