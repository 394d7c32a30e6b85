"""Trains a case with LayerLens, and measures how well it learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

import tb_layerlens as ll
from benchmarks.findings.backend import leave_out_on, tensorflow
from benchmarks.findings.data import Task
from benchmarks.findings.networks import dense, stack
from tb_layerlens.records.measurement import Array

_NOISE = 8


@dataclass(frozen=True)
class Trainer:
    """Each method returns the skill reached, as `Task.skill` defines it."""

    log_dir: str
    seed: int
    compiled: dict[bool, tuple[Any, list[Array]]]
    """The case's models from an earlier seed, with their optimizers' first state."""

    def fit(
        self,
        task: Task,
        model: Any,
        optimizer: Any = None,
        *,
        steps: int = 200,
        batch: int = 32,
        loss: Any = None,
        callbacks: Sequence[Any] = (),
        spoil: Callable[[Array, Array], None] | None = None,
        logged: bool = True,
        **compiling: Any,
    ) -> float:
        x, y = task.batches(steps, batch, self.seed)
        if spoil:
            spoil(x.reshape(steps, batch, *x.shape[1:]), y.reshape(steps, batch, *y.shape[1:]))
        if logged not in self.compiled:
            optimizer = optimizer or keras.optimizers.Adam(3e-3)
            own = model if logged else keras.models.clone_model(model)
            own.compile(optimizer, loss or _usual_loss(task), **compiling)
            own.optimizer.build(own.trainable_variables)
            self.compiled[logged] = own, [np.array(v) for v in own.optimizer.variables]
        # Tracing takes longer than training, so later seeds borrow the first one's traced model.
        traced, untouched = self.compiled[logged]
        _assign(traced.variables, model.variables)
        _assign(traced.optimizer.variables, untouched)
        watchers = [
            *callbacks,
            *([ll.LayerLens(self.log_dir, initial_step=0, strict=True)] * logged),
        ]
        traced.fit(x, y, batch_size=batch, shuffle=False, verbose=0, callbacks=watchers)
        _assign(model.variables, traced.variables)
        return task.skill(keras.ops.convert_to_numpy(model(task.test()[0])))

    def loop(
        self, task: Task, model: Any, *, steps: int = 150, passes_number: bool = False
    ) -> float:
        """A hand-written loop. A Python number among a step's arguments makes it retrace."""
        tf = tensorflow()
        optimizer, loss = keras.optimizers.Adam(3e-3), keras.losses.get(_usual_loss(task))

        @tf.function
        def train_step(x: Any, y: Any, weight: Any) -> Any:
            with tf.GradientTape() as tape:
                value = weight * tf.reduce_mean(loss(y, model(x, training=True)))
            optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
            return value

        batches = (np.split(part, steps) for part in task.batches(steps, 32, self.seed))
        with ll.watch(train_step, self.log_dir, model=model, strict=True) as step:
            for at, (x, y) in enumerate(zip(*batches, strict=True)):
                step(tf.constant(x), tf.constant(y), 1 - passes_number * at / 100)
        return task.skill(keras.ops.convert_to_numpy(model(task.test()[0])))

    def gan(self, task: Task, rate: float = 1e-3, steps: int = 400, **options: Any) -> float:
        """The skill is the share of the gap to the data's means and spreads that was closed."""
        generator = keras.Sequential(
            [keras.Input((_NOISE,)), *dense([48, 48], **options), keras.layers.Dense(*task.shape)],
            name="generator",
        )
        leaky = dense([48, 48], "leaky_relu")
        critic = stack(task, *leaky, last=keras.layers.Dense(1, name="verdict"))
        critic.name = "critic"
        noise = np.random.default_rng(0).normal(size=(512, _NOISE)).astype(np.float32)

        def gap() -> float:
            made = keras.ops.convert_to_numpy(generator(noise))
            return float(
                np.hypot(made.mean(0) - task.x.mean(0), made.std(0) - task.x.std(0)).mean()
            )

        before = gap()
        model = _Gan(generator, critic, rate)
        model.compile()
        watcher = ll.LayerLens(self.log_dir, strict=True)
        real = task.batches(steps, 32, self.seed)[0]
        model.fit(real, batch_size=32, shuffle=False, verbose=0, callbacks=[watcher])
        return 1 - gap() / before


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.asarray(value))


def _usual_loss(task: Task) -> str:
    if not task.classes:
        return "mse"
    return "binary_crossentropy" if task.classes == 2 else "sparse_categorical_crossentropy"


class _Gan(keras.Model):
    def __init__(self, generator: Any, critic: Any, rate: float) -> None:
        super().__init__()
        leave_out_on("jax", "torch")
        self.generator, self.critic = generator, critic
        self.optimizers = [keras.optimizers.Adam(rate, beta_1=0.5) for _ in range(2)]
        self.noise = keras.random.SeedGenerator()
        self.built = True

    def train_step(self, real: Any) -> dict[str, Any]:
        tf = tensorflow()
        noise = keras.random.normal((tf.shape(real)[0], _NOISE), seed=self.noise)
        with tf.GradientTape() as forging, tf.GradientTape() as judging:
            fake = self.critic(self.generator(noise))
            forger_loss = tf.reduce_mean(tf.nn.softplus(-fake))
            critic_loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real)))
        parts = (forging, forger_loss, self.generator), (judging, critic_loss, self.critic)
        gradients = [tape.gradient(loss, net.trainable_weights) for tape, loss, net in parts]
        for optimizer, own, (_, _, net) in zip(self.optimizers, gradients, parts, strict=True):
            optimizer.apply(own, net.trainable_weights)
        return {"generator_loss": forger_loss, "critic_loss": critic_loss}
