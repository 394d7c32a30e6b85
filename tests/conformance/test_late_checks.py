"""On JAX the watch starts afresh without leaving a device idle, and loses nothing by that."""

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.device import placement
from tb_layerlens.capture.nan_watch import NanWatch
from tb_layerlens.capture.protocols import Memory
from tb_layerlens.capture.session import Session
from tb_layerlens.records import format
from tb_layerlens.records.origin import Origin
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import BATCH, Case, documents, lens, normal
from tests.conformance.test_device_path import ARRAYS

pytestmark = pytest.mark.skipif(BACKEND != "jax", reason="Only it runs ahead of its device.")
KEPT = 4


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """For each check of the weights, the step that had been queued last when it was read."""

    def step(session, *args, **kwargs):
        queued.append(session.step)
        return run(session, *args, **kwargs)

    def read(watch, checks):
        found.append(queued[-1])
        return have_passed(watch, checks)

    found, queued, run, have_passed = [], [], Session.run, NanWatch._have_passed
    monkeypatch.setenv(placement.FORCE, "1")
    monkeypatch.setattr(ARRAYS, "memory", lambda _: Memory(10**6, 10**9))
    monkeypatch.setattr(replay_limits, "MAX_BATCH_BYTES", (KEPT + 0.5) * BATCH * (4 + 2) * 4)
    monkeypatch.setattr(Session, "run", step)
    monkeypatch.setattr(NanWatch, "_have_passed", read)
    return found


def case(steps, **more):
    x, y = normal(steps * BATCH, 4), normal(steps * BATCH, 2, seed=1)
    return Case(x=x, y=y, fit={"epochs": 1}, **more)


def test_the_weights_are_read_after_the_next_step_has_been_queued(tmp_path, checks):
    case(14).train(lens(tmp_path, every=100))
    assert checks == [4, 8, 12, 13]  # The last is at the end.


def test_without_room_for_two_copies_they_are_read_at_once(tmp_path, monkeypatch, checks):
    monkeypatch.setattr(ARRAYS, "memory", lambda _: Memory(10**6, 10**6 + 1_000))
    case(14).train(lens(tmp_path, every=100))
    assert checks == [3, 7, 11, 13]


@pytest.mark.parametrize("step", range(KEPT + 2, 2 * KEPT + 3))
def test_a_nan_around_a_restart_is_traced_from_the_right_weights(tmp_path, step):
    class Spoiling(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == step:
                self.model.optimizer.learning_rate = float("nan")

    whole, start = case(14), case(14)
    whole.train(lens(tmp_path, every=100), Spoiling())
    (found,) = documents(tmp_path, format.ORIGIN, Origin).values()
    assert (found.stage, found.first_step, found.last_step) == ("update", step, step)
    start.x, start.y = whole.x[: step * BATCH], whole.y[: step * BATCH]
    logged = ll.read(tmp_path).tensor("hidden/kernel", "weight", step)
    np.testing.assert_allclose(logged, start.train().get_weights()[0], 1e-5)


@pytest.mark.parametrize("step", range(60, 60 + KEPT))
def test_a_spike_around_a_restart_is_logged_with_the_step_after_it(tmp_path, step):
    spiky = case(70, optimizer=lambda: keras.optimizers.SGD(1e-9))
    spiky.y[step * BATCH : (step + 1) * BATCH] *= 100
    spiky.train(lens(tmp_path, every=1_000))
    assert {step, step + 1} <= {*ll.read(tmp_path).steps}


def test_a_copy_on_the_device_gives_back_large_and_small_variables_of_any_type():
    from tb_layerlens.backends.jax import history

    shapes = [(3,), (300, 300), (), (0, 2), (2, 5), (70_000,)]
    types = ("float32", "bfloat16", "int32", "bool")
    values = [(normal(*shape) * 9).astype(dtype) for shape in shapes for dtype in types]
    arrays = list(map(keras.ops.array, values))
    kept = history.JaxHistory(None, True, ARRAYS(None), None, None)._copies(arrays, on_device=True)
    for array in arrays:  # As the next step does.
        array.delete()
    for value, copy in zip(values, kept, strict=True):
        np.testing.assert_array_equal(history._placed(*copy), value, strict=True)
