"""Keras on a device gives the logs that it gives on the CPU."""

import keras
import numpy as np
import pytest
from keras.src.backend.torch import random as keras_random

import tb_layerlens as ll
from tests.conformance.test_device_path import X, Y, assert_same_run, dense, lens, train
from tests.second_device.device import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(autouse=True)
def generators_of_the_cpu(monkeypatch):
    """The device can make none."""
    make = keras_random.torch_seed_generator
    monkeypatch.setattr(keras_random, "torch_seed_generator", keras.device("cpu")(make))


def test_a_training(tmp_path, crossings):
    seen = []

    def note(batch, logs):
        seen.append([way for way, size in crossings if way == "to the host" and size > 4])
        crossings.clear()

    wanted = train(callbacks=lens(tmp_path / "host"))
    with keras.device(DEVICE.type):
        noting = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        found = train(callbacks=[*lens(tmp_path / "device"), noting])
    np.testing.assert_equal(found, wanted)
    assert_same_run(ll.read(tmp_path / "device"), ll.read(tmp_path / "host"), rtol=1e-5)
    assert seen[2] == ["to the host"]


def test_a_nan_between_logged_steps(tmp_path):
    def build():
        logarithm = keras.layers.Lambda(lambda x: keras.ops.log(x + 50), name="log")
        return keras.Sequential([keras.Input([260]), logarithm, dense()], name="outer")

    x, callbacks = X.copy(), lens(tmp_path, every=100)
    x[600] = -60
    with keras.device(DEVICE.type):
        train(build, (x, Y), callbacks, lambda: keras.optimizers.SGD(1e-6))
    assert "first appeared in log, forward pass, step 2" in str(callbacks[0].findings[0])


def test_a_function_of_keras_ops_gets_its_arrays_there():
    with keras.device(DEVICE.type):
        found = ll.probe(lambda x: x * keras.ops.full((2,), 3.0), [1.0, 2.0])
    assert found.input_gradients["x"].tolist() == [3, 3]
