"""What goes wrong when the weights themselves have 16 bits, or an output outgrows float16."""

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from benchmarks.findings import data

pytestmark = pytest.mark.slow


def fit(folder, dtype, rate, scale=1.0, steps=60, optimizer=keras.optimizers.RMSprop):
    keras.utils.set_random_seed(0)
    x, y = data.digits().batches(steps, 32, 0)
    spread = keras.initializers.RandomNormal(stddev=0.15 * scale)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Dense(32, "relu", kernel_initializer=spread, dtype=dtype, name="hidden"),
            keras.layers.Dense(32, kernel_initializer=spread, dtype=dtype, name="wide"),
            keras.layers.Dense(10, name="out", trainable=False),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer(rate, epsilon=1e-8), loss)
    before = model.get_weights()[0]
    model.fit(x, y, shuffle=False, verbose=0, callbacks=[ll.LayerLens(folder, strict=True)])
    return ll.diagnose(folder), np.mean(model.get_weights()[0] == before)


def test_steps_that_bfloat16_rounds_away(tmp_path):
    found, unchanged = fit(tmp_path, "bfloat16", 2e-5)
    assert unchanged > 0.8
    assert (found[0].severity, found[0].rule) == ("warning", "update_too_small")
    assert "bfloat16, which cannot hold such small steps" in found[0].message
    assert "float32" in found[0].advice


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 5e-3), ("mixed_bfloat16", 2e-5)])
def test_steps_that_arrive_are_not_blamed_on_rounding(tmp_path, dtype, rate):
    found, unchanged = fit(tmp_path, dtype, rate)
    assert unchanged < 0.2
    assert not any("bfloat16" in one.message for one in found)


def test_adam_whose_own_factors_are_rounded(tmp_path):
    found, unchanged = fit(tmp_path, "bfloat16", 5e-3, optimizer=keras.optimizers.Adam)
    assert unchanged == 1
    assert "no step changes them at all" in found[0].message
    assert found[0].advice == "Keep the weights in float32, and use mixed_bfloat16 instead."


def test_adam_on_float16_weights(tmp_path):
    found, _ = fit(tmp_path, "float16", 1e-3, steps=3, optimizer=keras.optimizers.Adam)
    (nan,) = (one for one in found if one.rule == "non_finite")
    assert "optimizer's update" in nan.message
    assert "Keep the weights in float32" in nan.advice


def test_an_output_beyond_float16(tmp_path):
    found, _ = fit(tmp_path, "mixed_float16", 1e-3, scale=2_000, steps=3)
    (nan,) = (one for one in found if one.rule == "non_finite")
    assert (nan.layer, nan.step) == ("wide", 0)
    assert nan.advice.endswith("Use mixed_bfloat16, or keep that layer in float32.")
