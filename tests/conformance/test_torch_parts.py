"""PyTorch's own modules and optimizers within a Keras model."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import SPIKE, Case, assert_same_weights, fresh, lens, normal, spiked

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch's own parts.")


def wrapping(is_frozen=False):
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.calls = torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2), 0

        def forward(self, x):
            self.calls += 1
            return self.norm(self.linear(x))

    wrapper = layers.TorchModuleWrapper(Block(), "block", output_shape=(None, 2))
    wrapper.trainable = not is_frozen
    return keras.Sequential([keras.Input((4,)), wrapper])


def state_of(model):
    block = model.layers[0].module
    return [np.array(block.calls), *(one.numpy().copy() for one in block.state_dict().values())]


def test_a_replay_leaves_their_buffers_and_attributes(tmp_path):
    case = spiked(wrapping)
    logged = case.train(lens(tmp_path, every=100))
    assert_same_weights(state_of(logged), state_of(case.train()))
    assert SPIKE in ll.read(tmp_path).steps


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_probe_gives_their_gradients_and_leaves_them(is_frozen):
    import torch

    model, x = fresh(lambda: wrapping(is_frozen)), normal(5, 4)
    block, before = model.layers[0].module, state_of(model)
    seen = ll.probe(model, x, training=True, target=lambda outputs: (outputs**3).sum())
    ll.probe(lambda x: model(x, training=True) ** 3, x)
    assert_same_weights(state_of(model), before)
    assert {(one.grad, one.requires_grad) for one in block.parameters()} == {(None, not is_frozen)}

    (block.requires_grad_()(torch.tensor(x)) ** 3).sum().backward()
    expected = {f"block/{name}": one.grad.numpy() for name, one in block.named_parameters()}
    np.testing.assert_equal(seen.weight_gradients, expected)


def test_a_finding_names_their_weight(tmp_path):
    case = Case(wrapping, optimizer=lambda: keras.optimizers.Adam(1e-9), fit={"epochs": 40})
    case.train(lens(tmp_path, every=20))
    found = ll.diagnose(tmp_path)[0]
    assert found.rule == "update_too_small"
    assert "block/linear.weight" in found.message


def test_a_live_model_equals_its_file(tmp_path):
    model = Case(wrapping).train()
    model.save_weights(tmp_path / "model.weights.h5")
    assert ll.compare(tmp_path / "model.weights.h5", model).counts == {"same": 7}


def test_a_step_with_one_of_its_optimizers_is_not_replayed(tmp_path):
    import torch

    class Own(keras.Sequential):
        def train_step(self, data):
            self.adam.zero_grad()
            self.compute_loss(*data, self(data[0])).backward()
            self.adam.step()
            return {}

    def make():
        model = Own([keras.Input((4,)), layers.Dense(2)])
        model.adam = torch.optim.Adam(model.parameters())
        return model

    case = spiked(make)
    logged = case.train(lens(tmp_path, every=100))
    assert_same_weights(logged.get_weights(), case.train().get_weights())
    # The loss is read one step late.
    assert ll.read(tmp_path).steps == [0, *range(SPIKE + 2, SPIKE + 9)]
