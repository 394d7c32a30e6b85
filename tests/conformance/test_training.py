"""Every way of running `fit` trains as without LayerLens, and logs the right numbers."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerlens as ll
from tb_layerlens.records.measurement import Flag
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    BATCH,
    ROUNDING,
    Case,
    WeightHistory,
    X,
    assert_same_weights,
    assert_stats,
    fit,
    lens,
    mlp,
    mode,
    normal,
    why,
)
from tests.cycles import held_by_cycles


@pytest.mark.parametrize("weighting", ["sample_weight", "class_weight"])
@pytest.mark.slow
def test_weighted_losses_with_validation(tmp_path, weighting):
    labels = np.arange(27) % 2
    weights = np.where(labels, 3.0, 0.5).astype("float32")
    given = weights if weighting == "sample_weight" else {0: 0.5, 1: 3.0}
    run = Case(
        y=labels,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        compile={"metrics": ["accuracy"]},
        fit={weighting: given, "validation_data": (X[:9], labels[:9])},
        sample_weight=weights,
    ).check(tmp_path)
    assert run.steps == [0, 2, 4, 6, 8]
    assert run.metrics(2)["learning_rate"] == pytest.approx(0.01)
    assert "accuracy" in run.metrics(2)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_logs_unscaled_gradients(tmp_path, mixed_precision, policy):
    def make():
        mixed_precision(policy)
        return mlp()

    run = Case(make, rtol=0.03, drift=1e3 * ROUNDING).check(tmp_path)
    assert ("loss_scale" in run.metrics(2)) == (policy == "mixed_float16")


def test_a_step_that_the_scaler_skips_is_marked(tmp_path, mixed_precision, capsys):
    def make():
        mixed_precision("mixed_float16")
        return mlp()

    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**20)

    case = Case(make, optimizer=optimizer)
    logged = case.train(lens(tmp_path, every=1))
    assert_same_weights(logged.get_weights(), case.train().get_weights(), 1e3 * ROUNDING)
    run = ll.read(tmp_path)
    updates = [run.stats("out/kernel", "update", step) for step in run.steps]
    skipped = [bool(stats.flags & Flag.STEP_SKIPPED) for stats in updates]
    assert skipped == [stats.norm == 0 for stats in updates]
    assert skipped[0] and not skipped[-1]
    assert "LayerLens" not in capsys.readouterr().out


def test_gradients_are_logged_before_clipping(tmp_path):
    run = Case(optimizer=lambda: keras.optimizers.SGD(1.0, clipnorm=1e-3)).check(tmp_path)
    assert run.stats("out/kernel", "update", 2).norm == pytest.approx(1e-3, 1e-3)
    assert run.stats("out/kernel", "weight_gradient", 2).norm > 0.1


@pytest.mark.slow
def test_the_step_that_applies_a_logged_gradient_is_logged_too(tmp_path):
    """Else no logged step would have an update, once they are all even."""
    x, y = normal(64 * BATCH, 4), normal(64 * BATCH, 2)
    case = Case(x=x, y=y, optimizer=lambda: keras.optimizers.SGD(gradient_accumulation_steps=4))
    case.train(lens(tmp_path, every=None))
    run = ll.read(tmp_path)
    late = [step for step in run.steps if step >= 100]
    assert late == [100, 103, 110, 111, 120, 123]
    assert [one for one in late if run.stats("out/kernel", "update", one).norm] == late[1::2]


def test_accumulation_counts_batches(tmp_path):
    case = Case(optimizer=lambda: keras.optimizers.SGD(gradient_accumulation_steps=3))
    run = case.check(tmp_path)
    flags = [run.stats("out/kernel", "update", step).flags for step in run.steps]
    assert [step for step, flag in zip(run.steps, flags, strict=True) if not flag] == [2, 8]


@pytest.mark.slow
def test_a_model_saved_mid_run_carries_nothing_of_ours(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=3)
    model = Case().model()
    fit(model, lens(tmp_path), saver)
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert not any(b"layerlens" in archive.read(name).lower() for name in archive.namelist())
    unwatched = Case().model()
    fit(unwatched)
    assert vars(model).keys() == vars(unwatched).keys()


@pytest.mark.parametrize("at_once", [1, 2])
@pytest.mark.slow
def test_of_two_callbacks_the_first_logs_everything(tmp_path, at_once):
    case = Case(compile={"steps_per_execution": at_once}, drift=1e-6 + ROUNDING, rtol=1e-4)
    with pytest.warns(ll.LayerLensWarning, match="another LayerLens callback follows"):
        logged = case.train(lens(tmp_path / "first"), ll.LayerLens(tmp_path / "second", every=2))
    assert_same_weights(logged.get_weights(), case.train().get_weights(), ROUNDING)
    history = WeightHistory()
    case.check_step(ll.read(tmp_path / "first"), 2, Case().train(history), *history.weights[2:4])
    if BACKEND == "torch" or (BACKEND, at_once) == ("tensorflow", 1):
        assert_stats(ll.read(tmp_path / "second"), "out/bias", "weight", 2, history.weights[2][3])
        for name, kind in (("out", "activation"), ("out/bias", "weight_gradient")):
            assert "another LayerLens" in why(ll.read(tmp_path / "second"), name, kind)
    else:
        assert not (tmp_path / "second").exists()


def test_several_steps_in_one_execution(tmp_path):
    def train(count, *callbacks):
        model = Case(compile={"steps_per_execution": count}).model()
        model.fit(
            normal(66, 4),
            normal(66, 2),
            BATCH,
            2,
            shuffle=False,
            verbose=0,
            callbacks=list(callbacks),
        )
        return model

    plain = train(3)
    assert_same_weights(
        train(3, lens(tmp_path, every=5)).get_weights(), plain.get_weights(), ROUNDING
    )
    run = ll.read(tmp_path)
    # Executions begin at 0, 3, 6, 9 and, as an epoch has 11 steps, at 11, 14, 17, 20.
    assert (run.steps, run.snapshot_steps[-1]) == ([0, 6, 11, 17, 20], 22)
    history = WeightHistory()
    one_by_one = train(1, history)
    case = Case(x=normal(66, 4), y=normal(66, 2), drift=1e-6 + ROUNDING, rtol=1e-4)
    case.check_step(run, 6, one_by_one, *history.weights[6:8])


class OwnStep(keras.Sequential):
    """A `train_step` as Keras' guide for each back end writes it."""

    def train_step(self, *args):
        return getattr(self, f"on_{BACKEND}")(*args)

    def compute_loss(self, x=None, y=None, y_pred=None, *_, **__):
        return ops.mean(ops.abs(y_pred - y) ** 3)

    def on_tensorflow(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"cubed": loss}

    def on_jax(self, state, data):
        import jax

        def loss_of(trained):
            prediction, after = self.stateless_call(trained, others, data[0], training=True)
            return self.compute_loss(*data, prediction), after

        trained, others, slots, metrics = state
        (loss, after), gradients = jax.value_and_grad(loss_of, has_aux=True)(trained)
        trained, slots = self.optimizer.stateless_apply(slots, gradients, trained)
        return {"cubed": loss}, (trained, after, slots, metrics)

    def on_torch(self, data):
        import torch

        self.zero_grad()
        loss = self.compute_loss(*data, self(data[0], training=True))
        loss.backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"cubed": loss}


