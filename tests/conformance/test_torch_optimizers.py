"""Steps on PyTorch that train with other optimizers than the model's, or with a `GradScaler`."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import Case, Handwritten, Seen, assert_stats, lens, parts

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch.")
if BACKEND == "torch":
    import torch


class Pair(Handwritten):
    """Each layer has an optimizer of its own, and the one of `compile` stays idle."""

    def __init__(self, make=lambda layer, rate: torch.optim.Adam(layer.parameters(), rate)):
        super().__init__()
        self.first, self.second = layers.Dense(5, "tanh", name="first"), layers.Dense(2, name="out")
        self(np.zeros((1, 4), "float32"))
        self.optimizers = [make(self.first, 0.03), make(self.second, 0.02)]
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def parts(self, x):
        seen = Seen(first=self.first(x))
        seen["out"] = self.second(seen["first"])
        return seen["out"], seen

    def train_step(self, data):
        self.zero_grad()
        self.scaler.scale(((self(data[0]) - data[1]) ** 2).mean()).backward()
        for optimizer, layer in zip(self.optimizers, self.layers, strict=True):
            if isinstance(optimizer, keras.Optimizer):
                optimizer.apply([one.value.grad for one in layer.weights], layer.weights)
            else:
                self.scaler.step(optimizer)
        self.scaler.update()
        return {}


def scaled(scale):
    model = Pair()
    model.scaler = torch.amp.GradScaler("cpu", scale)
    return model


PAIRS = {
    "PyTorch's": Pair,
    "Keras'": lambda: Pair(lambda _, rate: keras.optimizers.Adam(rate)),
    "scaled": lambda: scaled(1024.0),
}


@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
def test_one_loss_with_two_optimizers(tmp_path, make):
    run = Case(make, parts).check(tmp_path)
    steps, rates = run.curve("learning_rate")
    assert list(steps) == list(range(10))
    np.testing.assert_allclose(rates, 0.03)


def test_a_step_that_the_scaler_skips_raises_no_alarm(tmp_path):
    case = Case(lambda: scaled(2.0**127), parts, y=np.full((27, 2), 50, "float32"))
    callback = lens(tmp_path)
    case.train(callback)
    run = ll.read(tmp_path)
    assert (
        run.stats("out/kernel", "update", 0).norm == 0 < run.stats("out/kernel", "update", 8).norm
    )
    np.testing.assert_allclose(run.curve("loss")[1], 2_500, rtol=0.1)
    np.testing.assert_allclose(run.curve("learning_rate")[1], 0.03)
    assert "non_finite" not in {one.rule for one in callback.findings}


def test_a_restored_optimizer_sets_the_count(tmp_path):
    state = [one.state_dict() for one in Case(Pair).train().optimizers]

    def restored():
        model = Pair()
        for optimizer, own in zip(model.optimizers, state, strict=True):
            optimizer.load_state_dict(own)
        return model

    Case(restored).train(lens(tmp_path))
    assert ll.read(tmp_path).steps[0] == 10


@pytest.mark.parametrize("is_interleaved", [True, False], ids=["in turn", "applied at the end"])
def test_each_optimizer_takes_the_gradients_of_its_own_loss(tmp_path, is_interleaved):
    class Game(Pair):
        def train_step(self, data):
            turns = []
            for sign, optimizer, layer in zip((1, -3), self.optimizers, self.layers, strict=True):
                self.zero_grad()
                (sign * self(data[0]).square().mean()).backward()
                turns.append((optimizer, layer, [one.value.grad for one in layer.weights]))
                wanted[layer.name] = layer.kernel.value.grad.clone()
                while turns and (is_interleaved or sign < 0):
                    optimizer, layer, gradients = turns.pop(0)
                    for weight, gradient in zip(layer.weights, gradients, strict=True):
                        weight.value.grad = gradient
                    optimizer.step()
            return {}

    wanted = {}
    Case(Game).train(lens(tmp_path, every=1))
    run = ll.read(tmp_path)
    assert run.names("weight_gradient") == run.names("weight")
    for name, gradient in wanted.items():
        assert_stats(run, f"{name}/kernel", "weight_gradient", 9, gradient)
