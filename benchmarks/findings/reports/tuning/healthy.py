"""Trainings that look odd, and learn."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import Adam

from benchmarks.findings import data
from benchmarks.findings.backend import tensorflow
from benchmarks.findings.data import Task
from benchmarks.findings.networks import autoencoder, dense, head, mlp, stack
from benchmarks.findings.reports.training import Trainer, one_hot, regression


def batches_of_one(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, mlp(task), steps=1500, batch=1)


def augmentation_layers(trainer: Trainer) -> float:
    task = data.images()
    front = layers.RandomTranslation(0.1, 0.1), layers.GaussianNoise(0.1)
    body = layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dropout(0.3)
    return trainer.fit(task, stack(task, *front, *body), Adam(3e-3))


def mixup(trainer: Trainer) -> float:
    def mixed(x: Any, y: Any) -> Any:
        share = trainer.random.beta(1, 1, (len(x), 1))
        return share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1]

    task = data.digits()
    return trainer.fit(
        task, mlp(task), Adam(3e-3), "categorical_crossentropy", encode=one_hot, training=mixed
    )


def class_weights(trainer: Trainer) -> float:
    digits = data.digits()
    task = Task(digits.x, (digits.y == 3).astype(np.int64), 2)
    return trainer.fit(task, mlp(task), Adam(3e-3), steps=600, class_weight={0: 1.0, 1: 20.0})


def adversarial_pair(trainer: Trainer) -> float:
    """The skill is the share of the gap to the data's means and spreads that was closed."""
    tf = tensorflow()
    real = trainer.random.normal([2, -1], [0.5, 0.3], (3200, 2)).astype(np.float32)
    noise = trainer.random.normal(size=(3200, 4)).astype(np.float32)

    class Pair(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.forger = keras.Sequential([keras.Input((4,)), *dense([32]), layers.Dense(2)])
            judging = *dense([32, 32], "leaky_relu"), layers.Dense(1, "sigmoid")
            self.judge = keras.Sequential([keras.Input((2,)), *judging])
            self.forging, self.judging = Adam(1e-3, beta_1=0.5), Adam(3e-3, beta_1=0.5)
            self.built = True

        def train_step(self, batch: Any) -> dict[str, Any]:
            with tf.GradientTape(persistent=True) as tape:
                fake, true = self.judge(self.forger(batch[0])), self.judge(batch[1])
                forged = -ops.mean(ops.log(fake + 1e-6))
                judged = -ops.mean(ops.log(true + 1e-6) + ops.log(1 - fake + 1e-6))
            for optimizer, loss, net in (
                (self.forging, forged, self.forger),
                (self.judging, judged, self.judge),
            ):
                optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
            return {"g_loss": forged, "d_loss": judged}

    def gap() -> float:
        made = ops.convert_to_numpy(model.forger(noise))
        return float(np.hypot(made.mean(0) - real.mean(0), made.std(0) - real.std(0)).mean())

    model = Pair()
    before = gap()
    model.compile()
    trainer.train(model, noise, real, epochs=10)
    return 1 - gap() / before


def q_learning_by_single_fits(trainer: Trainer) -> float:
    """Walks a corridor to either end, one `fit` a batch. The skill is R² of the action values."""
    cells = np.eye(7, dtype=np.float32)
    model = keras.Sequential([keras.Input((7,)), *dense([32]), layers.Dense(2)])
    model.compile(Adam(0.02), "mse")
    for _ in range(70):
        at, action = trainer.random.integers(1, 6, 32), trainer.random.integers(2, size=32)
        values, reached = ops.convert_to_numpy(model(cells)).copy(), at + 2 * action - 1
        worth = np.r_[1, 0.8 * values[1:6].max(1), 5]
        targets = values[at]
        targets[np.arange(32), action] = worth[reached]
        trainer.train(model, cells[at], targets)
    worth = np.r_[1, 5 * 0.8 ** np.arange(5, -1, -1)]
    true = np.c_[worth[:5], worth[2:]]
    return 1 - np.mean((ops.convert_to_numpy(model(cells))[1:6] - true) ** 2) / true.var()


def autoencoder_on_grey_levels(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(task, autoencoder(task), Adam(5e-3), "binary_crossentropy", steps=600)


def raw_pixels_into_rescaling(trainer: Trainer) -> float:
    task = data.images().scaled(255)
    body = layers.Rescaling(1 / 255), layers.Conv2D(16, 3, activation="relu"), layers.Flatten()
    return trainer.fit(task, stack(task, *body))


def raw_features_into_normalization(trainer: Trainer) -> float:
    task = data.labelled("wine")
    norm = layers.Normalization(mean=task.x.mean(0), variance=task.x.var(0))
    return trainer.fit(task, stack(task, norm, *dense([32])), Adam(3e-3))


def targets_in_the_tens(trainer: Trainer) -> float:
    task = data.friedman()
    task = replace(task, y=22 + 9 * task.y)
    return trainer.fit(task, mlp(task, widths=[64, 64]), "rmsprop", "mae", steps=1000, batch=16)


def heavy_tailed_noise(trainer: Trainer) -> float:
    def with_outliers(x: Any, y: Any) -> Any:
        return x, y + 0.2 * trainer.random.standard_t(2, y.shape)

    task = data.friedman()
    return trainer.fit(
        task, mlp(task), Adam(3e-3), "huber", steps=600, batch=16, training=with_outliers
    )


def counts_by_poisson_loss(trainer: Trainer) -> float:
    """Its loss is negative, and rightly so."""
    base = data.friedman()
    task = regression(base.x, trainer.random.poisson(np.exp(2.5 + base.y / 2)))
    model = stack(task, *dense([32]), last=head(task, activation="exponential"))
    return trainer.fit(task, model, Adam(5e-3), "poisson", steps=600)
