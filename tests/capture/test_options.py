"""The callback's options, and what happens when LayerLens fails."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow.tracing import listener
from tb_layerlens.backends.tensorflow.tracing.twins import Twin
from tb_layerlens.capture import measuring
from tests.conformance.oracle import BATCH, Case, assert_same_weights, normal

EAGER = Case(compile={"run_eagerly": True})


def logged(log_dir, case=EAGER, **options):
    case.train(ll.LayerLens(log_dir, strict=True, **options))
    return ll.read(log_dir)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "every must be at least 1, but is 0"),
        ({"every": "batch"}, "'batch'.*\"epoch\""),
        ({"every": 2.5}, "2.5"),
        ({"layers": "conv("}, r"'conv\('.*regular expression"),
        ({"layers": ["dense"]}, r"\['dense'\].*regular expression"),
        ({"examples": -1}, "-1.*or 0"),
        ({"max_snapshot_bytes": "1GB"}, "'1GB'.*number of bytes"),
        ({"initial_step": -3}, "-3"),
        ({"trace_nan": "no"}, "True or False.*'no'"),
        ({"log_dir": 7}, "7.*folder"),
    ],
)
def test_a_bad_option_fails_at_construction(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ll.LayerLens(**options)


def test_a_filter_that_matches_nothing_says_so(tmp_path):
    with pytest.warns(ll.LayerLensWarning, match="'conv' matches none of hidden, out"):
        EAGER.train(ll.LayerLens(tmp_path, layers="conv"))


def test_the_snapshot_budget_keeps_room_for_the_final_weights(tmp_path):
    def size(run):
        return sum(file.stat().st_size for file in (tmp_path / run).rglob("*.safetensors"))

    logged(tmp_path / "all")
    budget = size("all") * 3 // 4
    run = logged(tmp_path / "cut", max_snapshot_bytes=budget)
    assert size("cut") <= budget
    assert (
        run.tensor("out/kernel", "weight", 0).shape == run.tensor("out/kernel", "weight", 10).shape
    )
    assert "max_snapshot_bytes" in run.problems[0]


def test_beside_keras_own_tensorboard_callback(tmp_path):
    Case().train(keras.callbacks.TensorBoard(tmp_path), ll.LayerLens(tmp_path, strict=True))
    tags = {
        folder: {
            value.tag
            for file in (tmp_path / folder).glob("events.*")
            for event in tf.compat.v1.train.summary_iterator(str(file))
            for value in event.summary.value
        }
        for folder in ("train", "layerlens")
    }
    assert "epoch_loss" in tags["train"] and not any("layerlens" in tag for tag in tags["train"])
    assert "layerlens/scalars" in tags["layerlens"]


@pytest.mark.parametrize("scale", [1e-30, 1e30, 0.0, np.inf])
@pytest.mark.slow
def test_extreme_activations(tmp_path, scale):
    class Extreme(keras.Model):
        def __init__(self):
            super().__init__()
            self.scaled = layers.Lambda(lambda x: x * scale, name="scaled")
            self.empty = layers.Lambda(lambda x: x[:, :0], name="empty")
            self.out = layers.Dense(2)

        def call(self, x):
            self.scaled(x), self.empty(x)
            return self.out(x)

    x = normal(27, 4)
    x[0, 0] = 0
    run = logged(tmp_path, Case(Extreme, x=x, fit={"epochs": 1}))
    with np.errstate(invalid="ignore"):
        values = (x[:BATCH] * np.float32(scale)).astype("float64")
    stats, finite = run.stats("scaled", "activation", 0), values[np.isfinite(values)]
    assert (stats.nan, stats.inf) == (np.isnan(values).sum(), np.isinf(values).sum())
    if finite.size:
        want = [finite.mean(), finite.std(), np.linalg.norm(finite)]
        np.testing.assert_allclose([stats.mean, stats.std, stats.norm], want, rtol=1e-12)
    assert run.stats("empty", "activation", 0).count == 0


@pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])
@pytest.mark.parametrize(
    "victim", [(listener.Listener, "_end"), (measuring.StepValues, "record")], ids=["hook", "after"]
)
def test_our_failure_warns_once_and_training_goes_on(tmp_path, monkeypatch, victim, eager):
    def fail(*_):
        raise RuntimeError("planted")

    case = Case(compile={"run_eagerly": eager})
    monkeypatch.setattr(*victim, fail)
    with pytest.warns(ll.LayerLensWarning, match="planted.*Training goes on") as caught:
        model = case.train(ll.LayerLens(tmp_path))
    assert len(caught) == 1
    assert_same_weights(model.get_weights(), case.train().get_weights())
    with pytest.raises(ll.LayerLensError, match="planted"):
        case.train(ll.LayerLens(tmp_path, strict=True))


@pytest.mark.slow
def test_a_twin_that_cannot_run_is_undone(tmp_path, monkeypatch):
    run = Twin.run

    def run_out_of_memory(self, call):
        run(self, call)
        raise tf.errors.ResourceExhaustedError(None, None, "planted")

    monkeypatch.setattr(Twin, "run", run_out_of_memory)
    with pytest.warns(ll.LayerLensWarning, match="planted"):
        model = Case().train(ll.LayerLens(tmp_path))
    assert_same_weights(model.get_weights(), Case().train().get_weights())


def test_a_directory_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(ll.LayerLensWarning, match="could not write") as caught:
        EAGER.train(ll.LayerLens(tmp_path / "file" / "run"))
    assert len(caught) == 1


def test_another_back_end_warns_once_and_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(
        keras.backend, "backend", lambda: "openvino"
    )  # Only the public name changes.
    with pytest.warns(ll.LayerLensWarning, match="openvino back end is not supported") as caught:
        model = EAGER.train(ll.LayerLens(tmp_path))
    assert (len(caught), int(model.optimizer.iterations), list(tmp_path.iterdir())) == (1, 10, [])
