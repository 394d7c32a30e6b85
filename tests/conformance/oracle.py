"""Right answers for the tests of recording: the framework's own autodiff, and float64 NumPy."""

from dataclasses import dataclass, field

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tests.conformance.autodiff import BACKEND, Seen, differentiate

BATCH = 6
ROUNDING = 2e-6 if BACKEND == "jax" else 0.0
"""How far the weights may drift from those of a plain training. JAX compiles with XLA."""
# PyTorch has only the eager mode, and JAX's is too slow for more than one test.
MODES = {"graph": False, "eager": True} if BACKEND == "tensorflow" else {"usual": False}
both_modes = pytest.mark.parametrize("eager", MODES.values(), ids=MODES)
LOSS_SCALES = {
    "dynamic": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 64, 1),
    "fixed": lambda: keras.optimizers.SGD(loss_scale_factor=64),
}
both_loss_scales = pytest.mark.parametrize("optimizer", LOSS_SCALES.values(), ids=LOSS_SCALES)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


X, Y = normal(27, 4), normal(27, 2, seed=1)
TOKENS = np.random.default_rng(0).integers(1, 9, (27, 5)) * (
    np.arange(5) < np.arange(27)[:, None] % 4 + 2
)


def as_numpy(tensor):
    if not isinstance(tensor, np.ndarray):
        tensor = keras.ops.convert_to_numpy(tensor)
    return np.asarray(tensor).astype("float64")


def mode(eager):
    return {"run_eagerly": eager}


class Handwritten(keras.Model):
    """`parts` is the model's forward pass and the test's right answer at once."""

    def call(self, x):
        return self.parts(x)[0]


def parts(model, x):
    return model.parts(x)


def why(run, name, kind, step=2):
    with pytest.raises(KeyError) as error:
        run.stats(name, kind, step)
    return str(error.value)


def lens(log_dir, **options):
    return ll.LayerLens(log_dir, strict=True, **{"every": 2, **options})


def fit(model, *callbacks, **options):
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    return model.fit(X, Y, callbacks=list(callbacks), **options)


def documents(folder, topic, parsed):
    found = data_of(ll.read(folder)).documents(topic)
    return {one.step: parsed.from_json(one.body) for one in found}


def steps_of(model, count, *callbacks):
    model.fit(normal(count, 4), normal(count, 2), 1, verbose=0, callbacks=list(callbacks))


def assert_stats(run, name, kind, step, array, rtol=2e-5):
    """`rtol` is relative to the largest magnitude, as the two sides round differently."""
    values = as_numpy(array).ravel()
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
        self.states = []
        """With the seeds of dropout too."""

    def on_train_batch_begin(self, batch, logs=None):
        self.weights.append([*map(np.array, self.model.get_weights())])
        self.states.append([np.array(variable.numpy()) for variable in self.model.variables])

    def on_train_end(self, logs=None):
        self.weights.append([*map(np.array, self.model.get_weights())])


class Raising(keras.callbacks.Callback):
    def __init__(self, hook, error, after):
        super().__init__()
        calls = iter(range(10**6))

        def maybe_raise(*_, **__):
            if next(calls) == after:
                raise error

        setattr(self, hook, maybe_raise)


