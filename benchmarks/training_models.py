"""The four models of the training benchmark, each with one batch of random data."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

Workload = tuple[Any, np.ndarray]


def _images(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def mlp() -> Workload:
    stack = [layers.Dense(512, "relu"), layers.Dense(256, "relu"), layers.Dense(10)]
    return keras.Sequential([keras.Input((784,)), *stack]), _images(128, 784)


def cnn() -> Workload:
    stack = [keras.Input((32, 32, 3))]
    for filters in (32, 64, 128):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10)]), _images(64, 32, 32, 3)


def transformer() -> Workload:
    tokens = keras.Input((128,), dtype="int32")
    h = layers.Embedding(1_000, 128)(tokens)
    for _ in range(4):
        h = layers.LayerNormalization()(layers.Add()([h, layers.MultiHeadAttention(4, 32)(h, h)]))
        wide = layers.Dense(128)(layers.Dense(512, "relu")(h))
        h = layers.LayerNormalization()(layers.Add()([h, wide]))
    model = keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(h)))
    return model, np.random.default_rng(0).integers(0, 1_000, (16, 128), dtype="int32")


def resnet50() -> Workload:
    model = keras.applications.ResNet50(
        weights=None, input_shape=(32, 32, 3), classes=10, classifier_activation=None
    )
    return model, _images(32, 32, 32, 3)


MODELS: dict[str, Callable[[], Workload]] = {
    "MLP": mlp,
    "CNN": cnn,
    "Transformer": transformer,
    "ResNet50": resnet50,
}
