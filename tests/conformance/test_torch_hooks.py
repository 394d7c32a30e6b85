"""On PyTorch large tensors are measured as they are made, and are freed as without us."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from benchmarks.accelerator_device import Peak
from tb_layerlens.capture.device import placement, reducing
from tb_layerlens.records.measurement import Flag
from tests.conformance import test_models, test_nan_watch, test_training
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import Case, WeightHistory, assert_stats, lens, mlp, normal, why
from tests.conformance.test_device_path import ARRAYS, out_of_memory

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is about PyTorch.")


@pytest.fixture
def force(monkeypatch):
    monkeypatch.setenv(placement.FORCE, "1")


@pytest.fixture(params=["host", "device"])
def all_are_large(request, monkeypatch):
    if request.param == "device":
        request.getfixturevalue("force")
    for module in ("keras.dense.slots", "torch.outliner"):
        monkeypatch.setattr(f"tb_layerlens.backends.{module}.is_small", lambda shape: not shape)


def test_a_logged_step_takes_little_more_memory_than_a_plain_one(tmp_path, monkeypatch, force):
    def make():
        stack = [one for _ in range(8) for one in (layers.Dense(16), layers.ReLU())]
        return keras.Sequential([keras.Input((1_024, 16)), *stack])

    # Each activation takes 4 MB. The kernel's 32 MB would hide what holding them all takes.
    monkeypatch.setattr(reducing, "LEAST_BUDGET", 2_000_000)
    x, peaks = normal(64, 1_024, 16), []
    for callbacks in ([], [lens(tmp_path, trace_nan=False)]):
        with Peak("torch") as peak:
            Case(make, x=x, y=x, fit={"batch_size": 64, "epochs": 1}).train(*callbacks)
        peaks.append(peak.bytes)
    assert 8 * x.nbytes < peaks[0] < peaks[1] < 1.15 * peaks[0]
    assert ll.read(tmp_path).stats("re_lu", "activation_gradient", 0).std


def test_a_reentrant_checkpoint_says_why_it_has_no_gradient(tmp_path):
    from torch.utils.checkpoint import checkpoint

    class Saving(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(4), layers.Dense(2, name="second")

        def call(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=True)

    Case(Saving).train(lens(tmp_path))
    assert "autograd was off" in why(ll.read(tmp_path), "second", "activation_gradient")


@pytest.fixture
def soon_unfollowed(monkeypatch):
    """From the third logged step on, no op is heard of."""
    monkeypatch.setattr("tb_layerlens.backends.torch.observer._FOLLOWED_STEPS", 1)


def test_a_layer_that_is_first_called_late_gets_its_edges(tmp_path, soon_unfollowed):
    class Growing(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.late = layers.Dense(2, name="first"), layers.Dense(2, name="late")
            self.late.build((None, 2))

        def call(self, x):
            x = self.first(x)
            return self.late(x * 2) if int(self.optimizer.iterations) >= 6 else x

    with pytest.warns(UserWarning, match="Gradients do not exist"):
        Case(Growing).train(lens(tmp_path))
    run = ll.read(tmp_path)
    assert run.stats("late", "activation_gradient", 6).count == 6 * 2
    assert ("first", "late") in run.graph().edges


@pytest.mark.parametrize("step", [2, 6], ids=["followed", "unfollowed"])
def test_an_output_that_is_changed_in_place_later(tmp_path, soon_unfollowed, step):
    class Block(layers.Layer):
        def build(self, shape):
            self.inner = layers.Dense(2, name="inner")
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x).relu_()

    case = Case(lambda: keras.Sequential([keras.Input((4,)), Block(name="block")]))
    case.train(history := WeightHistory(), lens(tmp_path))
    run, (kernel, bias) = ll.read(tmp_path), history.weights[step]
    before = case.x[step % 5 * 6 :][:6] @ kernel + bias
    for name, wanted in (("block/inner", before), ("block", before.clip(0))):
        assert_stats(run, name, "activation", step, wanted)
    first = case.x[:2] @ history.weights[0][0]
    np.testing.assert_allclose(run.tensor("block/inner", "activation", 0), first, 1e-5)


@pytest.mark.usefixtures("all_are_large")
class TestWithStandIns:
    def test_a_change_in_place(self, tmp_path, soon_unfollowed):
        test_an_output_that_is_changed_in_place_later(tmp_path, soon_unfollowed, 6)

    def test_masks(self, tmp_path):
        test_models.test_masked_lstm_with_states_over_an_embedding(tmp_path, False)

    def test_logits(self, tmp_path):
        test_models.test_a_probability_head_reports_the_gradient_at_its_logits(
            tmp_path, False, "softmax"
        )
        assert ll.read(tmp_path).stats("out", "activation_gradient", 2).flags == Flag.LOGITS

    def test_a_skipped_step(self, tmp_path, mixed_precision, capsys):
        test_training.test_a_step_that_the_scaler_skips_is_marked(tmp_path, mixed_precision, capsys)

    @pytest.mark.parametrize("stage", ["forward", "backward"])
    def test_a_nan(self, tmp_path, capsys, stage):
        trap = getattr(test_nan_watch, f"{stage}_trap")
        test_nan_watch.test_between_logged_steps(tmp_path, capsys, stage, trap, False)

    def test_without_room_the_host_measures_and_unscales(self, tmp_path, monkeypatch, force):
        def fail(*_):
            raise out_of_memory()

        case = Case(optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
        case.check(tmp_path / "device")
        monkeypatch.setattr(ARRAYS, "summarize", fail)
        with pytest.warns(ll.LayerLensWarning, match="out of memory, so the host measured"):
            case.check(tmp_path / "host", strict=False)
        runs = [ll.read(tmp_path / name) for name in ("host", "device")]
        np.testing.assert_equal(*(one.tensor("out", "activation_gradient", 0) for one in runs))


@pytest.mark.parametrize("name", ["grad", "backward"])
def test_autograd_under_a_name_of_the_users(tmp_path, soon_unfollowed, name):
    import torch

    function = getattr(torch.autograd, name)

    class Own(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            loss = self.compute_loss(*data, self(data[0], training=True))
            values = [one.value for one in self.trainable_weights]
            gradients = function(loss, inputs=values) or [one.grad for one in values]
            with torch.no_grad():
                self.optimizer.apply(gradients, self.trainable_weights)
            return {}

    run = Case(lambda: Own([keras.Input((4,)), *mlp().layers])).check(tmp_path, step=3, every=3)
    assert run.curve("loss")[0].tolist() == list(range(10))
