"""Trainings that look odd, and learn."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adam

from benchmarks.findings import data
from benchmarks.findings.backend import tensorflow
from benchmarks.findings.networks import autoencoder, cnn, dense, mlp, stack
from benchmarks.findings.reports.training import Trainer, one_hot, two_classes


def batches_of_two(trainer: Trainer) -> float:
    task = two_classes(data.images())
    return trainer.fit(task, cnn(task), Adam(2e-3), steps=1200, batch=2)


def augmented_training_data(trainer: Trainer) -> float:
    def jittered(x: Any, y: Any) -> Any:
        gain = trainer.random.uniform(0.5, 1.5, (len(x), 1, 1, 1))
        kept = trainer.random.uniform(size=x.shape) > 0.2
        return gain * x * kept + trainer.random.normal(0, 0.2, x.shape), y

    task = data.images()
    return trainer.fit(task, cnn(task), Adam(3e-3), training=jittered)


def label_smoothing(trainer: Trainer) -> float:
    task, loss = data.digits(), keras.losses.CategoricalCrossentropy(label_smoothing=0.3)
    return trainer.fit(task, mlp(task), Adam(3e-3), loss, encode=one_hot)


def warm_restarts(trainer: Trainer) -> float:
    task = data.digits()
    rate = keras.optimizers.schedules.CosineDecayRestarts(0.1, 100, t_mul=2.0)
    return trainer.fit(task, mlp(task), SGD(rate, momentum=0.9), steps=700)


def policy_gradient(trainer: Trainer) -> float:
    """A bandit that pays for naming a digit; the loss is weighted by signed advantages."""
    task = data.digits()
    model = mlp(task, activation="tanh")
    model.compile(Adam(2e-3), "sparse_categorical_crossentropy")
    for states, best in zip(
        *(np.split(a, 70) for a in task.batches(70, 256, trainer.seed)), strict=True
    ):
        policy = ops.convert_to_numpy(model(states))
        actions = np.argmax(np.log(policy + 1e-9) + trainer.random.gumbel(size=policy.shape), -1)
        rewards = (actions == best).astype(np.float32)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        trainer.train(model, states, actions, sample_weight=advantages, batch_size=64)
    return task.skill(ops.convert_to_numpy(model(task.test()[0])))


def reinforce_with_own_loss(trainer: Trainer) -> float:
    """Targets hold each sampled action's reward less a baseline, so the loss takes either sign."""
    task = data.wine()

    def policy_loss(advantages: Any, logits: Any) -> Any:
        return -ops.sum(advantages * ops.log_softmax(logits), axis=-1)

    def play() -> Any:
        states, best = task.batches(300, 32, trainer.seed)
        for x, y in zip(np.split(states, 300), np.split(best, 300), strict=True):
            actions = np.argmax(act(x) + trainer.random.gumbel(size=(32, 3)), axis=-1)
            yield x, np.eye(3, dtype=np.float32)[actions] * ((actions == y) - 0.5)[:, None]

    model = stack(task, *dense([32], "tanh"), last=layers.Dense(3))
    act = tensorflow().function(model)
    model.compile(Adam(3e-3), policy_loss)
    trainer.train(model, play(), steps_per_epoch=60, epochs=5, shuffle=False)
    return task.skill(ops.convert_to_numpy(model(task.test()[0])))


def denoising_autoencoder(trainer: Trainer) -> float:
    task = data.digits().reconstruction()

    def noisy(x: Any, y: Any) -> Any:
        return x + trainer.random.normal(0, 0.2, x.shape), y

    return trainer.fit(task, autoencoder(task), Adam(5e-3), steps=600, training=noisy)


def raw_features_into_batch_norm(trainer: Trainer) -> float:
    task = data.labelled("breast_cancer")
    return trainer.fit(task, stack(task, layers.BatchNormalization(), *dense([32])), steps=1000)


def targets_in_the_hundreds(trainer: Trainer) -> float:
    task = data.friedman()
    task = replace(task, y=150 + 60 * task.y)
    return trainer.fit(task, mlp(task), Adam(0.01), steps=800)


def noisy_labels(trainer: Trainer) -> float:
    def mislabelled(x: Any, y: Any) -> Any:
        wrong = trainer.random.uniform(size=len(y)) < 0.5
        return x, np.where(wrong, trainer.random.permutation(y), y)

    task = data.digits()
    return trainer.fit(task, mlp(task), Adam(3e-3), training=mislabelled, validation=mislabelled)


def hinge_on_signed_labels(trainer: Trainer) -> float:
    task = data.cancer()
    model = stack(task, *dense([32]), last=layers.Dense(1))
    trainer.fit(task, model, loss=keras.losses.Hinge(), encode=lambda y: 2.0 * y[:, None] - 1)
    return task.skill(ops.convert_to_numpy(model(task.test()[0])) > 0)


def heavy_dropout(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, mlp(task, [layers.Dropout(0.7)], [128, 64]), Adam(3e-3))
