"""`probe` of a module, against autograd."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerlens as ll
from tests.pytorch.oracle import Oracle, array, attach
from tests.pytorch.small_models import Net, batches, mlp, same_state, train

((X, Y),) = batches(1)


@pytest.mark.parametrize("training", [False, True])
def test_it_gives_every_tensor_and_changes_nothing(tmp_path, training):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU(inplace=True)).train(not training)
    oracle, x = Oracle(model), X.clone().requires_grad_()
    model[0].requires_grad_(False)
    model[5].bias.grad = torch.ones(3)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        seen = ll.probe(
            model, X.numpy(), None, training, tmp_path, target=lambda out: F.cross_entropy(out, Y)
        )
    assert same_state(before, model)
    assert torch.equal(state, torch.get_rng_state())
    assert {one.training for one in model.modules()} == {not training}
    assert (model[0].bias.requires_grad, model[2].bias.grad) == (False, None)
    assert model[5].bias.grad.tolist() == [1, 1, 1]

    oracle.backward(loss := F.cross_entropy(oracle.model.train(training)(x), Y))
    assert seen.target == pytest.approx(loss.item())
    np.testing.assert_allclose(seen.input_gradients["0"], array(x.grad), atol=1e-7)
    for (name, kind), (values,) in oracle.expected().items():
        if kind not in ("weight", "update"):
            np.testing.assert_allclose(getattr(seen, f"{kind}s")[name], values, atol=1e-6)
    assert ll.read(tmp_path).names("activation") == list(seen.activations)


def test_arguments_taps_and_a_lens_that_hears_nothing(tmp_path):
    model = Net(lambda m, x, scale=1: ll.tap("scaled", m.a(x) * scale), a=nn.Linear(6, 3))
    with attach(model, tmp_path):
        train(model, optimizer := torch.optim.SGD(model.parameters(), 0), batches(1))
        for x in ((X, torch.tensor(2.0)), {"x": X, "scale": torch.tensor(2.0)}):
            seen = ll.probe(model, x)
            np.testing.assert_allclose(seen.activations["scaled"], 2 * array(model.a.forward(X)))
        losses = train(model, optimizer, batches(1))
    assert ll.read(tmp_path).curve("loss")[1][1:] == pytest.approx(losses)


def test_labels_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match="target=lambda"):
        ll.probe(mlp(), X, Y)


def test_no_optimizer_steps_within_its_backward_pass():
    model, updates = mlp(), []
    model[0].weight.register_post_accumulate_grad_hook(updates.append)
    assert "0/weight" in ll.probe(model, X).weight_gradients
    assert not updates
    model(X).sum().backward()
    assert len(updates) == 1
