"""`watch` around a hand-written step gives the same on every back end."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance import own_loops
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import (
    BATCH,
    Case,
    assert_same_weights,
    both_loss_scales,
    normal,
)
from tests.conformance.own_loops import check, train
from tests.docs.examples import run_examples_on
from tests.docs.pages import DOCS


def normalized():
    stack = [layers.Dense(5, "tanh", name="hidden"), layers.BatchNormalization(name="norm")]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2, name="out")], name="net")


@pytest.mark.parametrize("is_on_device", [False, True], ids=["host", "device"])
def test_every_number_of_a_step(tmp_path, force, is_on_device):
    if is_on_device:
        force()
    run = check(Case(normalized), tmp_path)
    assert run.steps == [0, 2, 4]
    assert run.graph().edges[1:] == [("hidden", "norm"), ("norm", "out"), ("out", "loss")]
    assert run.metrics(2)["error"] == pytest.approx(run.metrics(2)["loss"])
    assert run.stats("target", "target", 4).count == 3 * 2
    assert list(run.curve("loss")[0]) == list(range(5))
    np.testing.assert_allclose(run.curve("learning_rate"), [range(5), [0.01] * 5], 1e-6)
    assert run.problems == []


def test_the_final_weights_are_the_trainings(tmp_path):
    model, _ = train(Case(), tmp_path)
    np.testing.assert_array_equal(
        ll.read(tmp_path).tensor("out/kernel", "weight", 5), model.get_weights()[2]
    )


@both_loss_scales
def test_loss_scaling_is_undone(tmp_path, optimizer):
    check(Case(optimizer=optimizer), tmp_path)


def test_dropout_draws_what_it_would(tmp_path):
    def make():
        return keras.Sequential([keras.Input((4,)), layers.Dense(2), layers.Dropout(0.5)])

    case = Case(make)
    assert_same_weights(train(case, tmp_path)[1][-1], train(case)[1][-1], case.drift)
    assert ll.read(tmp_path).stats("dropout", "activation", 2).zero


def test_without_a_model_the_outermost_keeps_its_name(tmp_path):
    _, history = train(Case(normalized), tmp_path, model=None)
    run = ll.read(tmp_path)
    assert run.names("activation") == ["net/hidden", "net/norm", "net/out", "net"]
    update = history[1][0] - history[0][0]
    assert run.stats("net/hidden/kernel", "update", 0).mean == pytest.approx(update.mean(), 1e-4)
    assert run.stats("net/hidden/kernel", "weight_gradient", 0).norm


def test_the_count_goes_on_from_the_optimizer(tmp_path):
    model, _ = train(Case())
    train(Case(), tmp_path, made=model)
    assert ll.read(tmp_path).steps == [6, 8]


def test_a_hand_written_loss_is_known_by_its_value(tmp_path):
    def make():
        return keras.Sequential([keras.Input((4,)), layers.Dense(2, "sigmoid", name="out")])

    train(Case(make, y=normal(27, 2) * 30), tmp_path, every=1)
    assert ll.diagnose(tmp_path)[0].rule == "output_mismatch"


def test_a_nan_between_logged_steps(tmp_path):
    def make():
        root = layers.Lambda(lambda x: keras.ops.sqrt(x + 20), name="root")
        return keras.Sequential([keras.Input((4,)), root, layers.Dense(2)])

    x = normal(27, 4)
    x[3 * BATCH, 0] = -30
    train(Case(make, x=x), tmp_path, every=100)
    found = ll.diagnose(tmp_path)[0]
    assert found.rule == "non_finite"
    if BACKEND == "torch":  # As for an eager step of TensorFlow.
        assert "runs Python code" in found.message
    else:
        assert (found.step, found.layer) == (3, "root")


def test_the_steps_own_error_passes_through(tmp_path):
    case = Case(x=normal(27, 3))
    with pytest.raises(ValueError, match=r"expected axis -1|incompatible"):
        train(case, tmp_path)


def test_several_models_are_left_out(tmp_path):
    with pytest.raises(TypeError, match="With several, leave it out"):
        ll.watch(own_loops.squared_error, tmp_path, [normalized(), normalized()])


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Its examples run in tests/docs.")
def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"ll": ll, "model": Case().model(), "x": normal(64, 4), "y": normal(64, 2)}
    run_examples_on(BACKEND, DOCS / "recording.md", given)
    run = ll.read(f"logs/{BACKEND}_loop")
    assert (run.steps, run.problems) == ([0, 1], [])
    assert run.names("activation_gradient") == ["hidden", "out"]
