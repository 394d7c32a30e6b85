"""The PyTorch models of the benchmark, each with one batch of random data and its targets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Workload = tuple[nn.Module, torch.Tensor, torch.Tensor]


def _images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(count, 3, 32, 32), torch.arange(count) % 10


def cnn() -> Workload:
    stack: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        stack += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        stack += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stack, nn.Flatten(), nn.Linear(128 * 4 * 4, 10)), *_images(64)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Gpt(nn.Module):
    def __init__(self, words: int, length: int, width: int, blocks: int, heads: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens: Any) -> Any:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x))).flatten(0, 1)


def gpt() -> Workload:
    tokens = torch.randint(1_000, (16, 129))
    return Gpt(1_000, 128, 128, 4, 4), tokens[:, :-1], tokens[:, 1:].flatten()


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Any) -> Any:
        return self.model(images).logits


def resnet50() -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    return _Logits(ResNetForImageClassification(ResNetConfig(num_labels=10))), *_images(32)


MODELS: dict[str, Callable[[], Workload]] = {"CNN": cnn, "GPT": gpt, "ResNet50": resnet50}
