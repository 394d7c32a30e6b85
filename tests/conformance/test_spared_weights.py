"""A NaN loss that spoils no weight is a warning, and the watch goes on after it."""

import keras
import numpy as np
import pytest
from keras import ops

import tb_layerlens as ll
from tb_layerlens.capture.device import placement
from tests.conformance.oracle import Case, assert_same_weights, normal
from tests.conformance.test_nan_watch import BATCH, forward_trap, trapped

pytestmark = pytest.mark.slow
STEPS, RULE = 48, "non_finite"


def with_a_constant(y, predictions):
    """A missing second target spoils the loss, but not its gradient."""
    return ops.square(y[:, 0] - predictions[:, 0]) + 0 * y[:, 1]


def told(folder, missing=(), trapped_at=(), **options):
    x, y = normal(STEPS * BATCH, 4), normal(STEPS * BATCH, 2, seed=1)
    x[:, 0] = 1
    x[[at * BATCH for at in trapped_at], 0] = -1
    y[[at * BATCH for at in missing], 1] = np.nan
    fit = {"batch_size": BATCH, "epochs": 1}
    case = Case(trapped(forward_trap), x=x, y=y, loss=with_a_constant, fit=fit, **options)
    lens = ll.LayerLens(folder, strict=True, every=100)
    assert_same_weights(case.train(lens).get_weights(), case.train().get_weights(), case.drift)
    return [(f.severity, f.step, f.last_step, f.layer) for f in lens.findings if f.rule == RULE]


@pytest.mark.parametrize("way", ["host", "device", "executions"])
def test_a_later_nan_that_does_harm_is_traced_too(tmp_path, monkeypatch, way):
    if way == "device":
        monkeypatch.setenv(placement.FORCE, "1")
    compile = {"steps_per_execution": 4} if way == "executions" else {}
    found = told(tmp_path, missing=[5, 6, 21], trapped_at=[30], compile=compile)
    assert found == [("error", 30, None, "trap"), ("warning", 5, None, None)]


@pytest.mark.parametrize("added_up", [None, 4])
def test_a_loss_scaler_lives_through_single_ones_but_not_through_a_row(tmp_path, added_up):
    def scaled():
        inner = keras.optimizers.SGD(0.01, gradient_accumulation_steps=added_up)
        return keras.optimizers.LossScaleOptimizer(inner, 2.0**10)

    found = told(tmp_path, missing=[5], trapped_at=range(17, STEPS), optimizer=scaled)
    assert found == [("error", 17, None, "trap"), ("warning", 5, None, None)]
