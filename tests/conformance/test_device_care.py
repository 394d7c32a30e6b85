"""We neither hold a device up nor take the memory that training needs. A CPU stands in for it."""

import threading
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.continuity import Training
from tb_layerlens.capture.device import keeping, placement
from tb_layerlens.capture.protocols import Memory
from tb_layerlens.capture.recent_steps import RecentSteps
from tb_layerlens.capture.session import Session
from tb_layerlens.records import format
from tb_layerlens.records.origin import Origin
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    ROUNDING,
    Case,
    X,
    assert_same_weights,
    documents,
    lens,
    normal,
    why,
)
from tests.conformance.test_device_path import ARRAYS, out_of_memory

not_on_torch = pytest.mark.skipif(BACKEND == "torch", reason="It is about compiled steps.")
# Whole batches, so that there is one step to compile.
SIZE = {"x": normal(48, 4), "y": normal(48, 2, seed=1), "fit": {"epochs": 1}}


@pytest.fixture(autouse=True)
def force(monkeypatch):
    monkeypatch.setenv(placement.FORCE, "1")


@pytest.fixture
def waited_for(monkeypatch):
    """By a step's number, the numbers and pairs that the training's thread read before the next."""
    found, own, run = {}, threading.get_ident(), Session.run
    if BACKEND == "tensorflow":
        from tb_layerlens.backends.tensorflow import private

        victims = [(private, "total"), (private, "view")]
    elif BACKEND == "jax":
        victims = [(ARRAYS, "to_numpy")]
    else:  # Its numbers on a CPU are read at once, so what counts is when they are asked for.
        from tb_layerlens.backends.torch import observer

        host, send_for = SimpleNamespace(wait=lambda late: late()), observer.send_for
        victims = [(host, "wait")]

        def sent_for(number):
            late = send_for(number)
            return lambda: host.wait(late)

        monkeypatch.setattr(observer, "send_for", sent_for)

    def noting(read):
        def noted(*args):
            value = read(*args)
            if found and threading.get_ident() == own and np.size(value) <= 2:
                found[max(found)] += np.ravel(value).tolist()
            return value

        return noted

    def step(session, *args, **kwargs):
        found[session.step] = []
        return run(session, *args, **kwargs)

    for victim in victims:
        monkeypatch.setattr(*victim, noting(getattr(*victim)))
    monkeypatch.setattr(Session, "run", step)
    return found


class Skip:
    from_json = staticmethod(lambda body: (body["applied"], body["scale"], body["skipped"]))


def test_a_step_is_queued_before_the_last_ones_loss_and_scale_are_read(tmp_path, waited_for):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**126)

    # Gradients this large overflow at each of these scales, so no step changes a weight.
    case = Case(**SIZE | {"y": SIZE["y"] * 1e5}, optimizer=scaled)
    model = case.train(lens(tmp_path, every=100))
    by_hand = ((model.predict(case.x, verbose=0) - case.y) ** 2).reshape(8, -1).mean(1)
    losses = ll.read(tmp_path).curve("loss")[1]
    np.testing.assert_allclose(losses, by_hand, 1e-5)
    skips = {step: (0, 2.0 ** (125 - step), step + 1) for step in range(8)}
    assert documents(tmp_path, format.SKIP, Skip) == skips
    for step in range(1, 7):
        assert not {losses[step], skips[step][1]} & {*waited_for[step]}


def test_so_is_a_logged_step(tmp_path, monkeypatch):
    run_so_far, follow = {}, Training.follow

    def noted(training, step, *args):
        run_so_far[step] = training.step
        follow(training, step, *args)

    monkeypatch.setattr(Training, "follow", noted)
    Case(**SIZE).train(lens(tmp_path, every=3))
    assert ll.read(tmp_path).steps == [0, 3, 6]
    assert list(run_so_far) == list(range(8))
    assert (run_so_far[2], run_so_far[5]) == (4, 7)


@not_on_torch
def test_so_is_an_execution_of_several_steps(tmp_path, waited_for):
    case = Case(**SIZE, compile={"steps_per_execution": 2})
    case.optimizer = lambda: keras.optimizers.SGD(0.0)
    model = case.train(lens(tmp_path, every=100))
    by_hand = ((model.predict(case.x, verbose=0) - case.y) ** 2).reshape(8, -1).mean(1)
    losses = ll.read(tmp_path).curve("loss")[1]
    np.testing.assert_allclose(losses, by_hand, 1e-5)
    for step in (2, 4):
        assert not {*losses[step : step + 2]} & {*waited_for[step]}


@pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch.")
def test_so_is_a_step_of_torch_compile(tmp_path, waited_for):
    import torch

    case = Case(**SIZE, compile={"jit_compile": True}, optimizer=lambda: keras.optimizers.SGD(0.0))
    with torch.compiler.set_stance("force_eager"):  # Compiling it would take a minute.
        model = case.train(lens(tmp_path, every=100))
        by_hand = ((model.predict(case.x, verbose=0) - case.y) ** 2).reshape(8, -1).mean(1)
    run = ll.read(tmp_path)
    np.testing.assert_allclose(run.curve("loss")[1], by_hand, 1e-5)
    assert "torch.compile" in why(run, "hidden", "activation", 0)
    assert not any(6 * (step + 1) in waited_for[step] for step in range(1, 7))


@pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch.")
def test_logging_every_compiled_step_is_no_advice_for_a_nan(tmp_path):
    import torch

    case = Case(compile={"jit_compile": True}, optimizer=lambda: keras.optimizers.SGD(1e10))
    with torch.compiler.set_stance("force_eager"):
        case.train(lens(tmp_path, every=100))
    (finding,) = (one for one in ll.diagnose(tmp_path) if one.rule == "non_finite")
    assert finding.step > 0
    assert "one plain forward and backward pass" in finding.advice


def fail_once(monkeypatch, owner, name, after=0):
    original, calls = getattr(owner, name), iter(range(10**6))

    def run(*args, **kwargs):
        if next(calls) == after:
            raise out_of_memory()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, run)


@not_on_torch
def test_kept_batches_give_way_to_an_unlogged_step(tmp_path, monkeypatch):
    if BACKEND == "jax":
        from tb_layerlens.backends.jax.executions import Execution as Step
    else:
        from tb_layerlens.backends.tensorflow.tracing.loss_outputs import WithLosses as Step

    case = Case(**SIZE)
    fail_once(monkeypatch, Step, "__call__", after=3)
    with pytest.warns(ll.LayerLensWarning, match="the device ran out of memory"):
        model = case.train(ll.LayerLens(tmp_path, every=6))
    assert_same_weights(model.get_weights(), case.train().get_weights(), ROUNDING)
    run = ll.read(tmp_path)
    assert run.curve("loss")[0].tolist() == list(range(8))
    assert run.stats("hidden", "activation", 6).count == 6 * 5


def test_without_room_for_a_copy_the_host_keeps_the_weight(tmp_path, monkeypatch):
    keep = keeping.WeightKeeper.keep

    def without_room(*args):
        with monkeypatch.context() as patch:
            fail_once(patch, ARRAYS, "copies")
            return keep(*args)

    monkeypatch.setattr(keeping.WeightKeeper, "keep", without_room)
    with pytest.warns(ll.LayerLensWarning, match="out of memory, so the host measured"):
        Case(**SIZE).check(tmp_path, strict=False)


def test_without_room_for_a_replay_a_nan_gets_a_range_of_steps(tmp_path, monkeypatch):
    class Overflowing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 3:
                self.model.optimizer.learning_rate = float("nan")

    fail_once(monkeypatch, RecentSteps, "replay")
    Case(**SIZE).train(lens(tmp_path, every=100), Overflowing())
    assert "no room for a replay" in str(ll.diagnose(tmp_path)[0])


def on_copying_the_variables_to_the_host(monkeypatch, note):
    if BACKEND == "torch":
        from tb_layerlens.backends.torch import history as owner

        name, is_for_the_host = "copies", lambda _, to=None: to
    elif BACKEND == "jax":
        from tb_layerlens.backends.jax import history as owner

        name, is_for_the_host = "_on_host", lambda _: True
    else:
        from tb_layerlens.backends.tensorflow.replay import state as owner

        name, is_for_the_host = "_on_host", lambda _: True
    original = getattr(owner, name)

    def copy(*args):
        if is_for_the_host(*args):
            note()
        return original(*args)

    monkeypatch.setattr(owner, name, copy)


