"""Trainings that fail as reported, or learn if `fixed`. `__init__` gives sources and causes."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adam

from benchmarks.findings import data
from benchmarks.findings.backend import leave_out_on
from benchmarks.findings.data import Task
from benchmarks.findings.networks import (
    autoencoder,
    cnn,
    dense,
    head,
    mlp,
    stack,
)
from benchmarks.findings.reports.training import Trainer, one_hot, regression, two_classes


def one_unit_softmax_head(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.images())
    base = layers.Conv2D(32, 5, activation="relu"), layers.GlobalAveragePooling2D()
    last = layers.Dense(1, "sigmoid" if fixed else "softmax")
    return trainer.fit(task, stack(task, *base, *dense([64, 64, 32]), last=last), Adam(3e-3))


def swapped_loss_arguments(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.normal(size=(2000, 6))
    present = x[:, :1] > 0
    task = regression(x, np.c_[present, present * x[:, 1:3] / 2])

    def detection(truth: Any, guess: Any) -> Any:
        if not fixed:
            truth, guess = guess, truth
        error = ops.square(truth - guess)
        return error[:, 0] + truth[:, 0] * ops.sum(error[:, 1:], axis=-1)

    model = mlp(task)
    trainer.fit(task, model, Adam(3e-3), detection, validation=None)
    held = ops.convert_to_numpy(model(task.test()[0]))
    return task.skill(np.c_[held[:, 0], held[:, 1:] * (held[:, :1] > 0.5)])


def likelihood_at_high_rate(trainer: Trainer, fixed: bool) -> float:
    speeds = trainer.random.normal(size=(2000, 1, 2)) + trainer.random.normal(0, 0.1, (2000, 7, 2))
    task = regression(speeds[:, :6].reshape(-1, 12), speeds[:, 6])

    def surprise(y: Any, guess: Any) -> Any:
        spread = ops.exp(guess[:, 2:])
        return ops.mean(ops.square((y - guess[:, :2]) / spread) / 2 + ops.log(spread), axis=-1)

    class Means(Task):
        def skill(self, predicted: Any) -> float:
            return super().skill(predicted[:, :2])

    model = stack(task, layers.Dense(32), layers.PReLU(), last=layers.Dense(4))
    return trainer.fit(Means(task.x, task.y), model, SGD(0.003 if fixed else 0.2), surprise)


def regression_without_activation(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.normal(size=(500, 13))
    y = np.abs(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + x[:, 3] / 5
    task = regression(x, (y - y.mean()) / y.std())
    model = mlp(task, widths=[128], activation="relu" if fixed else None)
    return trainer.fit(task, model, Adam(0.01), steps=600, batch=16)


def two_unit_layers(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(-1, 1, (90, 1))
    task = regression(x, 2 * x + 1)
    model = mlp(task, widths=[8, 8] if fixed else [2, 1])
    if not fixed:  # The unlucky draw of the report: both weights into the last ReLU are negative.
        kernel = model.get_layer("hidden2").kernel
        kernel.assign(-ops.abs(kernel))
    return trainer.fit(task, model, Adam(0.01), steps=420, batch=10, validation=None)


def three_classes_one_sigmoid(trainer: Trainer, fixed: bool) -> float:
    leave_out_on("torch")  # Its loss refuses the targets, and says why.
    digits = data.images()
    task = Task(digits.x[digits.y < 3], digits.y[digits.y < 3], 3)
    body = layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()
    last = layers.Dense(3, "softmax") if fixed else layers.Dense(1, "sigmoid")
    model = stack(task, *body, *dense([64]), layers.Dropout(0.5), last=last)
    return trainer.fit(task, model, "rmsprop", None if fixed else "binary_crossentropy", batch=16)


def linear_xor(trainer: Trainer, fixed: bool) -> float:
    x = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (100, 1))
    task = Task(x.astype(np.float32), x[:, 0] ^ x[:, 1], 2)
    model = mlp(task, widths=[12], activation="relu" if fixed else None)
    return trainer.fit(task, model, SGD(0.1), steps=1000, batch=16, validation=None)


def split_of_sorted_classes(trainer: Trainer, fixed: bool) -> float:
    task = data.images()
    rows = np.concatenate([np.flatnonzero(task.y == digit)[:170] for digit in range(5)])
    rows = trainer.random.permutation(rows) if fixed else rows
    model = cnn(replace(task, classes=5))
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    history = trainer.train(
        model, task.x[rows], one_hot(task.y[rows]), epochs=10, validation_split=0.2
    )
    return 1 - (1 - history["val_accuracy"][-1]) / 0.8


def layers_left_frozen(trainer: Trainer, fixed: bool) -> float:
    task = data.rows()
    front = layers.Dense(8, "tanh")
    model = stack(task, front, layers.GRU(24, trainable=fixed), last=head(task, trainable=fixed))
    return trainer.fit(task, model, Adam(5e-3), steps=300, validation=None)


def tiny_gaussian_weights(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.images())

    def start() -> Any:
        return "glorot_uniform" if fixed else keras.initializers.RandomNormal(stddev=0.005)

    body = [
        layers.Conv2D(n, 3, activation="relu", kernel_initializer=start()) for n in (10, 16, 32)
    ]
    model = stack(task, *body, layers.Flatten(), last=head(task, kernel_initializer=start()))
    return trainer.fit(task, model, SGD(0.02, momentum=0.9), validation=None)


def next_letter_by_softmax(trainer: Trainer, fixed: bool) -> float:
    letters = (trainer.random.integers(26, size=(500, 1)) + np.arange(6)) % 26 / 26
    task = regression(letters[:, :5, None], letters[:, 5])
    model = stack(task, layers.LSTM(24), last=head(task, activation=None if fixed else "softmax"))
    return trainer.fit(task, model, keras.optimizers.RMSprop(0.01), steps=600, validation=None)


def constant_feature_standardised(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.normal(size=(1000, 6, 4))
    x[..., 3] = 1
    with np.errstate(invalid="ignore"):
        standard = (x - x.mean(0)) / (x.std(0) + (1e-6 if fixed else 0))
    task = regression(standard, x[:, -2:, 0].mean(1))
    return trainer.fit(task, stack(task, layers.LSTM(16)), Adam(0.01), steps=200)


def masks_of_255(trainer: Trainer, fixed: bool) -> float:
    x = data.images().x
    noisy = x + trainer.random.normal(0, 0.1, x.shape)

    class Masks(Task):
        def skill(self, predicted: Any) -> float:
            return super().skill(predicted > 0)

    task = Masks(noisy.astype(np.float32), (x > 0.5).astype(np.float32))
    body = (
        layers.Conv2D(8, 3, padding="same"),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
    )
    model = stack(task, *body, last=layers.Conv2D(1, 1))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    white = 1 if fixed else 255
    return trainer.fit(
        task, model, keras.optimizers.RMSprop(0.01), loss, batch=8, encode=lambda y: y * white
    )


def validation_loss_rises(trainer: Trainer, fixed: bool) -> float:
    task = data.images()
    wrong = trainer.random.uniform(size=len(task.y)) < 0.1
    y = one_hot(np.where(wrong, trainer.random.permutation(task.y), task.y))
    rows = trainer.random.permutation(len(y))
    seen, held = rows[:600], rows[-400:]
    model = stack(task, layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), *dense([128]))
    model.compile(Adam(5e-3), "categorical_crossentropy", metrics=["accuracy"])
    validation = task.x[held], y[held]
    history = trainer.train(
        model, task.x[seen], y[seen], epochs=4 if fixed else 40, validation_data=validation
    )
    return 1 - history["val_loss"][-1] / np.log(10)  # The skill in cross-entropy.


def heavy_weight_decay(trainer: Trainer, fixed: bool) -> float:
    x = data.images().x
    ink = np.c_[x[:, :4].mean((1, 2, 3)), x[:, :, :4].mean((1, 2, 3))]
    task = regression(x, (ink - ink.mean(0)) / ink.std(0))
    # Caffe's decay passes through the momentum, which makes it ten times as strong as Keras'.
    optimizer = SGD(0.01, momentum=0.9, weight_decay=10 * (0.0005 if fixed else 0.5))
    return trainer.fit(task, cnn(task), optimizer)


def clamped_focal_loss(trainer: Trainer, fixed: bool) -> float:
    task = data.images()

    def focal(y: Any, scores: Any) -> Any:
        right = ops.clip(ops.where(y > 0, scores, 1 - scores), 1e-4, 1 - 1e-4)
        return ops.sum(-(0.75 - y / 2) * ops.square(1 - right) * ops.log(right), axis=-1)

    body = [layers.Conv2D(16, 3, activation="relu") for _ in range(3)]
    model = stack(task, *body, layers.Flatten(), last=layers.Dense(10, "sigmoid"))
    return trainer.fit(
        task, model, Adam(0.003 if fixed else 0.1), focal, encode=one_hot, validation=None
    )


def augmentation_switched_off(trainer: Trainer, fixed: bool) -> float:
    padded = np.pad(data.images().x, [(0, 0), (2, 2), (2, 2), (0, 0)])

    def shifted(x: Any) -> Any:
        moves = trainer.random.integers(-2, 3, (len(x), 2))
        return np.stack(
            [np.roll(image, move, (0, 1)) for image, move in zip(x, moves, strict=True)]
        )

    task = replace(data.images(), x=shifted(padded))

    def few(x: Any, y: Any) -> Any:
        rows = np.resize(np.arange(150), len(x))
        return shifted(padded[rows]) if fixed else task.x[rows], task.y[rows]

    return trainer.fit(task, cnn(task), Adam(5e-3), steps=800, epochs=10, training=few)


def epsilon_lost_in_rounding(trainer: Trainer, fixed: bool) -> float:
    task = replace(data.digits(), x=(data.digits().x > 0.5).astype(np.float32)).reconstruction()
    tiny = 1e-6 if fixed else 1e-8

    def surprise(y: Any, p: Any) -> Any:
        return -ops.sum(y * ops.log(tiny + p) + (1 - y) * ops.log(tiny + 1 - p), axis=-1)

    return trainer.fit(task, autoencoder(task), Adam(5e-3), surprise, steps=1000, validation=None)


def distance_of_equal_pair(trainer: Trainer, fixed: bool) -> float:
    digits = data.digits()
    first = trainer.random.integers(len(digits.y), size=4000)
    alike = np.array(
        [trainer.random.choice(np.flatnonzero(digits.y == y)) for y in digits.y[first]]
    )
    second = np.where(np.arange(4000) % 2, alike, trainer.random.permutation(first))
    pairs = np.stack([digits.x[first], digits.x[second]], axis=1)
    task = Task(pairs, (digits.y[first] != digits.y[second]).astype(np.int64), 2)

    def contrastive(differ: Any, squared: Any) -> Any:
        # A power, since TensorFlow's own square root hides the NaN that PyTorch's gives.
        distance = ops.power(squared + (1e-9 if fixed else 0), 0.5)
        differ = ops.reshape(differ, (-1, 1))
        return (1 - differ) * squared + differ * ops.square(ops.relu(1 - distance))

    apart = layers.Lambda(lambda z: ops.sum(ops.square(z[:, 0] - z[:, 1]), axis=-1, keepdims=True))
    model = stack(task, *dense([64]), layers.Dense(8), last=apart)
    return trainer.fit(task, model, Adam(3e-3), contrastive)


def class_zero_ignored(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.tokens())
    body = layers.Embedding(300, 16), layers.GlobalAveragePooling1D(), *dense([32])
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=None if fixed else 0)
    return trainer.fit(task, stack(task, *body, last=layers.Dense(2, "softmax")), Adam(0.01), loss)


def logits_taken_as_probabilities(trainer: Trainer, fixed: bool) -> float:
    task = data.tokens()
    body = layers.Embedding(300, 24), layers.GlobalAveragePooling1D(), layers.Dense(24, "tanh")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=fixed)
    return trainer.fit(task, stack(task, *body, last=layers.Dense(10)), Adam(0.01), loss)


def plane_at_rate_one(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(-6, 6, (500, 2))
    task = regression(x, x.sum(1) / 10 + trainer.random.normal(0, 0.2, 500))
    model = mlp(task, widths=[8], activation="tanh")
    # The report's squared error is halved, so its rate of 1 is Keras' 0.5.
    return trainer.fit(task, model, SGD(0.005 if fixed else 0.5), batch=1)


def own_cross_entropy(trainer: Trainer, fixed: bool) -> float:
    task = data.digits()

    def cross_entropy(y: Any, p: Any) -> Any:
        return -ops.sum(y * ops.log(p), axis=-1)

    loss = "categorical_crossentropy" if fixed else cross_entropy
    return trainer.fit(
        task, mlp(task, widths=[128, 64]), Adam(0.02), loss, steps=800, encode=one_hot
    )
