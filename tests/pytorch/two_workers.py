"""One of two workers on gloo. It trains under DDP, FSDP2 and the first FSDP."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import parallel
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tb_layerlens as ll
from tests.pytorch.small_models import batches, mlp, train

STEPS = 4


def model_and_data():
    torch.manual_seed(0)
    return mlp(nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 16)), batches(STEPS)


def training(how, rank, folder=None, spoils=False):
    """Gives the losses, and the collectives that it took."""
    model, data = model_and_data()
    data = [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in data]
    if spoils and rank:
        data[1][0][2, 2] = torch.nan
    if how == "fsdp":
        for one in (model[0], model[2], model):
            fully_shard(one)
    elif how == "flat":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.profiler.profile() as profile:
        lens = folder and ll.attach(model, folder, every=2, strict=True)
        losses = train(model, optimizer, data[:2])
        with torch.no_grad():
            model(data[0][0])
        losses += train(model, optimizer, data[2:])
        if lens:
            lens.close()
    return losses, Counter(one.name for one in profile.events() if one.name.startswith("gloo"))


def skipping(wrap, folder, count):
    """All workers skip the batches that are spoilt on the second."""
    model, data = model_and_data()
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data[1][0][2, 2] = torch.nan if rank else 0
    with ll.attach(model, folder, every=1, strict=True):
        for x, y in [data[0], *[data[1]] * count, *data[2:]]:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            dist.all_reduce(total := loss.detach().clone())
            if total.isfinite():
                loss.backward()
            if total.isfinite() or count == 1:  # It then finds no gradient, as in Lightning.
                optimizer.step()


def tensor_parallel(model, x, y):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    F.cross_entropy(model(x), y).backward()


def pipeline(model, x, y):
    stage = PipelineStage(model[2:] if rank else model[:2], rank, 2, torch.device("cpu"))
    ScheduleGPipe(stage, 2, F.cross_entropy).step(*[x] * (not rank), target=y)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for how in ("ddp", "fsdp", "flat"):
        plain, logged = training(how, rank), training(how, rank, folder / how)
        assert plain[1], "No collective was seen."
        assert plain == logged, (plain, logged)
        training(how, rank, folder / f"{how}_nan", spoils=True)
    for how, wrap in ("ddp", DistributedDataParallel), ("fsdp", fully_shard):
        for count in (1, 25):
            skipping(wrap, folder / f"{how}_skips_{count}", count)
    for way, why in (tensor_parallel, "tensor parallelism"), (pipeline, "pipeline"):
        model = mlp()
        with pytest.warns(ll.LayerLensWarning, match=why), ll.attach(model, folder / "declined"):
            way(model, *batches(1)[0])
    dist.destroy_process_group()
