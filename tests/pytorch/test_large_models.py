"""The ways of trainings that are too large for one GPU. Stand-ins play the libraries."""

import math
import types
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tests.pytorch.oracle import Oracle, attach, check_stats
from tests.pytorch.small_models import Net, batches, mlp, train
from tests.pytorch.test_nans import AT, origin_in


class Params4bit(nn.Parameter):
    """As bitsandbytes', whose bits can spell NaN in the type that they are packed into."""


class Scaled(torch.Tensor):
    """As torchao's, which run their own ops."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, halves):
        own = cls._make_wrapper_subclass(cls, halves.shape)
        own.halves = halves
        return own

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].halves)
        return op(*tree_map_only(cls, lambda one: one.halves * 2, args), **(kwargs or {}))


def packed(layer):
    values, bias = layer.weight.detach(), layer.bias.detach()
    weight = Params4bit(torch.full((24, 1), math.nan, dtype=torch.bfloat16), requires_grad=False)
    weight.quant_state = types.SimpleNamespace(shape=values.shape)
    return Net(lambda _, x: F.linear(x, values, bias), weight=weight)


def wrapped(layer):
    layer.weight = nn.Parameter(Scaled(layer.weight.detach() / 2), requires_grad=False)
    return layer


@pytest.mark.parametrize("device", ["", "1"], ids=["host", "device"])
@pytest.mark.parametrize(
    ("stored", "why"),
    [(packed, "quantized"), (wrapped, "quantized"), (accelerate.cpu_offload, "offloaded")],
)
def test_a_weight_without_plain_numbers_gets_a_reason(tmp_path, monkeypatch, stored, why, device):
    monkeypatch.setenv("_LAYERLENS_FORCE_DEVICE", device)
    model, data = mlp(), batches(3)
    oracle = Oracle(model)
    oracle.backward(F.cross_entropy(oracle.model(data[0][0]), data[0][1]))
    model[0] = stored(model[0].requires_grad_(False))
    with attach(model, tmp_path) as lens:
        train(model, torch.optim.SGD(model[2].parameters(), 0.1), data)
    run, wanted = ll.read(tmp_path), oracle.expected()
    assert (run.steps, lens.findings) == ([0, 1, 2], [])
    for key in ("0", "activation"), ("2/weight", "weight_gradient"):
        check_stats(run.stats(*key, 0), wanted[key][0])
    with pytest.raises(KeyError, match=why):
        run.stats("0/weight", "weight", 0)
    assert data_of(run).structure.layers[0].weights[0].shape == (16, 6)
    probed = ll.probe(model, data[0][0].numpy()).activations["0"]
    assert probed == pytest.approx(wanted["0", "activation"][0], abs=1e-6)


def replica(module):
    own = module._replicate_for_data_parallel()
    vars(own).update({name: one.clone() for name, one in module._parameters.items()})
    own._modules.update({name: replica(one) for name, one in module._modules.items()})
    return own


class OnTwoGpus(nn.DataParallel):
    def forward(self, x):
        with ThreadPoolExecutor(2) as threads:
            replicas = [replica(self.module) for _ in self.device_ids]
            return torch.cat(list(threads.map(lambda one, own: one(own), replicas, x.chunk(2))))


def test_data_parallel_hides_the_activations_until_a_nan(tmp_path):
    model, data = OnTwoGpus(mlp()), batches(AT + 1)
    model.device_ids, oracle = [0, 1], Oracle(model.module)
    oracle.backward(F.cross_entropy(oracle.model(data[0][0]), data[0][1]))
    with attach(model, tmp_path / "well"):
        train(model, torch.optim.SGD(model.parameters(), 0.1), data)
    run = oracle.check(tmp_path / "well", kinds=["weight", "weight_gradient"])
    with pytest.raises(KeyError, match="DataParallel runs copies"):
        run.stats("0", "activation", 0)
    data[AT][0][12] = 3e38 * model.module[0].weight[5].detach().sign()
    with attach(model, tmp_path / "ill", every=100, initial_step=0):
        train(model, torch.optim.SGD(model.parameters(), 0.0), data)
    found = origin_in(tmp_path / "ill")
    assert (found.stage, found.layer) == ("forward", "0")


def test_deepspeed_gets_a_warning_and_trains_on(tmp_path):
    library = {"__name__": "deepspeed.runtime.engine"}
    exec("def forward(module, x): return module(x)", library)
    model, plain = mlp(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(ll.LayerLensWarning, match="DeepSpeed"), ll.attach(model, tmp_path):
        losses = train(lambda x: library["forward"](model, x), optimizer, batches(3))
    assert losses == train(plain, torch.optim.SGD(plain.parameters(), 0.1), batches(3))
    assert not list(tmp_path.iterdir())


def test_a_weight_that_changes_its_shape_by_hand_does_not_end_the_training(tmp_path):
    model = mlp()
    with pytest.warns(ll.LayerLensWarning, match="size"), ll.attach(model, tmp_path):
        for classes, (x, y) in enumerate(batches(3), 4):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            model[2].weight.data, model[2].bias.data = torch.ones(classes, 16), torch.ones(classes)
    assert model(x).shape == (16, 6)
