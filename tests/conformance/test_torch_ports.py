"""Comparing a Keras model's run with that of its port to an `nn.Module`."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tb_layerlens.views.comparison import compare_runs
from tb_layerlens.views.tensors.axes import in_layout_of
from tb_layerlens.views.tensors.listing import changes
from tb_layerlens.views.tensors.sources import run_source
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import normal

if BACKEND != "torch":
    pytest.skip("It needs both in one process.", allow_module_level=True)

import torch
from torch import nn

X, Y = 2 * normal(64, 6) + 1, np.arange(64) % 3
KERNELS = [normal(*shape, seed=at) / 3 for at, shape in enumerate([(6, 8), (8, 8), (8, 3)], 1)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    dense = [
        layers.Dense(8, "relu", name="a"),
        layers.Dense(8, name="b"),
        layers.Dense(3, "softmax", name="c"),
    ]
    normed = layers.BatchNormalization(momentum=0.9, name="norm"), layers.Activation("tanh")
    model = keras.Sequential([keras.Input((6,)), *dense[:2], *normed, dense[2]])
    for layer, kernel in zip(dense, KERNELS, strict=True):
        layer.kernel.assign(kernel)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    folder = tmp_path_factory.mktemp("keras")
    model.fit(X, Y, 16, shuffle=False, verbose=0, callbacks=[ll.LayerLens(folder, strict=True)])
    return data_of(ll.read(folder))


def port(folder, first=nn.ReLU, momentum=0.1, scale=1, in_eval=True):
    a, b, c = linears = [nn.Linear(*kernel.shape) for kernel in KERNELS]
    for linear, kernel in zip(linears, KERNELS, strict=True):
        linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": 0 * linear.bias})
    parts = a, first and first(), b, nn.BatchNorm1d(8, 1e-3, momentum), nn.Tanh(), c
    model = nn.Sequential(*(one for one in parts if one))
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss()
    x, y = scale * torch.tensor(X), torch.tensor(Y)
    with ll.attach(model, folder, strict=True) as lens:
        for inputs, targets in zip(x.split(16), y.split(16), strict=True):
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            lens.log(val_loss=loss(model.train(not in_eval)(x), y))
    return data_of(ll.read(folder))


def test_a_right_port_agrees_under_other_names(tmp_path, original):
    ported = port(tmp_path)
    found = compare_runs(original, ported)
    assert found["parting"] is compare_runs(ported, original)["parting"] is None
    pairs = {"a": "1", "a/kernel": "0/weight", "b": "2", "norm/gamma": "3/weight"}
    assert pairs.items() <= dict(found["renamed"]).items()
    assert found["only_here"] == found["only_there"] == []
    assert found["not_compared"] == ["c"]  # Its softmax is within PyTorch's loss.


def test_its_tensors_are_subtracted_in_one_layout(tmp_path, original):
    own, theirs = run_source("keras", original), run_source("torch", port(tmp_path))
    found = {one.key: one for one in changes(theirs, 4, own, 4)}
    for layer in "abc":  # The second kernel is square.
        assert found[f"weight/{layer}/kernel"].difference.relative < 1e-5
    turned = in_layout_of(own.open(0).entry("a/kernel"), theirs.open(0).entry("0/weight"))
    assert np.array_equal(turned.tensor[1:3, 2:7], KERNELS[0][1:3, 2:7])


@pytest.mark.parametrize(
    ("mistake", "name", "kind"),
    [
        ({"momentum": 0.9}, "norm/moving_mean", "update"),
        ({"first": None}, "a", "activation"),
        ({"first": nn.GELU}, "a", "activation"),
        ({"scale": 0.5}, None, "input"),
    ],
)
def test_a_wrong_port_parts_at_its_mistake(tmp_path, original, mistake, name, kind):
    parting = compare_runs(original, port(tmp_path, **mistake))["parting"]
    assert (parting.step, parting.kind) == (0, kind)
    assert parting.name == (name or original.names("input")[0])


def test_a_missing_layer_shifts_no_other_and_is_named(tmp_path):
    found = compare_runs(port(tmp_path / "whole"), port(tmp_path / "lacking", first=None))
    assert (found["parting"].name, found["only_here"]) == ("2", ["1"])
    assert [found["built"][side]["after"] for side in ("here", "there")] == [["1"], []]


def test_runs_that_differ_only_in_validation_say_so(tmp_path):
    right, wrong = port(tmp_path / "right"), port(tmp_path / "wrong", in_eval=False)
    found = compare_runs(right, wrong)
    assert found["parting"] is None
    own, other = (one.curve("val_loss")[1][0] for one in (right, wrong))
    assert found["validation"] == {"name": "val_loss", "step": 3, "own": own, "other": other}
    assert compare_runs(right, right)["validation"] is None
