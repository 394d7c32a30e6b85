"""What `ll.attach` costs a PyTorch loop on a GPU, in bfloat16. `--times` runs it on a CPU too."""

import sys
import tempfile
from typing import Any

import torch
from torch.nn import functional

import tb_layerlens as ll
from benchmarks.accelerator_device import use_gpu_or_stand_in
from benchmarks.accelerator_turns import Turns
from benchmarks.pytorch import models
from tb_layerlens.backends.torch.modules import interception


def resnet50(batch: int) -> models.Workload:
    model, layout = models.resnet50()[0], {"memory_format": torch.channels_last}
    return (
        model.to(**layout),
        torch.randn(batch, 3, 224, 224).to(**layout),
        torch.arange(batch) % 10,
    )


def gpt2(batch: int) -> models.Workload:
    tokens = torch.randint(50_304, (batch, 1_025))
    model = models.Gpt(words=50_304, length=1_024, width=768, blocks=12, heads=12)
    return model, tokens[:, :-1], tokens[:, 1:].flatten()


MODELS = {"ResNet50": resnet50, "GPT-2": gpt2}


def main(name: str, batch: int) -> None:
    has_gpu = use_gpu_or_stand_in("torch")
    device = "cuda" if has_gpu else "cpu"
    model, x, y = (one.to(device) for one in MODELS[name](batch))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)
    turns, plain = Turns(torch.get_device_module(device).synchronize), 0

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    if has_gpu:
        step(), step()
        plain = torch.cuda.max_memory_allocated()
    with tempfile.TemporaryDirectory() as logs, turns.scheduling():
        lens: Any = ll.attach(model, logs, strict=True)
        is_followed = True
        for side in turns:
            if is_followed != (side != "plain"):
                is_followed = not is_followed
                (interception.add if is_followed else interception.remove)(lens._follower)
            step()
        lens._close(has_failed=True)  # Without the summary of findings.
    found = str(turns)
    if plain:
        found += f"; peak memory {torch.cuda.max_memory_allocated() / plain:.2f} times "
        found += f"{plain / 1e6:,.0f} MB"
    print(f"torch (attach), {name}, batch {batch}: {found}", flush=True)


if __name__ == "__main__" and (torch.cuda.is_available() or "--times" in sys.argv):
    main(sys.argv[1], int(sys.argv[2]))
