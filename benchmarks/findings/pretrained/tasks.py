"""Pretrained models with a small task each. The texts are those that come with Python."""

import asyncio
import functools
import random
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from sklearn.datasets import load_digits
from torch.nn import functional

_IGNORED = -100
_RATE = 16_000


class Task(NamedTuple):
    model: Any
    batch: Callable[[], dict[str, Any]]
    loss: Callable[[Any, dict[str, Any]], Any] = lambda model, batch: model(**batch).loss


def kinds_of_text(name: str) -> Task:
    """Is a line prose, code or a comment?"""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(_texts()), ignore_mismatched_sizes=True
    )
    model.config.pad_token_id = _tokenizer(name).pad_token_id

    def batch() -> dict[str, Any]:
        labels = random.choices(range(len(_texts())), k=8)
        lines = [random.choice(_texts()[one]) for one in labels]
        return _tokens(name, lines) | {"labels": torch.tensor(labels)}

    return Task(model, batch)


def halves(name: str) -> Task:
    """The two halves of a sentence should get similar embeddings. It uses no pooler."""

    def batch() -> dict[str, Any]:
        words = [one.split() for one in _sentences(8)]
        parts = [own[: len(own) // 2] for own in words] + [own[len(own) // 2 :] for own in words]
        return _tokens(name, list(map(" ".join, parts)))

    def loss(model: Any, batch: dict[str, Any]) -> Any:
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        left, right = functional.normalize(states.sum(1)).chunk(2)
        return functional.cross_entropy(20 * left @ right.T, torch.arange(len(left)))

    return Task(transformers.AutoModel.from_pretrained(name), batch, loss)


def next_word(name: str) -> Task:
    def batch() -> dict[str, Any]:
        tokens = _tokens(name, _sentences(4))
        return tokens | {"labels": _labels(tokens)}

    return Task(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), batch)


def quotation(name: str) -> Task:
    """Write a sentence's second to sixth word."""

    def batch() -> dict[str, Any]:
        sentences = _sentences(4)
        wanted = _tokens(name, [" ".join(one.split()[1:6]) for one in sentences])
        return _tokens(name, sentences) | {"labels": _labels(wanted)}

    return Task(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), batch)


def digits(name: str, size: int, **arguments: Any) -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )
    data = load_digits()

    def batch() -> dict[str, Any]:
        rows = np.random.randint(len(data.target), size=16)
        grey = torch.tensor(data.images[rows, None] / 8 - 1, dtype=torch.float32)
        images = functional.interpolate(grey, size, mode="bilinear").repeat(1, 3, 1, 1)
        return {"pixel_values": images, "labels": torch.tensor(data.target[rows]), **arguments}

    return Task(model, batch)


def pitches(name: str, **config: Any) -> Task:
    """In which of four octaves is a tone?"""
    model = transformers.AutoModelForAudioClassification.from_pretrained(
        name, num_labels=4, **config
    )
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    options = {"max_length": _RATE} if model.config.model_type == "whisper" else {}
    if options:  # One second in place of thirty.
        model.config.max_source_positions = model.encoder.config.max_source_positions = 50
        positions = model.encoder.embed_positions
        model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions.weight[:50])

    def batch() -> dict[str, Any]:
        labels = np.random.randint(4, size=8)
        turns = 200 * 2.0 ** labels[:, None] * np.random.uniform(0.9, 1.1, (8, 1)) / _RATE
        tones = np.sin(2 * np.pi * turns * np.arange(4_000)) + np.random.normal(0, 0.1, (8, 4_000))
        found = features(list(tones), sampling_rate=_RATE, return_tensors="pt", **options)
        return {**found, "labels": torch.tensor(labels)}

    return Task(model, batch)


@functools.cache
def _texts() -> list[list[str]]:
    prose = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    files = sorted(Path(asyncio.__file__).parent.glob("*.py"))
    lines = [one.strip() for file in files for one in file.read_text("utf-8").splitlines()]
    code = [one for one in lines if re.fullmatch(r"[^#]*[=(][^#]*", one)]
    comments = [one[2:] for one in lines if one.startswith("# ")]
    return [[one for one in own if 40 < len(one) < 120] for own in (prose, code, comments)]


def _sentences(count: int) -> list[str]:
    return random.sample(_texts()[0], count)


@functools.cache
def _tokenizer(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _tokens(name: str, texts: list[str]) -> dict[str, Any]:
    tokenizer = _tokenizer(name)
    return dict(tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt"))


def _labels(tokens: dict[str, Any]) -> Any:
    return tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, _IGNORED)
