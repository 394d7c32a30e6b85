"""Trainings that fail as reported, or learn if `fixed`. `__init__` gives sources and causes."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adam

from benchmarks.findings import data
from benchmarks.findings.data import Task
from benchmarks.findings.networks import (
    cnn,
    dense,
    head,
    mlp,
    stack,
    transformer,
)
from benchmarks.findings.reports.training import Trainer, regression, two_classes


def majority_by_softmax(trainer: Trainer, fixed: bool) -> float:
    bits = trainer.random.integers(2, size=(200, 3))
    task = Task(bits.astype(np.float32), (bits.sum(1) > 1).astype(np.int64), 2)
    model = stack(task, *dense([10]), last=layers.Dense(1, "sigmoid" if fixed else "softmax"))
    return trainer.fit(task, model, "rmsprop", steps=1200, batch=18, validation=None)


def rate_too_small(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.digits())
    return trainer.fit(task, mlp(task), SGD(0.05 if fixed else 1e-5, momentum=0.9))


def holes_in_ground_truth(trainer: Trainer, fixed: bool) -> float:
    x = data.images().x
    task = Task(x, (x + np.roll(x, 1, axis=1)) / 2)

    def with_holes(x: Any, y: Any) -> Any:
        y[trainer.random.choice(len(y), 2), 3, 4] = 0 if fixed else np.nan
        return x, y

    body = layers.Conv2D(8, 3, padding="same", activation="relu")
    model = stack(task, body, last=layers.Conv2D(1, 3, padding="same"))
    return trainer.fit(task, model, Adam(3e-3), batch=8, training=with_holes)


def large_hidden_biases(trainer: Trainer, fixed: bool) -> float:
    task = data.friedman()
    biases = keras.initializers.Constant(0 if fixed else 10)
    model = mlp(task, widths=[24], activation="sigmoid", bias_initializer=biases)
    return trainer.fit(task, model, SGD(0.02, momentum=0.5))


def sum_through_sigmoid(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(-3, 3, (500, 2))
    task, activation = regression(x, x.sum(1)), None if fixed else "sigmoid"
    model = stack(task, *dense([4], activation), last=head(task, activation=activation))
    return trainer.fit(task, model, SGD(0.005 if fixed else 0.1), batch=4, validation=None)


def slow_linear_regression(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(1, 4, 100)
    task = regression(np.c_[x, np.ones(100)], 10 * x).standardised()
    model = mlp(task, widths=[3], activation="sigmoid")
    return trainer.fit(task, model, SGD(0.01 if fixed else 1e-6), batch=4)


def raw_pixels(trainer: Trainer, fixed: bool) -> float:
    task = data.images().scaled(1 if fixed else 255)
    return trainer.fit(task, cnn(task), SGD(0.03, momentum=0.9), steps=300)


def heavy_penalty(trainer: Trainer, fixed: bool) -> float:
    task = data.labelled("iris").standardised()
    penalty = None if fixed else keras.regularizers.L2(1.0)
    body = dense([16], "sigmoid", kernel_regularizer=penalty)
    model = stack(task, *body, last=head(task, kernel_regularizer=penalty))
    return trainer.fit(task, model, SGD(0.05, momentum=0.9), validation=None)


def batch_norm_on_single_examples(trainer: Trainer, fixed: bool) -> float:
    x = data.images().x
    # Scans differ in brightness and contrast, which each example's own statistics take out.
    each = (len(x), 1, 1, 1)
    scans = x * trainer.random.uniform(0.3, 2, each) + trainer.random.uniform(-2, 2, each)
    task = Task(scans.astype(np.float32), (x > 0.5).astype(np.float32))
    norm = layers.GroupNormalization(8) if fixed else layers.BatchNormalization(momentum=0.9)
    body = layers.Conv2D(8, 1), norm, layers.ReLU()
    model = stack(task, *body, last=layers.Conv2D(1, 1, activation="sigmoid"))
    return trainer.fit(task, model, Adam(0.01), "binary_crossentropy", steps=500, batch=1)


def nans_in_two_images(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.images())

    def spoiled(x: Any, y: Any) -> Any:
        x[trainer.random.choice(len(x), 2), 2:4, 5] = 0 if fixed else np.nan
        return x, y

    return trainer.fit(task, cnn(task, activation="leaky_relu"), "rmsprop", training=spoiled)


def all_labels_one(trainer: Trainer, fixed: bool) -> float:
    times = data.friedman()
    task = Task(times.x, (times.y[:, 0] > 0).astype(np.int64), 2)

    def labelled(x: Any, y: Any) -> Any:
        return x, y if fixed else np.ones_like(y)

    return trainer.fit(task, stack(task), SGD(0.1), training=labelled, validation=labelled)


def rate_of_a_larger_batch(trainer: Trainer, fixed: bool) -> float:
    task = data.friedman()
    rate = 0.04 / (8 if fixed else 1)
    warming = keras.optimizers.schedules.PolynomialDecay(rate / 10, 200, rate)
    return trainer.fit(task, mlp(task), SGD(warming, 0.9), steps=800, batch=2, validation=None)


def lstm_as_output(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(size=(500, 4, 5))
    task = regression(x, 20 * x[:, -1, 0] - 9)
    model = stack(task, layers.LSTM(16)) if fixed else stack(task, last=layers.LSTM(1))
    return trainer.fit(task, model, SGD(0.02), validation=None)


def dice_at_high_rate(trainer: Trainer, fixed: bool) -> float:
    x = data.images().x
    task = Task(x, ((x > 0.9) & (np.roll(x, 1, axis=2) > 0.9)).astype(np.float32))
    body = [layers.Conv2D(12, 3, padding="same", activation="relu") for _ in range(3)]
    model = stack(task, *body, last=layers.Conv2D(1, 1, activation="sigmoid"))
    return trainer.fit(task, model, Adam(0.003 if fixed else 0.1), "dice", batch=10)


def relu_on_logits(trainer: Trainer, fixed: bool) -> float:
    task = data.digits()
    model = stack(task, *dense([64, 64]), last=layers.Dense(10, None if fixed else "relu"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return trainer.fit(task, model, Adam(0.01), loss, batch=64)


def broadcast_in_loss(trainer: Trainer, fixed: bool) -> float:
    x = trainer.random.uniform(size=(125, 1))
    task = regression(x, 5 * x + 2 + trainer.random.normal(0, 0.1, x.shape))

    class Regressor(keras.Sequential):
        """Its own loss, since Keras gives a compiled one targets of the predictions' rank."""

        def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
            return ops.sum(ops.square(y - y_pred))

    model = Regressor([keras.Input(task.shape), layers.Dense(1)])
    encode = (lambda y: y) if fixed else np.ravel
    return trainer.fit(task, model, Adam(0.05), batch=100, encode=encode, validation=None)