@pytest.mark.parametrize(
    ("memory", "copied_at"),
    [(Memory(10**6, 10**9), {0}), (Memory(10**6, 10**6 + 1_000), {0, 3}), (Memory(), {0, 3})],
    ids=["room", "little room", "unknown"],
)
@pytest.mark.slow
def test_the_watch_leaves_its_variables_on_a_device_with_room(
    tmp_path, monkeypatch, waited_for, memory, copied_at
):
    class Overflowing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 4:
                self.model.optimizer.learning_rate = float("nan")

    steps = set()
    on_copying_the_variables_to_the_host(monkeypatch, lambda: steps.add(max(waited_for)))
    monkeypatch.setattr(ARRAYS, "memory", lambda _: memory)
    monkeypatch.setattr(
        replay_limits, "MAX_BATCH_BYTES", (SIZE["x"].nbytes + SIZE["y"].nbytes) / 2.4
    )
    Case(**SIZE).train(lens(tmp_path, every=100), Overflowing())
    assert steps - {5} == copied_at  # The replay keeps what it has to put back.
    (found,) = documents(tmp_path, format.ORIGIN, Origin).values()
    assert (found.stage, found.first_step, found.last_step) == ("update", 4, 4)
    # The replay came to the same weights before that step.
    before = Case(**SIZE | {"x": SIZE["x"][:24], "y": SIZE["y"][:24]}).train().get_weights()[0]
    np.testing.assert_allclose(ll.read(tmp_path).tensor("hidden/kernel", "weight", 4), before, 1e-5)


@pytest.mark.parametrize("value", [1.0, np.inf, np.nan])
@pytest.mark.parametrize("is_forced", ["", "1"], ids=["host", "device"])
def test_weights_are_checked_together(monkeypatch, value, is_forced):
    monkeypatch.setenv(placement.FORCE, is_forced)
    arrays = ARRAYS(None) if BACKEND == "jax" else ARRAYS()
    values = [np.full((3, 5), 3e38, "f"), np.zeros(0, "f"), np.float16([-2, value]), np.float32(0)]
    tensors = list(map(keras.ops.convert_to_tensor, values))
    assert bool(arrays.all_finite(tensors, False)) == np.isfinite(value)
    assert bool(arrays.all_finite(tensors, True)) != np.isnan(value)


@pytest.mark.skipif(BACKEND != "torch", reason="Only its norm does not know the type.")
@pytest.mark.parametrize("value", [1.0, np.inf, np.nan])
def test_weights_in_float8_are_checked_too(value):
    import torch

    tensors = [torch.ones(3), torch.tensor([[-2, value]]).to(torch.float8_e5m2)]
    assert bool(ARRAYS().all_finite(tensors, False)) == np.isfinite(value)
    assert bool(ARRAYS().all_finite(tensors, True)) != np.isnan(value)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The others tell it openly.")
def test_the_limit_of_a_devices_memory_is_known():
    from tensorflow.python.client.device_lib import list_local_devices

    from tb_layerlens.backends.tensorflow.private import memory_limits

    assert set(memory_limits("CPU")) == {list_local_devices()[0].memory_limit}


@pytest.mark.parametrize("options", [{}, {"trace_nan": False}], ids=["watch", "no watch"])
def test_variables_over_the_cap_are_not_copied_at_the_first_step(tmp_path, monkeypatch, options):
    on_copying_the_variables_to_the_host(monkeypatch, lambda: pytest.fail("They were copied."))
    monkeypatch.setattr(replay_limits, "MAX_STATE_BYTES", X[:4].nbytes)
    Case(**SIZE).train(lens(tmp_path, **options))
    assert ll.read(tmp_path).stats("hidden", "activation", 0).count == 6 * 5


@pytest.mark.skipif(BACKEND != "jax", reason="Only there is a step's need known beforehand.")
def test_a_logged_step_that_would_not_fit_is_not_run(tmp_path, monkeypatch):
    free = iter([10**9, 0, 0])
    monkeypatch.setattr("tb_layerlens.backends.jax.twins.free_bytes", lambda _: next(free))
    case = Case(**SIZE)
    with pytest.warns(ll.LayerLensWarning, match="out of memory.*only the weights"):
        model = case.train(ll.LayerLens(tmp_path, every=2, examples=0))
    assert_same_weights(model.get_weights(), case.train().get_weights(), ROUNDING)
    run = ll.read(tmp_path)
    assert run.stats("hidden", "activation", 2).count == 6 * 5
    assert all(run.stats("out/kernel", "update", step).std for step in (0, 2, 4, 6))
    with pytest.raises(ll.NotLoggedError):
        run.stats("hidden", "activation", 4)
