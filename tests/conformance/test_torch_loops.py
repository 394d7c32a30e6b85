"""`watch` around PyTorch's usual loop, and `torch.compile` within any step."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance import own_loops
from tests.conformance import test_nan_watch as nans
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    Case,
    X,
    Y,
    assert_same_weights,
    assert_stats,
    fresh,
    lens,
    mlp,
    why,
)
from tests.conformance.own_loops import watched

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch.")
if BACKEND == "torch":
    import torch


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.hidden, self.out = layers.Dense(5, "tanh", name="hidden"), layers.Dense(2, name="out")

    def call(self, x):
        return self.out(self.hidden(x))


def test_a_model_that_the_first_step_builds(tmp_path):
    _, history = own_loops.train(Case(Unbuilt), tmp_path)
    run = ll.read(tmp_path)
    first = run.tensor("hidden/kernel", "weight", 0)
    assert_stats(run, "hidden/kernel", "update", 0, history[1][0] - first)
    assert run.stats("hidden/kernel", "update", 0).norm
    assert len(run.names("weight_gradient")) == 4


def test_an_optimizer_a_schedule_and_a_loss_of_pytorch(tmp_path):
    def train(log_dir):
        model, gradients = fresh(mlp), []
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def train_step(x, y):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            gradients.append(model.layers[0].kernel.value.grad.clone())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            schedule.step()

        with watched(train_step, log_dir, model=model) as step:
            for _ in range(4):
                step(torch.tensor(X), torch.tensor(Y))
        return model.get_weights(), gradients

    weights, gradients = train(None)
    assert_same_weights(train(tmp_path)[0], weights)
    run = ll.read(tmp_path)
    assert_stats(run, "hidden/kernel", "weight_gradient", 2, gradients[2])
    assert_stats(run, "target", "target", 2, Y)
    np.testing.assert_allclose(run.curve("learning_rate")[1], [0.1, 0.1, 0.05, 0.05])


@pytest.mark.parametrize("in_fit", [True, False])
def test_a_step_that_skips_its_backward_pass_at_a_nan(tmp_path, in_fit):
    def train_step(model, x, y):
        model.zero_grad()
        if (loss := keras.losses.MeanSquaredError()(y, model(x))).isfinite():
            loss.backward()
            model.optimizer.apply([one.value.grad for one in model.weights], model.weights)
        return {}

    def make():
        plain = nans.trapped(nans.forward_trap)()
        kind = type("Guarded", (keras.Model,), {"train_step": lambda m, xy: train_step(m, *xy)})
        return kind(plain.input, plain.output)

    if in_fit:
        assert nans.place(nans.origin_of(tmp_path, make)) == ("forward", "trap")
        return
    model = Case(make).model()
    with ll.watch(lambda x, y: train_step(model, x, y), tmp_path, model, every=10) as step:
        for x, y in zip(*(np.split(one, nans.STEPS) for one in nans.data()), strict=True):
            step(x, y)
    (found,) = (one for one in step.findings if one.rule == "non_finite")
    assert (found.severity, found.step, found.last_step) == ("warning", nans.STEP, None)


def test_a_module_is_sent_to_attach(tmp_path):
    with pytest.raises(TypeError, match=r"use ll\.attach"):
        ll.watch(print, tmp_path, torch.nn.Linear(1, 1))


class PartlyCompiled(Unbuilt):
    def __init__(self):
        super().__init__()
        self.part = lambda x: ll.tap("within", self.hidden(x))
        self(X)
        self.part = torch.compile(self.part, backend="eager")

    def call(self, x):
        return self.out(self.part(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_part_of_a_model_is_left_alone(tmp_path):
    case = Case(PartlyCompiled)
    try:
        plain, model = case.train(), case.train(lens(tmp_path))
        seen = ll.probe(model, X, Y)
    finally:
        torch.compiler.reset()
    assert_same_weights(model.get_weights(), plain.get_weights())
    run = ll.read(tmp_path)
    assert run.names("activation") == ["out"]
    assert len(run.names("weight_gradient")) == 4
    assert "torch.compile" in why(run, "hidden", "activation")
    assert list(seen.activations) == ["hidden", "within", "out"]


@pytest.mark.filterwarnings("error:Converting a tensor with requires_grad")
def test_a_number_of_your_own_may_need_a_gradient(tmp_path):
    model = Case().model()
    train_step = own_loops.stateful_step(model, model.optimizer, own_loops.squared_error)
    with watched(train_step, tmp_path, model=model) as step:
        step(X, Y)
        step.log(val_loss=torch.ones((), requires_grad=True) / 4)
    assert ll.read(tmp_path).curve("val_loss")[1].tolist() == [0.25]
