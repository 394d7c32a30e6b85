"""Right answers for the capture tests: a hand-written tape and float64 NumPy."""

from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

import tb_layerlens as ll

BATCH = 6


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_stats(run, name, kind, step, array, rtol=2e-5):
    """`rtol` is relative to the largest magnitude, as the two sides round differently."""
    values = np.asarray(tf.convert_to_tensor(array)).astype("float64").ravel()
    stats = run.stats(name, kind, step)
    where = f"{kind} {name} at step {step}"
    assert (stats.count, stats.nan, stats.inf) == (values.size, 0, 0), where
    peak = np.abs(values).max()
    want = [values.min(), values.max(), values.mean(), values.std()]
    got = [stats.min, stats.max, stats.mean, stats.std]
    np.testing.assert_allclose(
        got, want, rtol=0, atol=rtol * peak + 1e-8 * bool(rtol), err_msg=where
    )
    np.testing.assert_allclose(
        stats.norm, np.linalg.norm(values), 4 * rtol + 1e-12, 1e-7, err_msg=where
    )
    if kind in ("activation", "weight", "update"):
        # Exact for small tensors. In a large one, rounding tips a few inputs of a ReLU over zero.
        assert abs(stats.zero - np.count_nonzero(values == 0)) <= values.size * rtol / 10, where
    if values.size <= 65_536:
        assert run.histogram(name, kind, step)[0].sum() == values.size, where


def assert_same_weights(one, other, atol=0.0):
    assert len(one) == len(other) > 0
    for left, right in zip(one, other, strict=True):
        np.testing.assert_allclose(left, right, rtol=0, atol=atol)


class WeightHistory(keras.callbacks.Callback):
    """The weights before each execution, and at the end."""

    def __init__(self):
        super().__init__()
        self.weights = []

    def on_train_batch_begin(self, batch, logs=None):
        self.weights.append(self.model.get_weights())

    def on_train_end(self, logs=None):
        self.weights.append(self.model.get_weights())


def chain(model, x, prefix=""):
    """Calls a Sequential's layers one by one."""
    seen = {}
    for layer in model.layers:
        if isinstance(layer, keras.Sequential):
            x, inner = chain(layer, x, f"{prefix}{layer.name}/")
            seen |= inner
        else:
            x = layer(x, training=True)
        seen[prefix + layer.name] = x
    return x, seen


def weights_by_path(model, prefix=""):
    found = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if layer is not getattr(model, "_functional", None):
            found |= weights_by_path(layer, f"{prefix}{layer.name}/")
    own = [*model._trainable_variables, *model._non_trainable_variables]
    return found | {prefix + weight.name: weight for weight in own}


def mlp():
    return keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(5, activation="tanh", name="hidden"),
            keras.layers.Dense(2, name="out"),
        ]
    )


def fresh(make):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(7)
    return make()


@dataclass
class Case:
    """Trains twice, with and without LayerLens, and checks every logged number of one step."""

    make: object = mlp
    forward: object = chain
    """`forward(model, x)` gives the prediction and every activation by name."""
    x: object = field(default_factory=lambda: normal(27, 4))
    y: object = field(default_factory=lambda: normal(27, 2, seed=1))
    loss: object = "mse"
    optimizer: object = lambda: keras.optimizers.Adam(0.01)
    compile: dict = field(default_factory=dict)
    fit: dict = field(default_factory=dict)
    masked: tuple = ()
    """The activations of which only the positions with a nonzero token count."""
    sample_weight: object = None
    paths: object = lambda model: {}
    """Weights by name, where `weights_by_path` cannot know them."""
    further: frozenset = frozenset()
    """Activations that may be logged too, which `forward` does not compute."""
    drift: float = 0.0
    rtol: float = 2e-5

    def model(self):
        model = fresh(self.make)
        model.compile(self.optimizer(), self.loss, **{"jit_compile": False, **self.compile})
        return model

    def train(self, *callbacks):
        model = self.model()
        options = {"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0, **self.fit}
        model.fit(self.x, self.y, callbacks=list(callbacks), **options)
        return model

    def check(self, log_dir, step=2, **options):
        history = WeightHistory()
        plain = self.train(history)
        lens = ll.LayerLens(log_dir, strict=True, **{"every": 2, **options})
        assert_same_weights(self.train(lens).get_weights(), plain.get_weights(), self.drift)
        run = ll.read(log_dir)
        self.check_step(run, step, plain, history.weights[step], history.weights[step + 1])
        return run

    def check_step(self, run, step, model, before, after):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        x, y = keras.tree.map_structure(lambda a: tf.identity(a[rows]), (self.x, self.y))
        sample_weight = None if self.sample_weight is None else self.sample_weight[rows]
        model.set_weights(before)
        with tf.GradientTape() as tape:
            for part in keras.tree.flatten(x):
                if part.dtype.is_floating:
                    tape.watch(part)
            prediction, seen = self.forward(model, x)
            loss = model.compute_loss(x, y, prediction, sample_weight)
        floats = {name: tensor for name, tensor in seen.items() if tensor.dtype.is_floating}
        weights = weights_by_path(model) | self.paths(model)
        trained = {name: weight for name, weight in weights.items() if weight.trainable}
        at_outputs, at_weights = tape.gradient(loss, (floats, trained))
        at_outputs = {name: one for name, one in at_outputs.items() if one is not None}
        at_weights = {name: one for name, one in at_weights.items() if one is not None}

        assert [name for name in run.names("activation") if name not in self.further] == list(seen)
        assert set(run.names("activation_gradient")) >= set(at_outputs)
        assert set(run.names("weight")) == set(run.names("update")) == set(weights)
        assert set(run.names("weight_gradient")) == set(at_weights)
        np.testing.assert_allclose(run.metrics(step)["loss"], float(loss), self.rtol)
        for kind, tensors in (("activation", seen), ("activation_gradient", at_outputs)):
            for name, tensor in tensors.items():
                tensor = getattr(tensor, "flat_values", tensor)
                if name in self.masked:
                    tensor = tensor[x != 0]
                assert_stats(run, name, kind, step, tensor, self.rtol)
        for name, gradient in at_weights.items():
            assert_stats(run, name, "weight_gradient", step, gradient, self.rtol)
        if not self.drift:
            for name, weight in weights.items():
                at = next(i for i, one in enumerate(model.weights) if one is weight)
                assert_stats(run, name, "weight", step, before[at], 1e-12)
                assert_stats(run, name, "update", step, after[at] - before[at], 1e-12)
