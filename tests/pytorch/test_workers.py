"""DDP and FSDP with two real processes, against one process with the whole batch."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import tb_layerlens as ll
from tests.pytorch import two_workers
from tests.pytorch.oracle import Oracle
from tests.pytorch.small_models import train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The workers check that they train the same, with the same collectives, as without us."""
    folder = tmp_path_factory.mktemp("workers")
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.pytorch.two_workers"]
    workers = [subprocess.Popen([*command, str(rank), folder], env=loopback) for rank in range(2)]
    try:
        assert [one.wait(300) for one in workers] == [0, 0]
    finally:
        for one in workers:
            one.kill()
    return folder


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_one_run_with_the_whole_batchs_statistics(folder, how):
    model, data = two_workers.model_and_data()
    losses = train(model, torch.optim.SGD(model.parameters(), 0.1), data[:2])
    oracle, (x, y) = Oracle(model), data[2]
    oracle.model.zero_grad()
    oracle.backward(F.cross_entropy(oracle.model(x), y))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    losses += train(model, torch.optim.SGD(model.parameters(), 0.1), data[2:])
    assert list(ll.runs(folder / how)) == ["."]
    run = oracle.check(folder / how, step=2, rel=1e-4)
    assert run.curve("loss")[1] == pytest.approx(losses, rel=1e-5)
    assert run.metrics(2)["loss"] == pytest.approx(losses[2], rel=1e-5)
    norm = torch.cat([one.grad.flatten() for one in oracle.model.parameters()]).norm().item()
    assert run.metrics(2)["gradient_norm"] == pytest.approx(norm, rel=1e-5)


def test_sharded_weights_are_in_no_snapshot_and_say_so(folder):
    assert ll.read(folder / "ddp").tensor("0/weight", "weight", 0).shape == (16, 6)
    with pytest.raises(ll.NotLoggedError, match="No snapshot"):
        ll.read(folder / "fsdp").tensor("0/weight", "weight", 0)
    assert ["sharded" in one for one in ll.read(folder / "fsdp").problems] == [True]


def test_tensor_parallelism_and_pipelines_leave_no_wrong_logs(folder):
    assert not (folder / "declined").exists()


def test_the_first_fsdp_gives_all_but_the_weights(folder):
    model, data = two_workers.model_and_data()
    train(model, torch.optim.SGD(model.parameters(), 0.1), data[:2])
    oracle, (x, y) = Oracle(model), data[2]
    oracle.backward(F.cross_entropy(oracle.model(x), y))
    run = oracle.check(folder / "flat", 2, 1e-4, ("activation", "activation_gradient"))
    with pytest.raises(KeyError, match="FSDP has cut it up"):
        run.stats("0/weight", "weight", 0)
    assert not [one for one in ll.diagnose(folder / "flat") if one.severity != "note"]


@pytest.mark.parametrize("how", ["ddp", "fsdp", "flat"])
def test_a_nan_in_the_second_workers_batch(folder, how):
    finding = ll.diagnose(folder / f"{how}_nan")[0]
    assert (finding.rule, finding.step) == ("non_finite", 1)
    assert "input" in finding.message


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_batches_that_all_skip_for_the_second_workers_nan(folder, how):
    one, many = (ll.diagnose(folder / f"{how}_skips_{count}")[0] for count in (1, 25))
    assert (one.severity, many.severity, one.step, many.step) == ("warning", "error", 1, 1)
    assert ll.read(folder / f"{how}_skips_1").steps == [0, 2, 3]
    assert ("example 2 of worker 1's batch" if how == "ddp" else "unknown") in one.message
