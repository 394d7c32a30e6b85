"""Trains a case as a user would, in epochs and with validation, and measures what it learned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from benchmarks.findings.backend import set_up_for_small_networks
from benchmarks.findings.data import Task
from tb_layerlens.records.measurement import Array

set_up_for_small_networks()

Examples = tuple[Array, Array]
Change = Callable[[Array, Array], Examples]


class Trainer:
    """One training's seed and callbacks. Making it resets Keras' names and random numbers."""

    def __init__(self, seed: int, watchers: Sequence[Any]) -> None:
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        self.seed, self.watchers = seed, list(watchers)
        self.random = np.random.default_rng(seed)

    def fit(
        self,
        task: Task,
        model: Any,
        optimizer: Any = "adam",
        loss: Any = None,
        *,
        steps: int = 400,
        batch: int = 32,
        epochs: int = 5,
        encode: Callable[[Array], Array] = lambda y: y,
        training: Change = lambda x, y: (x, y),
        validation: Change | None = lambda x, y: (x, y),
        callbacks: Sequence[Any] = (),
        **fitting: Any,
    ) -> float:
        """Returns `Task.skill` on the held-out examples, which also serve as validation data.

        `encode` turns all labels into targets. Then `training` and `validation` change one side's
        examples; None leaves validation out.
        """
        x, y = task.batches(steps // epochs, batch, self.seed)
        x, y = training(x, encode(y))
        held_x, held_y = task.test()
        if validation:
            held_x, held_y = fitting["validation_data"] = validation(held_x, encode(held_y))
        metrics = ["accuracy"] if task.classes and (not loss or isinstance(loss, str)) else []
        model.compile(optimizer, loss or _usual_loss(task), metrics=metrics)
        self.train(model, x, y, batch_size=batch, epochs=epochs, callbacks=callbacks, **fitting)
        return task.skill(keras.ops.convert_to_numpy(model(held_x)))

    def train(self, model: Any, *data: Any, callbacks: Sequence[Any] = (), **fitting: Any) -> Any:
        """Fits a compiled model, and returns its history."""
        callbacks = [*callbacks, *self.watchers]
        return model.fit(*data, verbose=0, callbacks=callbacks, **fitting).history


def regression(x: Array, y: Array) -> Task:
    return Task(np.asarray(x, np.float32), np.asarray(y, np.float32).reshape(len(y), -1))


def two_classes(task: Task) -> Task:
    """Whether a digit is five or more."""
    return replace(task, y=(task.y > 4).astype(np.int64), classes=2)


def one_hot(labels: Array) -> Array:
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def _usual_loss(task: Task) -> str:
    if not task.classes:
        return "mse"
    return "binary_crossentropy" if task.classes == 2 else "sparse_categorical_crossentropy"