def validation_prepared_otherwise(trainer: Trainer, fixed: bool) -> float:
    task = data.digits()
    x, y = task.test()
    held = (x, y) if fixed else (255 * x, x[:, -1].astype(np.int64))
    model = mlp(task)
    trainer.fit(task, model, validation=lambda *_: held)
    return 1 - np.mean(np.argmax(ops.convert_to_numpy(model(held[0])), axis=-1) != held[1]) / 0.9


def unshuffled_split(trainer: Trainer, fixed: bool) -> float:
    task = data.labelled("iris").standardised()
    rows = trainer.random.permutation(150) if fixed else np.arange(150)
    model = mlp(task)
    model.compile(Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = trainer.train(
        model, task.x[rows], task.y[rows], batch_size=10, epochs=15, validation_split=1 / 3
    )
    return 1 - (1 - history["val_accuracy"][-1]) * 1.5


def collapsed_embeddings(trainer: Trainer, fixed: bool) -> float:
    digits = data.digits()
    task = replace(
        digits, x=(digits.x + trainer.random.normal(0, 0.2, digits.x.shape)).astype(np.float32)
    )

    def hardest_triplets(labels: Any, points: Any) -> Any:
        apart = ops.sqrt(ops.sum(ops.square(points[:, None] - points), axis=-1) + 1e-12)
        alike = ops.equal(ops.reshape(labels, (-1, 1)), ops.reshape(labels, (1, -1)))
        friend = ops.max(ops.where(alike, apart, 0.0), axis=1)
        stranger = ops.min(ops.where(alike, 1e3, apart), axis=1)
        return ops.relu((friend - stranger) / (ops.mean(stranger) if fixed else 1) + 0.5)

    model = stack(task, *dense([64, 64]), last=layers.Dense(8))
    trainer.fit(task, model, Adam(0.003 if fixed else 0.05), hardest_triplets, steps=600, batch=64)
    points = ops.convert_to_numpy(model(task.x))
    centres = np.stack([points[task.y == digit].mean(0) for digit in range(10)])
    return task.skill(
        -np.linalg.norm(ops.convert_to_numpy(model(task.test()[0]))[:, None] - centres, axis=-1)
    )


def encoder_at_high_rate(trainer: Trainer, fixed: bool) -> float:
    task = data.tokens()
    return trainer.fit(
        task, transformer(task), keras.optimizers.AdamW(0.003 if fixed else 0.3), steps=300
    )


def sorted_training_data(trainer: Trainer, fixed: bool) -> float:
    task = two_classes(data.tokens())

    def ordered(x: Any, y: Any) -> Any:
        rows = np.arange(len(y)) if fixed else np.argsort(-y, kind="stable")
        return x[rows], y[rows]

    return trainer.fit(
        task, transformer(task), Adam(3e-3), steps=300, epochs=1, training=ordered, shuffle=False
    )


def rate_leaps_on_resuming(trainer: Trainer, fixed: bool) -> float:
    task = data.digits()

    def rate(epoch: int) -> float:
        last = 10 if epoch < 10 else 100
        return 0.002 if fixed and epoch >= 10 else 0.12 * (1 - epoch / last) ** 0.9

    losses = []
    callbacks = [
        keras.callbacks.LearningRateScheduler(rate),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs["loss"])),
    ]
    optimizer = SGD(momentum=0.9, nesterov=True)
    skill = trainer.fit(
        task, mlp(task), optimizer, steps=1200, batch=16, epochs=12, callbacks=callbacks
    )
    return skill * min(1, losses[9] / losses[-1])  # Discounted by how far the loss rose again.


def recurrent_settings_on_transformer(trainer: Trainer, fixed: bool) -> float:
    task = data.tokens()
    optimizer = SGD(0.1) if fixed else SGD(20.0, global_clipnorm=0.25)
    return trainer.fit(task, transformer(task), optimizer, steps=600)
