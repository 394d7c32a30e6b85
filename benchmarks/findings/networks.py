"""Small networks of each family. `extra` layers plant faults after the first block."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from benchmarks.findings.data import Task

Extra = Sequence[Any]


def head(task: Task, **options: Any) -> Any:
    if not task.classes:
        return layers.Dense(task.y.shape[-1], name="head", **options)
    units, activation = (1, "sigmoid") if task.classes == 2 else (task.classes, "softmax")
    return layers.Dense(units, activation, name="head", **{"dtype": "float32", **options})


def stack(task: Task, *body: Any, last: Any = None) -> Any:
    start = keras.Input(task.shape, dtype=task.x.dtype.name)
    return keras.Sequential([start, *body, last or head(task)])


def dense(widths: Sequence[int], activation: str | None = "relu", **options: Any) -> list[Any]:
    return [
        layers.Dense(width, activation, name=f"hidden{at}", **options)
        for at, width in enumerate(widths, 1)
    ]


def mlp(task: Task, extra: Extra = (), widths: Sequence[int] = (64, 32), **options: Any) -> Any:
    first, *rest = dense(widths, **options)
    return stack(task, first, *extra, *rest)


def cnn(task: Task, extra: Extra = (), depth: int = 2, norm: bool = False, **options: Any) -> Any:
    activation = options.pop("activation", "relu")
    body = []
    for at in range(1, depth + 1):
        own = None if norm else activation
        body.append(
            layers.Conv2D(12, 3, padding="same", activation=own, name=f"conv{at}", **options)
        )
        if norm:
            body.append(layers.BatchNormalization(momentum=0.8, name=f"norm{at}"))
            body.append(layers.Activation(activation, name=f"act{at}"))
        body += extra if at == 1 else []
    return stack(task, *body, layers.MaxPooling2D(), layers.Flatten())


def separable(task: Task, extra: Extra = ()) -> Any:
    """Depthwise blocks with squeeze-and-excite gates, as in a MobileNet."""
    start = keras.Input(task.shape)
    x = _through(extra, layers.Conv2D(16, 3, padding="same", name="stem")(start))
    for _ in range(3):
        branch = layers.SeparableConv2D(16, 3, padding="same", use_bias=False)(x)
        branch = layers.ReLU(6)(layers.BatchNormalization(momentum=0.8)(branch))
        squeezed = layers.Dense(4, "relu")(layers.GlobalAveragePooling2D(keepdims=True)(branch))
        x = layers.Add()([x, layers.Multiply()([branch, layers.Dense(16, "sigmoid")(squeezed)])])
    return keras.Model(start, head(task)(layers.GlobalAveragePooling2D()(x)))


def residual(task: Task, extra: Extra = (), last_scale: Any = "ones", **options: Any) -> Any:
    start = keras.Input(task.shape)
    x = _through(extra, layers.Dense(48, "relu", name="stem")(start))
    for at in (1, 2):
        branch = layers.Dense(48, "relu", name=f"inner{at}", **options)(x)
        branch = layers.Dense(48, name=f"outer{at}")(branch)
        scale = layers.LayerNormalization(gamma_initializer=last_scale, name=f"norm{at}")
        x = layers.Add(name=f"add{at}")([x, scale(branch)])
    return keras.Model(start, head(task)(x))


def recurrent(task: Task, cell: Any = layers.LSTM, extra: Extra = (), **options: Any) -> Any:
    return stack(task, *extra, cell(32, name="rnn", **options))


class Positions(layers.Layer):
    """Adds a learned vector for each position, which is the same for every example."""

    def build(self, shape: Sequence[int]) -> None:
        self.table = layers.Embedding(shape[1], shape[2], name="table")
        self.table.build(None)

    def call(self, x: Any) -> Any:
        return x + self.table(keras.ops.arange(x.shape[1]))


def transformer(task: Task, extra: Extra = (), **options: Any) -> Any:
    start = keras.Input(task.shape, dtype=task.x.dtype.name)
    words = task.x.dtype.kind == "i"
    x = (layers.Embedding(300, 24, name="embed") if words else layers.Dense(24, name="embed"))(
        start
    )
    x = _through(extra, Positions(name="positions")(x))
    attended = layers.MultiHeadAttention(2, 12, name="attention")(x, x)
    x = layers.LayerNormalization(name="norm1")(layers.Add(name="add1")([x, attended]))
    wide = layers.Dense(48, "relu", name="expand", **options)(x)
    x = layers.Add(name="add2")([x, layers.Dense(24, name="project")(wide)])
    x = layers.GlobalAveragePooling1D(name="pool")(layers.LayerNormalization(name="norm2")(x))
    return keras.Model(start, head(task)(x))


def autoencoder(task: Task, extra: Extra = (), **code: Any) -> Any:
    encoder = layers.Dense(48, "relu", name="encode"), layers.Dense(12, name="code", **code)
    decoder = layers.Dense(48, "relu", name="decode")
    return stack(task, *encoder, *extra, decoder, last=head(task, activation="sigmoid"))


def _through(extra: Extra, x: Any) -> Any:
    for layer in extra:
        x = layer(x)
    return x
