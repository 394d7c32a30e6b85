"""A few of the benchmark's Keras trainings, to keep the rules and the capture in step."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from benchmarks.findings import data, faults, networks, tuning
from benchmarks.findings.scoring import LEAST_SKILL
from benchmarks.findings.training import Trainer
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import Case, fresh, lens, normal

pytestmark = pytest.mark.slow

NAMES = [
    "nan_in_the_forward_pass",
    "mostly_dead_midway",
    "saturated_by_large_inputs",
    "tiny_weights",
    "adam_at_a_third",
    "stopped_gradient",
    "float16_without_scaling",
    *["python_number_in_each_step"] * (BACKEND == "tensorflow"),
    "residual_with_zero_scales",
    "mixed_float16",
]


def faults_in(folder):
    return [finding for finding in ll.diagnose(folder) if finding.severity != "note"]


@pytest.mark.parametrize("name", NAMES)
def test_the_planted_cause_is_the_only_fault(name, tmp_path):
    (case,) = (case for case in tuning.CASES if case.name == name)
    skill = case.train(Trainer(str(tmp_path), 0, {}))
    found = faults_in(tmp_path)
    if case.planted:
        assert len(found) == 1
        assert case.planted.is_first_of(found)
        assert case.planted.nan_step is None or case.planted.step_is_right(found)
    else:
        assert skill >= LEAST_SKILL
        assert found == []


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Its cross-entropy looks through to logits.")
@pytest.mark.parametrize("load", [data.digits, data.cancer], ids=["softmax", "sigmoid"])
def test_huge_weights_behind_a_loss_that_clips(tmp_path, load):
    task = load()
    model = fresh(lambda: networks.mlp(task, widths=[48] * 8, **faults.normal(1)))
    Trainer(str(tmp_path), 0, {}).fit(task, model, steps=30)
    (finding,) = faults_in(tmp_path)
    assert (finding.rule, finding.layer, finding.step) == ("saturation", "head", 0)
    assert "hidden1/kernel starts with a spread of" in finding.advice
    assert "from_logits=True" in finding.advice


def test_an_adapter_that_starts_at_zero_is_not_blamed(tmp_path):
    layers = [keras.layers.Dense(64, "relu", lora_rank=4), keras.layers.Dense(4)]
    model = fresh(lambda: keras.Sequential([keras.Input([8]), *layers]))
    model.compile(keras.optimizers.Adam(3e-4), keras.losses.SparseCategoricalCrossentropy(True))
    unrelated = normal(4_096, 8), normal(4_096, 4, seed=1).argmax(1)
    model.fit(*unrelated, verbose=0, callbacks=[ll.LayerLens(tmp_path, strict=True)])
    (finding,) = (one for one in ll.diagnose(tmp_path) if one.rule == "no_progress")
    assert "lora" not in finding.advice


@pytest.mark.parametrize("is_frozen", [True, False])
def test_targets_that_are_all_alike_suit_a_frozen_discriminator(tmp_path, is_frozen):
    def make():
        judge = keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid")])
        judge.trainable = not is_frozen
        return keras.Sequential([keras.Input((4,)), layers.Dense(2), judge])

    case = Case(make, x=normal(640, 4), y=np.ones((640, 1)), loss="binary_crossentropy")
    case.optimizer, case.fit = lambda: keras.optimizers.Adam(0.1), {"batch_size": 32, "epochs": 1}
    case.train(lens(tmp_path))
    assert any(one.rule == "output_mismatch" for one in ll.diagnose(tmp_path)) != is_frozen
