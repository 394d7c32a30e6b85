"""Every way of running `fit` trains as without LayerLens, and logs the right numbers."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf
from keras import layers

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow.tracing.twins import Twin
from tb_layerlens.capture.garbage import uncollected
from tests.conformance.oracle import (
    BATCH,
    Case,
    Raising,
    WeightHistory,
    X,
    Y,
    assert_same_weights,
    assert_stats,
    fit,
    fresh,
    lens,
    mlp,
    normal,
)


def hooked_functions():
    return (
        layers.Layer.__call__,
        tf.GradientTape.gradient,
        type(tf.function(lambda: 0))._call,
        keras.optimizers.Optimizer.apply,
    )


@pytest.mark.parametrize("source", ["dataset", "generator"])
def test_no_batch_is_consumed_or_reordered(tmp_path, source):
    def train(*callbacks):
        model = Case().model()
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)
        if source == "generator":
            data = ((X[at : at + BATCH], Y[at : at + BATCH]) for at in range(0, 27, BATCH))
        model.fit(data, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model

    history = WeightHistory()
    plain = train(history)
    assert_same_weights(train(lens(tmp_path)).get_weights(), plain.get_weights())
    run = ll.read(tmp_path)
    assert (run.steps, run.snapshot_steps) == ([0, 2, 4], [0, 4, 5])
    Case().check_step(run, 2, plain, *history.weights[2:4])


def test_varying_lengths_are_traced_a_few_times_only(tmp_path):
    traces = []

    class Counting(keras.Sequential):
        def train_step(self, data):
            traces.append(data[0].shape)
            return super().train_step(data)

    def train(*callbacks):
        inner = [layers.Dense(3, name="a"), layers.GlobalAveragePooling1D(), layers.Dense(2)]
        model = Counting([keras.Input((None, 4)), *inner])
        model.compile("sgd", "mse", jit_compile=False)
        batches = ((normal(3, length, 4), normal(3, 2)) for length in range(2, 14))
        model.fit(batches, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    plain = fresh(train)
    plain_traces = len(traces)
    assert_same_weights(fresh(lambda: train(lens(tmp_path))), plain)
    assert len(traces) - plain_traces <= 2 * plain_traces < 12
    assert ll.read(tmp_path).stats("a", "activation", 10).count == 3 * 12 * 3


@pytest.mark.slow
def test_xla(tmp_path):
    Case(compile={"jit_compile": True}, drift=1e-6, rtol=1e-4).check(tmp_path)


@pytest.mark.slow
def test_several_steps_in_one_execution_over_data_of_unknown_length(tmp_path):
    def train(count, *callbacks):
        model = Case(compile={"steps_per_execution": count}).model()
        data = tf.data.Dataset.from_tensor_slices((normal(66, 4), normal(66, 2))).batch(BATCH)
        data = data.filter(lambda *_: True)
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model

    plain = train(3)
    assert_same_weights(train(3, lens(tmp_path, every=5)).get_weights(), plain.get_weights())
    run = ll.read(tmp_path)
    # Executions begin at 0, 3, 6, 9 and, as an epoch has 11 steps, at 11, 14, 17, 20.
    assert (run.steps, run.snapshot_steps[-1]) == ([0, 6, 11, 17, 20], 22)
    history = WeightHistory()
    one_by_one = train(1, history)
    case = Case(x=normal(66, 4), y=normal(66, 2), drift=1e-6, rtol=1e-4)
    case.check_step(run, 6, one_by_one, *history.weights[6:8])


class Noise(layers.Layer):
    def call(self, x):
        return tf.nn.dropout(x, 0.3) + tf.random.normal(tf.shape(x))


@pytest.mark.parametrize(
    "compile_options",
    [{}, {"run_eagerly": True}, {"steps_per_execution": 2}],
    ids=["graph", "eager", "loop"],
)
@pytest.mark.slow
def test_noise_from_tf_random_goes_on_across_unlogged_steps_and_fits(tmp_path, compile_options):
    def train(*make_callbacks):
        stack = lambda: keras.Sequential([mlp(), Noise(name="noise")])  # noqa: E731
        model = Case(stack, compile=compile_options).model()
        for _ in range(2):
            fit(model, *(make() for make in make_callbacks), epochs=2)
        return model.get_weights()

    assert_same_weights(train(lambda: lens(tmp_path, every=3)), train())
    assert "noise" in ll.read(tmp_path).names("activation")


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        first = [keras.Input((2,)), layers.Dense(3, name="a"), layers.ReLU(name="relu")]
        self.generator = keras.Sequential([*first, layers.Dense(4, name="b")], name="generator")
        self.critic = keras.Sequential(
            [keras.Input((4,)), layers.Dense(1, name="c")], name="critic"
        )
        self.optimizers = [keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1)]
        self.built = True

    def train_step(self, real):
        with tf.GradientTape() as one, tf.GradientTape() as other:
            fake = self.generator(tf.random.normal((BATCH, 2)))
            on_real, on_fake = self.critic(real), self.critic(fake)
            critic_loss = tf.reduce_mean(on_fake**2 - on_real)
            generator_loss = tf.reduce_mean((on_fake - 1) ** 2)
        nets = (self.critic, self.generator)
        gradients = [
            tape.gradient(loss, net.trainable_weights)
            for tape, loss, net in zip(
                (one, other), (critic_loss, generator_loss), nets, strict=True
            )
        ]
        for optimizer, found, net in zip(self.optimizers, gradients, nets, strict=True):
            optimizer.apply(found, net.trainable_weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def test_each_network_of_a_gan_gets_the_gradients_of_its_own_loss(tmp_path):
    def train(*callbacks):
        model = fresh(Gan)
        model.compile(jit_compile=False)
        model.fit(
            X[:24], batch_size=BATCH, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks]
        )
        return model.get_weights()

    assert_same_weights(train(lens(tmp_path, examples=BATCH)), train())
    run = ll.read(tmp_path)
    kernel = run.tensor("critic/c/kernel", "weight", 4)
    fake, on_fake = (run.tensor(name, "activation", 4) for name in ("generator/b", "critic/c#2"))
    at_fake = 2 * (on_fake - 1) / BATCH * kernel.T
    assert_stats(run, "generator/b", "activation_gradient", 4, at_fake)
    at_relu = at_fake @ run.tensor("generator/b/kernel", "weight", 4).T
    assert_stats(run, "generator/relu", "activation_gradient", 4, at_relu)
    assert_stats(run, "critic/c#2", "activation_gradient", 4, 2 * on_fake / BATCH)
    at_kernel = fake.T @ (2 * on_fake / BATCH) - X[:BATCH].mean(0)[:, None]
    assert_stats(run, "critic/c/kernel", "weight_gradient", 4, at_kernel)
    assert_stats(run, "generator/b/bias", "weight_gradient", 4, at_fake.sum(0))


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interruption_flushes_the_logs_and_leaves_nothing_behind(tmp_path, hook, error):
    model, before = Case(compile={"run_eagerly": True}).model(), hooked_functions()
    model.make_train_function()
    train_function = model.train_function
    with pytest.raises(error):
        fit(model, lens(tmp_path), Raising(hook, error(), 3))
    assert ll.read(tmp_path).steps == [0, 2]
    assert (model.train_function, hooked_functions()) == (train_function, before)
    assert not [thread for thread in threading.enumerate() if "measure" in thread.name]


def test_an_error_of_the_step_itself_passes_through_once(tmp_path):
    calls = []

    def fail_third(x):
        calls.append(1)
        if len(calls) == 3:
            raise OSError("broken batch")
        return x

    check = lambda x: tf.reshape(tf.py_function(fail_third, [x], tf.float32), (-1, 4))  # noqa: E731
    case = Case(
        lambda: keras.Sequential([layers.Lambda(check, output_shape=(4,)), layers.Dense(2)])
    )
    before = hooked_functions()
    with pytest.raises(tf.errors.OpError, match="broken batch"):
        case.train(lens(tmp_path, every=1))
    assert (len(calls), ll.read(tmp_path).steps, hooked_functions()) == (3, [0, 1], before)


def test_no_tensor_of_a_logged_step_outlives_it(tmp_path, monkeypatch):
    run, payloads, alive = Twin.run, [], []

    def remember(self, call):
        result, payload = run(self, call)
        payloads.extend(map(weakref.ref, payload))
        return result, payload

    def count(batch, logs):
        alive.append(sum(one() is not None for one in payloads))

    monkeypatch.setattr(Twin, "run", remember)
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=count)
    with uncollected():  # Else it is a matter of luck whether a cycle shows.
        fit(Case().model(), lens(tmp_path, every=1, max_snapshot_bytes=0), counter)
    assert payloads
    assert alive == [0] * 5


@pytest.mark.slow
def test_two_models_in_two_threads(tmp_path):
    cases = [Case(compile={"run_eagerly": eager}) for eager in (False, True)]
    models = [case.model() for case in cases]
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(fit, m, lens(tmp_path / str(i)), epochs=2) for i, m in enumerate(models)
        ]
        [run.result() for run in runs]
    for index, case in enumerate(cases):
        history = WeightHistory()
        plain = case.train(history)
        assert_same_weights(models[index].get_weights(), plain.get_weights())
        case.check_step(ll.read(tmp_path / str(index)), 2, plain, *history.weights[2:4])


@pytest.mark.slow
def test_a_step_that_would_be_traced_differently_now_is_left_alone(tmp_path):
    def train(*callbacks):
        model = Case().model()
        fit(model)
        model.layers[0].trainable = False  # Without compiling again, it still trains.
        fit(model, *callbacks)
        return model.get_weights()

    with pytest.warns(ll.LayerLensWarning, match="without compiling again") as caught:
        logged = train(ll.LayerLens(tmp_path))
    assert_same_weights(logged, train())
    assert len(caught) == 1
    assert ll.read(tmp_path).stats("hidden/kernel", "update", 6).norm > 0


@pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])
def test_a_loop_around_train_on_batch(tmp_path, eager):
    model = Case(compile={"run_eagerly": eager}).model()
    callbacks = keras.callbacks.CallbackList([lens(tmp_path)], model=model)
    callbacks.on_train_begin()
    losses = []
    for batch in range(3):
        callbacks.on_train_batch_begin(batch)
        model.reset_metrics()
        losses.append(model.train_on_batch(X, Y))
    callbacks.on_train_end()
    run = ll.read(tmp_path)
    assert [run.metrics(step)["loss"] for step in run.steps] == pytest.approx(losses[::2])
