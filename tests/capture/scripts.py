"""Trainings that need a process of their own. Run as `python -m tests.capture.scripts NAME DIR`."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

import tb_layerlens as ll
from tb_layerlens.capture.recorder import Recorder

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(32, 2)).astype("float32")
BATCH = 8


def dense_model(keras, *between):
    keras.utils.set_random_seed(3)
    hidden = keras.layers.Dense(5, activation="tanh", name="hidden")
    rest = [make() for make in between]
    return keras.Sequential([keras.Input((4,)), hidden, *rest, keras.layers.Dense(2, name="out")])


def fit_twice(log_dir, make, **compile_options):
    weights = []
    for callbacks in ([], [ll.LayerLens(log_dir, every=2, examples=BATCH, strict=True)]):
        model = make()
        with model.distribute_strategy.scope():
            model.compile("adam", "mse", **compile_options)
        model.fit(X[:29], Y[:29], BATCH, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)


def accumulating(keras):
    """Its step takes the gradients in a loop over the examples."""

    class Accumulating(keras.Sequential):
        def train_step(self, data):
            (x, y), weights = data, self.trainable_weights

            def add(at, sums):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(x[at : at + 1]) - y[at]) ** 2) / BATCH
                return at + 1, list(map(tf.add, sums, tape.gradient(loss, weights)))

            start = 0, [tf.zeros(one.shape) for one in weights]
            _, sums = tf.while_loop(lambda at, _: at < tf.shape(x)[0], add, start)
            self.optimizer.apply_gradients(zip(sums, weights, strict=True))
            return {"size": tf.shape(x)[0]}

    return Accumulating([keras.Input((4,)), *dense_model(keras).layers])


def endless(log_dir):
    model = dense_model(tf.keras)
    model.compile("adam", "mse")
    lens = ll.LayerLens(log_dir, every=1, examples=BATCH, strict=True)
    model.fit(X, Y, BATCH, epochs=10**4, shuffle=False, verbose=0, callbacks=[lens])


def never_closed(log_dir):
    weight = tf.Variable(1.0)

    def halve():
        with tf.GradientTape() as tape:
            loss = weight**2
        weight.assign_sub(tape.gradient(loss, weight) / 4)

    step = ll.watch(halve, log_dir, every=5)
    for _ in range(8):
        step()


def two_replicas():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def mirrored(log_dir):
    strategy = two_replicas()

    def make(model=dense_model):
        with strategy.scope():
            return model(tf.keras)

    fit_twice(f"{log_dir}/fit", make)
    fit_twice(f"{log_dir}/accumulating", lambda: make(accumulating))
    own_loop(strategy, f"{log_dir}/loop", watches=True)


def wide_data():
    """Half a batch of 512 is just too large to cross whole."""
    return np.split(np.random.default_rng(2).normal(size=(1_024, 520)).astype("float32"), 2, 1)


def mirrored_on_devices(log_dir):
    strategy, places, record = two_replicas(), [], Recorder.record

    def spy(recorder, observed, *args):
        places.append([(tuple(one.shape), one.backing_device[-5:]) for one in observed.tensors])
        return record(recorder, observed, *args)

    weights, Recorder.record = [], spy
    for callbacks in ([], [ll.LayerLens(log_dir, examples=3, strict=True)]):
        tf.keras.utils.set_random_seed(3)
        with strategy.scope():
            model = tf.keras.Sequential([tf.keras.Input([260]), tf.keras.layers.Dense(260)])
            model.compile("sgd", "mse")
        model.fit(*wide_data(), 512, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)
    first, second = places
    # Summaries stay with their replica. Examples go to the host, and only for a snapshot.
    assert {place for shape, place in first if len(shape) == 1} == {"CPU:0", "CPU:1"}
    assert [place for shape, place in first if shape == (3, 260)] == ["CPU:0"] * 4
    assert (3, 260) not in dict(second)


def own_loop(strategy, log_dir, watches):
    def train(watch):
        with strategy.scope():
            model, optimizer = dense_model(tf.keras), tf.keras.optimizers.SGD(0.1)

        def replica_step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x) - y) ** 2) / (2 * BATCH)
            variables = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
            return loss

        step = tf.function(
            lambda batch: strategy.reduce("SUM", strategy.run(replica_step, batch), None)
        )
        if watch:
            step = ll.watch(step, log_dir, model, every=2, examples=BATCH, strict=True)
        batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)
        for batch in strategy.experimental_distribute_dataset(batches):
            step(batch)
        if watch:
            step.close()
        return model.get_weights()

    np.testing.assert_equal(train(False), train(watches))


def worker(log_dir):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    own_loop(strategy, f"{log_dir}/both", watches=True)
    is_chief = json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0
    own_loop(strategy, f"{log_dir}/chief", watches=is_chief)


def legacy(log_dir):
    keras = tf.keras
    assert keras.Model.__module__.startswith("tf_keras")
    fit_twice(f"{log_dir}/plain", lambda: dense_model(keras))
    fit_twice(f"{log_dir}/eager", lambda: dense_model(keras), run_eagerly=True)
    fit_twice(f"{log_dir}/loop", lambda: dense_model(keras), steps_per_execution=2)
    fit_twice(f"{log_dir}/xla", lambda: dense_model(keras), jit_compile=True)
    fit_twice(f"{log_dir}/accumulating", lambda: accumulating(keras))
    noisy = (keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.5, name="drop"))
    fit_twice(f"{log_dir}/dropout", lambda: dense_model(keras, *noisy))
    keras.mixed_precision.set_global_policy("mixed_float16")
    fit_twice(f"{log_dir}/float16", lambda: dense_model(keras))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