def test_an_overridden_train_step(tmp_path):
    run = Case(lambda: OwnStep([keras.Input((4,)), *mlp().layers])).check(tmp_path)
    assert run.metrics(2)["cubed"] == pytest.approx(run.metrics(2)["loss"])
    assert run.curve("loss")[0].tolist() == list(range(10))


class Flagged(layers.Layer):
    squares = False

    def call(self, x):
        return x * x if self.squares else x


def flagged_mlp():
    return keras.Sequential([keras.Input((4,)), *mlp().layers, Flagged(name="flag")])


CHANGES = {
    "activation": lambda model: setattr(model.layers[0], "activation", keras.activations.relu),
    "regularizer": lambda model: setattr(
        model.layers[0].kernel, "regularizer", keras.regularizers.L2(0.5)
    ),
    "clipvalue": lambda model: setattr(model.optimizer, "clipvalue", 1e-3),
    "flag": lambda model: setattr(model.layers[2], "squares", True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.slow
def test_python_state_that_changed_since_the_first_trace(tmp_path, change):
    def train(*callbacks):
        model = Case(flagged_mlp).model()
        fit(model)
        change(model)
        fit(model, *callbacks)
        return model.get_weights()

    if BACKEND == "torch":  # It has no trace, so the change takes effect.
        assert_same_weights(train(lens(tmp_path)), train())
        assert ll.read(tmp_path).stats("hidden", "activation", 6).count == BATCH * 5
        return
    with pytest.warns(ll.LayerLensWarning, match="computes something else") as caught:
        logged = train(ll.LayerLens(tmp_path))
    assert_same_weights(logged, train(), ROUNDING)
    run = ll.read(tmp_path)
    assert len(caught) == len(run.problems) == 1
    assert run.steps == [5, 6, 7, 8, 9]
    with pytest.raises(KeyError, match="without compiling again"):
        run.stats("hidden", "activation", 5)


def logged(log_dir, case=None, **options):
    (case or Case(compile=mode(BACKEND != "jax"))).train(
        ll.LayerLens(log_dir, strict=True, **options)
    )
    return ll.read(log_dir)


def test_the_default_schedule_widens(tmp_path):
    run = logged(tmp_path, Case(fit={"epochs": 13}))
    assert run.steps == [*range(20), *range(20, 50, 2), 50, 55, 60]
    assert run.snapshot_steps == [0, 4, 16, 65]


@pytest.mark.parametrize("choice", ["^out$", lambda name: name != "hidden"])
def test_layers_picks_by_name(tmp_path, choice):
    run = logged(tmp_path, Case(), layers=choice)
    assert run.names("activation") == run.names("activation_gradient") == ["out"]
    assert run.names("weight") == run.names("update") == ["out/kernel", "out/bias"]
    assert ("hidden", "out") in run.graph().edges


def test_snapshots_hold_the_first_examples_or_none(tmp_path):
    run = logged(tmp_path / "three", examples=3)
    kernel, bias = (run.tensor(f"hidden/{name}", "weight", 4) for name in ("kernel", "bias"))
    by_hand = np.tanh(X[4 * BATCH :][:3] @ kernel + bias)
    np.testing.assert_allclose(run.tensor("hidden", "activation", 4), by_hand, atol=1e-6)
    logged(tmp_path / "none", examples=0)
    files = list((tmp_path / "none").rglob("*.safetensors"))
    assert files and not any(b"activation" in file.read_bytes() for file in files)


class Adversaries(keras.Model):
    """The critic is trained first, and the forger then meets the changed critic."""

    def __init__(self):
        super().__init__()
        self.forger, self.critic = layers.Dense(4, name="forger"), layers.Dense(1, name="critic")
        self(X)

    def call(self, x):
        return self.critic(self.forger(x))

    def train_step(self, *args):
        x = args[-1][0]
        turns = (self.critic, lambda: ops.mean(self(x))), (self.forger, lambda: -ops.mean(self(x)))
        if BACKEND == "jax":
            return {}, (self.on_jax(args[0][0], turns), *args[0][1:])
        for layer, loss in turns:
            gradients = getattr(self, f"on_{BACKEND}")(loss, [one.value for one in layer.weights])
            for weight, gradient in zip(layer.weights, gradients, strict=True):
                weight.assign_sub(gradient)
        return {}

    def on_tensorflow(self, loss, weights):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, weights)

    def on_torch(self, loss, weights):
        import torch

        return torch.autograd.grad(loss(), weights)

    def on_jax(self, values, turns):
        import jax

        def loss_at(own, start, loss):
            now = [*values[:start], *own, *values[start + 2 :]]
            with keras.StatelessScope(list(zip(self.weights, now, strict=True))):
                return loss()

        values = list(values)
        for start, (_, loss) in zip((2, 0), turns, strict=True):
            gradients = jax.grad(loss_at)(own := values[start : start + 2], start, loss)
            values[start : start + 2] = map(jax.numpy.subtract, own, gradients)
        return values


def test_two_losses_that_train_in_turn(tmp_path):
    Case(Adversaries, fit={"epochs": 1}, x=X[:BATCH], y=normal(BATCH, 1)).train(lens(tmp_path))
    run, x = ll.read(tmp_path), X[:BATCH].astype(float)
    forged = x @ run.tensor("forger/kernel", "weight", 0)
    changed = run.tensor("critic/kernel", "weight", 0) - forged.mean(0)[:, None]
    assert_stats(run, "critic/kernel", "weight_gradient", 0, forged.mean(0))
    assert_stats(run, "forger/kernel", "weight_gradient", 0, -np.outer(x.mean(0), changed))
    assert_stats(run, "critic#2", "activation", 0, forged @ changed - 1)
    into_second = {source for source, target in run.graph().edges if target == "critic#2"}
    assert into_second == {"forger#2"}


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_the_tensors_of_a_logged_step_are_freed_at_once(tmp_path, run_eagerly):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(37, "tanh"), layers.Dense(4)])
    model.compile("sgd", "mse", run_eagerly=run_eagerly)
    x = normal(15, 4)

    def fit():
        model.fit(x, x, 5, verbose=0, callbacks=[lens(tmp_path, every=1)])

    def is_activation(one):
        return keras.ops.is_tensor(one) and tuple(one.shape) == (5, 37)

    fit()  # Tracing leaves cycles, which hold no values.
    assert held_by_cycles(fit, is_activation) == []
    assert len(ll.read(tmp_path).steps) == 6
