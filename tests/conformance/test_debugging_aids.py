"""People with a broken model turn on their framework's own checks too. Ours must not trip them."""

import contextlib
import importlib
import tempfile

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance import test_device_path as device
from tests.conformance.autodiff import BACKEND

FRAMEWORK = importlib.import_module(BACKEND)
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1, 9, (512, 12)) * (np.arange(12) < RANDOM.integers(3, 13, (512, 1)))
TARGETS = RANDOM.normal(size=(512, 12, 1)).astype("float32")


@contextlib.contextmanager
def check_numerics():
    FRAMEWORK.debugging.enable_check_numerics()
    try:
        yield
    finally:
        FRAMEWORK.debugging.disable_check_numerics()


@contextlib.contextmanager
def debugger():
    with tempfile.TemporaryDirectory() as folder:
        FRAMEWORK.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")
        try:
            yield
        finally:
            FRAMEWORK.debugging.experimental.disable_dump_debug_info()


@contextlib.contextmanager
def debug_nans_without_jit():
    with FRAMEWORK.debug_nans(True), FRAMEWORK.disable_jit():
        yield


AIDS = {
    "tensorflow": {"check_numerics": check_numerics, "debugger": debugger},
    "jax": {
        "debug_nans": lambda: FRAMEWORK.debug_nans(True),
        "leaks": lambda: FRAMEWORK.checking_leaks(),
        "debug_nans_without_jit": debug_nans_without_jit,
    },
    "torch": {"anomalies": lambda: FRAMEWORK.autograd.set_detect_anomaly(True)},
}[BACKEND]


def attending():
    """Our samples leave out what the mask does, and the embedding's output is a large tensor."""
    tokens = keras.Input((12,), dtype="int32", name="tokens")
    x = layers.Embedding(9, 32, mask_zero=True, name="embed")(tokens)
    x = layers.Dense(4, "relu", name="narrow")(x)
    x = layers.Attention(name="attend")([x, x])
    return keras.Model(tokens, layers.Dense(1, name="out")(x), name="model")


def train(*callbacks, targets=TARGETS, **compile):
    return device.train(attending, (TOKENS, targets), callbacks, **compile)


@pytest.fixture(scope="module")
def unaided(tmp_path_factory):
    path = tmp_path_factory.mktemp("unaided")
    return train(*device.lens(path)), ll.read(path)


@pytest.mark.parametrize("eager", [False, True][: 1 + (BACKEND == "tensorflow")])
@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("aid", AIDS.values(), ids=AIDS)
@pytest.mark.slow
def test_the_logs_are_those_of_a_training_without(tmp_path, force, unaided, aid, on_device, eager):
    if on_device:
        force()
    with aid():
        weights = train(*device.lens(tmp_path), run_eagerly=eager)
    device.assert_close(weights, unaided[0])
    device.assert_same_run(ll.read(tmp_path), unaided[1])


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("row", [0, 300], ids=["first step", "later"])
def test_the_framework_still_raises_at_a_real_nan(tmp_path, force, on_device, row):
    if on_device:
        force()
    targets = TARGETS.copy()
    targets[row] = np.nan
    with next(iter(AIDS.values()))(), pytest.raises(Exception, match=r"(?i)nan") as error:
        train(ll.LayerLens(tmp_path), targets=targets)
    assert not isinstance(error.value, ll.LayerLensError | ll.LayerLensWarning)