def chain(model, x, prefix="", seen=None):
    """Calls a Sequential's layers one by one."""
    seen = Seen() if seen is None else seen
    for layer in model.layers:
        if isinstance(layer, keras.Sequential):
            x, _ = chain(layer, x, f"{prefix}{layer.name}/", seen)
        else:
            x = layer(x, training=True)
        seen[prefix + layer.name] = x
        x = seen[prefix + layer.name]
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
    by_hand: frozenset = frozenset()
    """Names whose gradients the test checks itself, as the frameworks differ on them."""
    drift: float = ROUNDING
    rtol: float = 2e-5

    def model(self):
        model = fresh(self.make)
        is_jitted = BACKEND == "jax" and not self.compile.get("run_eagerly")
        model.compile(self.optimizer(), self.loss, **{"jit_compile": is_jitted, **self.compile})
        return model

    def train(self, *callbacks):
        model = self.model()
        options = {"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0, **self.fit}
        model.fit(self.x, self.y, callbacks=list(callbacks), **options)
        return model

    def check(self, log_dir, step=2, **options):
        history = WeightHistory()
        plain = self.train(history)
        lens = ll.LayerLens(log_dir, **{"strict": True, "every": 2, **options})
        assert_same_weights(self.train(lens).get_weights(), plain.get_weights(), self.drift)
        run = ll.read(log_dir)
        for variable, value in zip(plain.variables, history.states[step], strict=True):
            variable.assign(value)
        self.check_step(run, step, plain, history.weights[step], history.weights[step + 1])
        return run

    def derivatives(self, step, model, weights):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        x, y = keras.tree.map_structure(
            lambda part: keras.ops.convert_to_tensor(part[rows]), (self.x, self.y)
        )
        sample_weight = None if self.sample_weight is None else self.sample_weight[rows]

        def loss_of(x):
            prediction, seen = self.forward(model, x)
            return model.compute_loss(x, y, prediction, sample_weight), seen

        return differentiate(loss_of, x, {name: w for name, w in weights.items() if w.trainable})

    def check_step(self, run, step, model, before, after):
        model.set_weights(before)
        weights = weights_by_path(model) | self.paths(model)
        loss, seen, *gradients = self.derivatives(step, model, weights)
        at_outputs, at_weights = (
            {name: one for name, one in own.items() if name not in self.by_hand}
            for own in gradients
        )

        assert [name for name in run.names("activation") if name not in self.further] == list(seen)
        assert set(run.names("activation_gradient")) >= set(at_outputs)
        assert set(run.names("weight")) == set(run.names("update")) == set(weights)
        assert set(run.names("weight_gradient")) - self.by_hand == set(at_weights)
        np.testing.assert_allclose(run.metrics(step)["loss"], loss, self.rtol)
        for kind, tensors in (("activation", seen), ("activation_gradient", at_outputs)):
            for name, tensor in tensors.items():
                tensor = as_numpy(getattr(tensor, "flat_values", tensor))
                if name in self.masked:
                    tensor = tensor[self.x[step * BATCH :][:BATCH] != 0]
                assert_stats(run, name, kind, step, tensor, self.rtol)
        for name, gradient in at_weights.items():
            assert_stats(run, name, "weight_gradient", step, gradient, self.rtol)
        for name, weight in weights.items():
            at = next(i for i, one in enumerate(model.weights) if one is weight)
            for kind, array in (("weight", before[at]), ("update", after[at] - before[at])):
                if self.drift:
                    stats = run.stats(name, kind, step)
                    got, want = (stats.min, stats.max), (array.min(), array.max())
                    np.testing.assert_allclose(got, want, 0, 2 * self.drift, err_msg=name)
                else:
                    assert_stats(run, name, kind, step, array, 1e-12)


def past_the_input(model, x):
    """Like `chain`, for a functional model."""
    return chain(keras.Sequential(model.layers[1:]), x)


def check_weight_gradients(log_dir, make, **options):
    """Of step 2, where little else can be seen. It gives the run and that step's true loss."""
    case, history = Case(make, past_the_input, X[:24], Y[:24], **options), WeightHistory()
    plain = case.train(history)
    assert_same_weights(case.train(lens(log_dir)).get_weights(), plain.get_weights(), case.drift)
    run = ll.read(log_dir)
    plain.set_weights(history.weights[2])
    wanted = case.derivatives(2, plain, weights_by_path(plain))
    for name, gradient in wanted.at_weights.items():
        assert_stats(run, name, "weight_gradient", 2, gradient)
    assert sorted(run.names("weight_gradient")) == sorted(wanted.at_weights) != []
    return run, wanted.loss


SPIKE = 24


def spiked(make, shape=(4,), **options):
    """An epoch with a batch of wild targets. `shape` is an example's."""
    x, y = normal(34 * BATCH, *shape), normal(34 * BATCH, 2, seed=1) * 0.1
    y[SPIKE * BATCH] = 90
    return Case(make, x=x, y=y, fit={"epochs": 1}, **options)
