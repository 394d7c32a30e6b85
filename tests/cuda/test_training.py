"""A loop on CUDA is logged exactly, trains as it does alone, and seldom waits."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerlens as ll
from tb_layerlens.errors import LayerLensWarning
from tests.cuda.device import DEVICE, needs_gpu
from tests.pytorch.oracle import Oracle, attach
from tests.pytorch.small_models import Net, same_state, train

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def cnn(*more):
    """The images, the first layers' outputs and the last weight are too large to cross whole."""
    front = nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), *more
    return nn.Sequential(*front, nn.Flatten(), nn.Linear(8 * 48 * 48, 4)).to(DEVICE)


def images(count):
    labels = torch.arange(10, device=DEVICE) % 4
    return [(x, labels) for x in torch.randn(count, 10, 3, 48, 48, device=DEVICE)]


def random_states():
    on_device = torch.cuda.get_rng_state() if DEVICE.type == "cuda" else torch.get_rng_state()
    return random.getstate(), np.random.get_state()[1].tolist(), on_device.tolist()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_is_exact(tmp_path, tiled, layout):
    model, ((x, y),) = cnn().to(memory_format=layout), images(1)
    oracle, x, before = Oracle(model), x.to(memory_format=layout), random_states()
    oracle.backward(F.cross_entropy(oracle.model(x), y))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    with attach(model, tmp_path):
        train(model, torch.optim.SGD(model.parameters(), 0.1), [(x, y)])
    oracle.check(tmp_path)
    assert random_states() == before
    assert {*tiled} == {(10, 3, 48, 48), (10, 8, 48, 48), (10, 18_432), (4, 18_432)}


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_trains_bit_for_bit_as_it_does_alone(tmp_path, dtype):
    def trained(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        scaler = torch.amp.GradScaler(init_scale=256, enabled=dtype == torch.float16)
        torch.manual_seed(0)
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            seen.append((loss.item(), float(model[-1].weight.grad.double().norm())))
            scaler.step(optimizer)
            scaler.update()

    plain, data, seen = cnn(nn.Dropout()), images(7), []
    model = copy.deepcopy(plain)
    trained(plain)
    with attach(model, tmp_path, every=2):
        trained(model)
    run, (losses, norms) = ll.read(tmp_path), zip(*seen[:7], strict=True)
    assert same_state(plain, model)
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert run.stats("5/weight", "weight_gradient", 6).norm == pytest.approx(norms[6], rel=1e-5)


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_a_logged_step_empties_the_queue_and_only_once(tmp_path):
    model, waits = cnn(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with ll.attach(model, tmp_path, every=2, strict=True):
        for x, y in images(7):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                torch.cuda.set_sync_debug_mode("default")
            waits.append([(x.filename, x.lineno) for x in caught if "synchronizing" in str(x)])
    # The others have a snapshot.
    assert [len(waits[step]) for step in (1, 2, 3, 5, 6)] == [0, 1, 0, 0, 1], waits


@needs_gpu
def test_a_nan_between_logged_steps_is_replayed_with_the_same_noise(tmp_path):
    logarithm = Net(lambda m, x: m.drop(x).add(50).log(), drop=nn.Dropout())
    model, data, outputs = nn.Sequential(logarithm, cnn()), images(6), []
    data[5][0][0] = -60
    logarithm.register_forward_hook(lambda *call: outputs.append(call[-1].cpu()))
    with attach(model, tmp_path, every=100) as lens:
        train(model, torch.optim.SGD(model.parameters(), 1e-6), data)
    assert "first appeared in layer 0, forward pass, step 5" in str(lens.findings[0])
    np.testing.assert_array_equal(ll.read(tmp_path).tensor("0", "activation", 5), outputs[5])


@needs_gpu
def test_a_training_that_leaves_no_room_goes_on(tmp_path):
    def trained(model):
        train(model, torch.optim.SGD(model.parameters(), 1e-3), [(x, y)] * 3)

    plain = nn.Sequential(*(nn.Linear(2_000, 2_000) for _ in range(3))).to(DEVICE)
    model, x, y = copy.deepcopy(plain), torch.randn(64, 2_000).cuda(), torch.arange(64).cuda()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trained(plain)
    plain.zero_grad()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.max_memory_reserved() + 6e6) / total)
    try:
        with pytest.warns(LayerLensWarning, match="out of memory"), ll.attach(model, tmp_path):
            trained(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert same_state(plain, model)
    assert ll.read(tmp_path).stats("1/weight", "update", 2).std > 0
