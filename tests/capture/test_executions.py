"""Our loop over the steps of an execution takes what Keras' own takes, or gives way to it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tb_layerlens as ll
from tb_layerlens.backends.tensorflow.executions import Execution
from tb_layerlens.capture import replay_limits
from tb_layerlens.capture.device import placement
from tests.conformance.oracle import BATCH, assert_same_weights, fresh, lens, mlp, normal
from tests.conformance.test_executions import case_of, losses_by_hand, one_by_one

pytestmark = pytest.mark.slow
STEPS, BAD = 16, 10


class Pooling(keras.Model):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.out = pool, layers.Dense(2, name="out")

    def call(self, x):
        return self.out(self.pool(x))


def rows(step):
    """Their number changes from step to step."""
    return normal(BATCH, 2 + step % 3, 4, seed=step)


FORMS = {
    "lengths": (rows, tf.TensorSpec((BATCH, None, 4)), lambda x: ops.mean(x, 1)),
    "dict": (
        lambda step: {"z": rows(step), "a": np.arange(BATCH, dtype="uint8")},
        {"z": tf.TensorSpec((BATCH, None, 4)), "a": tf.TensorSpec(BATCH, "uint8")},
        lambda x: ops.mean(x["z"], 1) * ops.cast(x["a"][:, None], "float32"),
    ),
    "ragged": (
        lambda step: tf.RaggedTensor.from_tensor(rows(step), lengths=[1, 2] * 3),
        tf.RaggedTensorSpec((BATCH, None, 4), ragged_rank=1),
        lambda x: tf.reduce_mean(x, 1),
    ),
    "strings": (
        lambda step: rows(step)[:, 0].astype(str),
        tf.TensorSpec((BATCH, 4), "string"),
        tf.strings.to_number,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_batches_of_any_form(tmp_path, form):
    make, spec, pool = FORMS[form]

    def batches():
        for step in range(STEPS):
            yield make(step), normal(BATCH, 2, seed=step) * (np.nan if step == BAD else 1)

    def train(steps, *callbacks):
        data = tf.data.Dataset.from_generator(batches, output_signature=specs).take(steps)
        model = fresh(lambda: Pooling(pool))
        model.compile("sgd", "mse", steps_per_execution=4)
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    specs = spec, tf.TensorSpec((BATCH, 2))
    assert_same_weights(train(8, lens(tmp_path / "well", every=100)), train(8))
    train(STEPS, lens(tmp_path / "ill", every=100))
    steps, losses = ll.read(tmp_path / "ill").curve("loss")
    assert (steps.tolist(), np.isnan(losses).argmax()) == (list(range(STEPS)), BAD)
    finding = ll.diagnose(tmp_path / "ill")[0]
    assert (finding.last_step or finding.step) == BAD
    assert ("hold strings" if form == "strings" else "already in the input y") in finding.message


@pytest.mark.parametrize("refused", [False, True], ids=["the loop", "its batches"])
def test_a_loop_that_a_device_refuses(tmp_path, monkeypatch, refused):
    def refusing(execution, iterator, count, keeps):
        if keeps == refused:
            raise tf.errors.NotFoundError(None, None, "No kernel")
        return steps(execution, iterator, count, keeps)

    steps, case = Execution._steps, case_of(12, 4)
    monkeypatch.setattr(Execution, "_steps", refusing)
    with pytest.warns(ll.LayerLensWarning, match="No kernel"):
        logged = case.train(ll.LayerLens(tmp_path, every=100))
    assert_same_weights(logged.get_weights(), case.train().get_weights())
    wanted = losses_by_hand(case, one_by_one(case)[1])
    if not refused:
        wanted = [*wanted[:4], np.mean(wanted[4:8]), np.mean(wanted[8:])]
    np.testing.assert_allclose(ll.read(tmp_path).curve("loss")[1], wanted, 1e-4)


def test_an_error_within_an_execution_still_says_where_it_was_made(tmp_path):
    class Checking(layers.Layer):
        def call(self, x):
            return tf.debugging.check_numerics(x, "planted")

    case = case_of(12, 4, make=lambda: keras.Sequential([mlp(), Checking()]))
    case.x[9 * BATCH] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_executions.py.*in call"):
        case.train(lens(tmp_path, every=100))


def test_a_further_fit_with_other_batches(tmp_path):
    case, callback = case_of(12, 4), lens(tmp_path, every=100)
    model = case.train(callback)
    model.fit(case.x, case.y, BATCH // 2, shuffle=False, verbose=0, callbacks=[callback])
    assert ll.read(tmp_path).curve("loss")[0].tolist() == list(range(36))


def test_noise_in_a_validation_is_not_repeated(tmp_path):
    class Noisy(layers.Layer):
        def call(self, x, training=False):
            return x if training else x + tf.random.normal(tf.shape(x))

    case = case_of(8, 2, make=lambda: keras.Sequential([mlp(), Noisy()]))
    case.fit = {"validation_data": (case.x, case.y)}
    logged, plain = case.train(lens(tmp_path)), case.train()
    assert logged.history.history == plain.history.history


def test_a_full_device_keeps_no_batches(tmp_path, monkeypatch):
    monkeypatch.setenv(placement.FORCE, "1")
    monkeypatch.setattr(replay_limits, "has_spare_room", lambda memory: False)
    case = case_of(12, 4)
    case.y[9 * BATCH] = np.nan
    case.train(lens(tmp_path, every=100))
    finding = ll.diagnose(tmp_path)[0]
    assert (finding.last_step, "no room to keep the batches" in finding.message) == (9, True)
