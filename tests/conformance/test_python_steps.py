"""A step that runs its Python code each time is replayed too, and that leaves no trace."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerlens as ll
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    BATCH,
    ROUNDING,
    SPIKE,
    Case,
    as_numpy,
    assert_same_weights,
    fresh,
    lens,
    normal,
    spiked,
)

with_python = pytest.mark.skipif(BACKEND == "tensorflow", reason="It replays only graphs.")


def unjitted(make):
    return spiked(make, optimizer=keras.optimizers.SGD, compile={"jit_compile": False})


@pytest.mark.slow
def test_a_model_that_rotates_its_images(tmp_path):
    """Keras does not jit such a model."""

    def make():
        stack = [layers.RandomRotation(0.1), layers.Flatten(), layers.Lambda(ops.sqrt, name="root")]
        return keras.Sequential([keras.Input((2, 2, 1)), *stack, layers.Dense(2)])

    x, y = abs(normal(12 * BATCH, 2, 2, 1)), normal(12 * BATCH, 2)
    x[7 * BATCH] *= -1
    case = Case(make, x=x, y=y, compile={"jit_compile": "auto"}, fit={"epochs": 1})
    assert not case.train(lens(tmp_path, every=100)).jit_compile
    found = ll.diagnose(tmp_path)[0]
    assert (found.rule, found.layer, found.step) == ("non_finite", "root", 7)


def count(own):
    own._calls += 1
    return own._calls


def append(own):
    own._seen.append(1)
    return len(own._seen)


def tally(own):
    own._tally["calls"] += 1
    return own._tally["calls"]


def carry(own):
    own.tensor = own.tensor + 1
    return own.tensor


def in_place(own):
    own.tensor += 1
    own.array += 1
    return own.tensor + float(own.array[0])


HABITS = {
    "none": lambda own: 1,
    "a private count": count,
    "a private list": append,
    "a private dict": tally,
    "a tensor that is replaced": carry,
    "arrays that change in place": in_place,
    "generators of its own": lambda own: sum(one.random() for one in own.generators),
    "global generators": lambda own: random.random() + np.random.random(),
}


def keeping(habit):
    class Keeping(layers.Layer):
        def __init__(self):
            super().__init__()
            self._calls, self._seen, self._tally = 0, [], {"calls": 0}
            self.tensor, self.array = ops.zeros(()), np.zeros(1)
            self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

        def call(self, x, training=False):
            return x + HABITS[habit](self) / 30 if training else x

    return keras.Sequential([keras.Input((4,)), Keeping(), layers.Dense(2)])


@with_python
@pytest.mark.parametrize("habit", HABITS)
def test_what_a_layer_keeps_in_python(tmp_path, habit):
    case = unjitted(lambda: keeping(habit))
    logged = case.train(lens(tmp_path, every=100))
    assert_same_weights(logged.get_weights(), case.train().get_weights())
    assert (SPIKE in ll.read(tmp_path).steps) == (habit == "none")


@pytest.mark.parametrize("habit", HABITS)
def test_a_probe_leaves_what_a_layer_keeps_in_python(habit):
    x, outputs = normal(3, 4), []
    for is_probed in (False, True):
        model = fresh(lambda: keeping(habit))
        if is_probed:
            ll.probe(model, x, training=True)
        if is_probed and habit != "global generators":
            ll.probe(lambda x, model=model: model(x, training=True), x)
        outputs.append(as_numpy(model(x, training=True)))
    np.testing.assert_array_equal(*outputs)


@with_python
def test_numbers_that_a_callback_sets(tmp_path):
    class Annealed(layers.Layer):
        def __init__(self):
            super().__init__()
            self.beta = 0

        def call(self, x):
            return x * self.beta

    class Annealing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            annealed, dropout, _ = self.model.layers
            annealed.beta += 0.03
            dropout.rate += 0.01
            self.model.optimizer.momentum -= 0.02

    def make():
        return keras.Sequential(
            [keras.Input((4,)), Annealed(), layers.Dropout(0.1), layers.Dense(2)]
        )

    case = unjitted(make)
    case.optimizer = lambda: keras.optimizers.SGD(momentum=0.9)
    logged = case.train(lens(tmp_path, every=100), Annealing())
    assert_same_weights(logged.get_weights(), case.train(Annealing()).get_weights(), ROUNDING)
    replayed = ll.read(tmp_path).stats("annealed", "activation", SPIKE)
    batch = case.x[SPIKE * BATCH :][:BATCH]
    assert replayed.std == pytest.approx(batch.std() * 0.03 * (SPIKE + 1), 1e-5)


@with_python
def test_a_step_that_draws_from_keras_global_seed(tmp_path):
    class Noisy(keras.Sequential):
        def train_step(self, *arguments):
            *state, (x, y) = arguments
            return super().train_step(*state, (x + keras.random.normal(x.shape), y))

    case = unjitted(lambda: Noisy([keras.Input((4,)), layers.Dense(2)]))
    logged = case.train(lens(tmp_path, every=100))
    assert_same_weights(logged.get_weights(), case.train().get_weights())
    assert SPIKE in ll.read(tmp_path).steps


@with_python
def test_a_count_in_a_public_attribute_rules_out_a_replay(tmp_path):
    class Counting(layers.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            calls.append(1)
            return ops.log(x)

    def make():
        return keras.Sequential([keras.Input((4,)), Counting(), layers.Dense(2)])

    calls, case = [], unjitted(make)
    case.x = np.where(case.y[:, :1] == 90, -1, abs(case.x) + 1)
    assert case.train(lens(tmp_path, every=100)).layers[0].calls == len(calls)
    assert "changes Python state" in ll.diagnose(tmp_path)[0].message


def test_pythons_random_numbers_are_left_to_the_user(tmp_path):
    """Keras draws one when its global seed generator is first asked for."""
    drawn = []
    for callbacks in ([], [lens(tmp_path)]):
        model = Case().train(*callbacks)
        if callbacks:
            ll.probe(model, normal(3, 4))
        drawn.append((random.random(), np.random.random()))
    assert drawn[0] == drawn[1]


def test_a_probe_leaves_the_training_its_unseeded_noise():
    drawn = []
    for is_probed in (False, True):
        noisy = layers.Lambda(lambda x: x + keras.random.normal((4,)), output_shape=(4,))
        model = keras.Model(x := keras.Input((4,)), layers.Dense(2)(noisy(x)))
        keras.utils.set_random_seed(1)
        for _ in range(2):  # Before the seed is made, and after.
            if is_probed:
                ll.probe(model, normal(3, 4))
            drawn.append([*as_numpy(keras.random.normal((2,))), random.random()])
    assert drawn[:2] == drawn[2:]
