"""Real trainings in NumPy, with data, loss and validation logged: is the cause named first?"""

import math
from dataclasses import replace

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.findings.diagnose import find
from tb_layerlens.findings.spikes import spikes
from tb_layerlens.reading.attempts import Span
from tb_layerlens.reading.run import data_of
from tb_layerlens.records.curves import Curve
from tests.findings.small_network import (
    BINARY,
    CATEGORICAL,
    SPARSE,
    Training,
    activation,
    batch_norm,
    dense,
    dropout,
    rescaling,
)

RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(1_000, 8))
SCORES = X @ RANDOM.normal(size=(8, 4)) / 3
CLASSES = SCORES.argmax(axis=1)
ONE_HOT, TAGS, AMOUNT = np.eye(4)[CLASSES], 1.0 * (SCORES > 0), SCORES[:, :1]
XOR = 1.0 * (X[:, :1] * X[:, 1:2] > 0)
PIXELS = (X * 60 + 128).clip(0, 255).round()


def net(units=4, function="softmax", hidden="relu", spread=None):
    return [
        dense("h1", 32, hidden, spread),
        dense("h2", 16, hidden, spread),
        dense("out", units, function, spread),
    ]


@pytest.fixture
def fit(new_folder):
    def fit(parts, loss=SPARSE, x=X, y=CLASSES, from_logits=False, **options):
        return Training(new_folder(), parts, loss, from_logits=from_logits).fit(x, y, **options)

    return fit


def faults(found):
    return [one for one in found if one.severity != "note"]


def first(folder):
    found = faults(ll.diagnose(folder))
    assert found, ll.diagnose(folder)
    return found[0]


def told(finding):
    return f"{finding.message} {finding.advice}"


def while_running(folder, steps):
    """The warnings and errors that a training would have printed after so many steps."""
    data = data_of(ll.read(folder))
    spans = [Span(span.streams, min(span.stop, steps)) for span in data.spans]
    return faults(find(replace(data, spans=spans), is_running=True))


MISMATCHES = {
    "range": (
        net(1, "sigmoid"),
        "mse",
        10 * AMOUNT,
        "out ends in a sigmoid, which cannot go above 1",
    ),
    "negative": (net(1, "relu"), "mse", AMOUNT, "ReLU, which cannot go below 0"),
    "one_unit": (net(1), BINARY, TAGS[:, :1], "Give out a sigmoid"),
    "one_unit_regression": (net(1), "mse", AMOUNT, "this is a regression"),
    "one_class": (net(1, "sigmoid"), CATEGORICAL, TAGS[:, :1], "use binary_crossentropy"),
    "twice": ([*net(), activation("again", "softmax")], SPARSE, CLASSES, "activation of out"),
    "relu_then_sigmoid": (
        [*net(1, "relu"), activation("last", "sigmoid")],
        BINARY,
        XOR,
        "below 0.5",
    ),
    "many_labels": (net(), CATEGORICAL, TAGS, "Give out a sigmoid, and use binary_crossentropy"),
    "relu_shares": (net(4, "relu"), CATEGORICAL, ONE_HOT, "Give out a softmax"),
    "logits": (net(4, "linear"), SPARSE, CLASSES, "from_logits=True"),
    "fractions": (net(), SPARSE, CLASSES / 255, "targets are fractions"),
    "from_one": (net(), SPARSE, CLASSES + 1, "classes 0 to 3"),
    "signs": (net(1, "sigmoid"), BINARY, 2 * XOR - 1, "Map the labels -1 and 1 to 0 and 1"),
    "classes_as_binary": (net(1, "sigmoid"), BINARY, CLASSES[:, None], "4 units and a softmax"),
    "broadcast": (net(1, "linear"), "mse", AMOUNT[:, 0], "reshape the targets to (n, 1)"),
    "softmax_for_amounts": (net(), "mse", SCORES, "Remove the activation of out"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_comes_first_and_is_known_from_the_first_step(fit, name):
    parts, loss, y, words = MISMATCHES[name]
    folder = fit(parts, loss, y=y, steps=60)
    (found,) = faults(ll.diagnose(folder))
    assert (found.rule, found.step) == ("output_mismatch", 0)
    assert words in told(found)
    assert [one.rule for one in while_running(folder, 1)] == ["output_mismatch"]


def test_probabilities_taken_as_logits(fit):
    assert "from_logits=False" in first(fit(net(), from_logits=True, steps=20)).advice


def test_labels_that_are_all_alike(fit):
    assert "examples seen are 0" in first(fit(net(), y=0 * CLASSES, steps=60)).message


def test_a_mismatch_does_not_hide_unscaled_inputs(fit):
    found = ll.diagnose(fit(net(1, hidden="tanh"), "mse", X * 1e4, AMOUNT, steps=60))
    assert [one.rule for one in faults(found)] == ["output_mismatch", "data_scale"]


@pytest.mark.parametrize(
    ("parts", "options", "layer", "words"),
    [
        (net(hidden="sigmoid"), {"x": PIXELS}, "x", "Divide them by 255"),
        (net(), {"x": X * np.logspace(0, 4, 8)}, "x", "feature 7"),
        (net(), {"x": X * 300, "adam": False, "rate": 0.05}, "x", "Standardise each feature"),
        ([rescaling(1e-4), *net()], {"adam": False, "rate": 0.05}, "x", "After rescaling"),
        ([rescaling(1.0), *net(hidden="tanh")], {"x": X * 500}, "x", "Adapt rescaling"),
        (net(1, "linear"), {"loss": "mse", "y": 1e5 * AMOUNT}, "target", "Standardise the targets"),
        (
            net(1, "linear"),
            {"loss": "mse", "y": 1e-4 * AMOUNT},
            "target",
            "Standardise the targets",
        ),
    ],
)
def test_unscaled_data_comes_before_what_it_did(fit, parts, options, layer, words):
    (found,) = faults(ll.diagnose(fit(parts, steps=100, **options)))
    assert (found.rule, found.layer, found.metric) == ("data_scale", layer, "data")
    assert words in told(found)


def test_unscaled_data_comes_before_the_nan_that_it_ends_in(fit):
    found = ll.diagnose(
        fit(net(1, "linear", "linear"), "mse", X * 1e3, AMOUNT, adam=False, steps=30)
    )
    assert [one.rule for one in found] == ["data_scale", "non_finite"]


def test_adams_rate_is_not_blamed_on_the_data(fit):
    found = ll.diagnose(fit(net(), x=X * 40, rate=1.0, steps=60))
    assert [(one.rule, one.severity == "note") for one in found] == [
        ("update_too_large", False),
        ("data_scale", True),
    ]


@pytest.mark.parametrize(
    ("parts", "options", "words"),
    [
        (net(), {"y": RANDOM.permutation(CLASSES), "rate": 1e-3}, "each target belongs"),
        (net(), {"adam": False, "rate": 1e-3}, "Raise the learning rate (it is 0.001)"),
        (net(), {"steps": 25, "rate": 3e-4}, "longer"),
        (net(1, "sigmoid", "linear"), {"loss": BINARY, "y": XOR}, "the model is linear"),
        (net(spread=1.5), {"rate": 3e-4}, "Use Glorot's or He's initializer"),
        (net(spread=0.0), {}, "All of h1/kernel starts at 0"),
        (net(spread=0.0, hidden="sigmoid"), {}, "All of h1/kernel starts at 0"),
        ([*net()[:2], dropout(0.98), net()[2]], {"steps": 100}, "dropout drops 98%"),
        ([*net(), dropout(0.5)], {}, "drops the model's own predictions"),
    ],
)
def test_a_model_that_does_not_learn_is_never_green(fit, parts, options, words):
    assert words in first(fit(parts, **options)).advice


def test_no_progress_waits_while_training_runs(fit):
    folder = fit(net(), y=RANDOM.permutation(CLASSES), rate=1e-3)
    assert first(folder).rule == "no_progress"
    assert while_running(folder, 300) == []


def test_a_dead_output_layer_is_told_to_lose_its_relu(fit):
    parts = net(1, "relu")
    parts[2].weights = {"kernel": np.zeros((16, 1)) - 0.1, "bias": np.zeros(1)}
    found = first(fit(parts, "mse", y=abs(AMOUNT), steps=60))
    assert (found.rule, found.layer) == ("dead_units", "out")
    assert "Remove its activation" in found.advice


BY_CLASS = CLASSES.argsort(kind="stable")


@pytest.mark.parametrize(
    ("options", "rule", "words"),
    [
        ({"held": (X * 255, CLASSES)}, "validation_shift", "Prepare both in the same way"),
        ({"held": (X / 255, CLASSES)}, "validation_shift", "Prepare both in the same way"),
        ({"held": (X + 3, CLASSES)}, "validation_shift", "In validation the values of x"),
        (
            {"x": X / 8 + 0.5, "held": (X, CLASSES), "rate": 1e-2},
            "validation_shift",
            "Prepare both",
        ),
        ({"held": (X * np.nan, CLASSES)}, "validation_shift", "not finite"),
        (
            {
                "x": X[CLASSES < 3],
                "y": CLASSES[CLASSES < 3],
                "held": (X[CLASSES == 3], CLASSES[CLASSES == 3]),
            },
            "validation_shift",
            "training has not shown: 3",
        ),
        ({"held": (X, (CLASSES + 1) % 4)}, "no_progress", "number the classes alike"),
    ],
)
def test_a_model_that_fails_in_validation_is_never_green(fit, options, rule, words):
    (found,) = faults(ll.diagnose(fit(net(), steps=200, **options)))
    assert found.rule == rule
    assert words in told(found)


def test_overfitting_is_a_note_at_the_best_step(fit):
    noisy = np.where(RANDOM.random(len(X)) < 0.2, RANDOM.permutation(CLASSES), CLASSES)
    folder = fit(net(), x=X[:100], y=noisy[:100], held=(X[100:], noisy[100:]), steps=600)
    steps, losses = ll.read(folder).curve("val_loss")
    (found,) = ll.diagnose(folder)
    assert (found.rule, found.severity, found.step) == (
        "overfitting",
        "note",
        steps[losses.argmin()],
    )


def normalised(momentum):
    return [dense("h1", 32), batch_norm(momentum), activation("relu", "relu"), net()[2]]


@pytest.mark.parametrize("held", [(X / 20 + 0.5, CLASSES), None])
def test_moving_statistics_that_lag(fit, held):
    folder = fit(normalised(0.99), x=X / 20 + 0.5, held=held, steps=80, rate=1e-2)
    found = first(folder)
    assert (found.rule, found.layer) == ("stale_statistics", "norm")
    assert "momentum of 0.99" in found.advice
    assert while_running(folder, 80) == []


def test_a_burst_of_the_rate_is_named_with_its_step(fit):
    folder = fit(net(), rate=lambda step: 0.5 if 213 <= step < 216 else 3e-3, also=range(210, 222))
    found = first(folder)
    assert (found.rule, found.step, found.name) == ("loss_spike", 214, "loss")
    assert "rose from 0.003 to 0.5 at step 213" in found.message


def test_a_corrupt_batch_is_told_from_a_hard_one(fit):
    def spoiled(factor):
        def change(step, x, y):
            return (factor * x, (y + 1) % 4) if step == 233 else (x, y)

        return ll.diagnose(fit(net(), change=change, adam=False, rate=0.1, also=range(229, 240)))[0]

    hard, corrupt = spoiled(1), spoiled(30)
    assert (hard.rule, hard.severity, hard.step) == ("loss_spike", "note", 233)
    assert "batch" in hard.message and "back by step 23" in hard.message
    assert (corrupt.rule, corrupt.step) == ("loss_spike", 233)
    assert "The batch of step 233 did it: the values of x" in corrupt.message


@pytest.mark.parametrize(("peak", "recovered_at"), [(900, 200), (1, 134)])
def test_only_a_huge_leap_answers_for_a_slow_rise_behind_it(peak, recovered_at):
    steps = np.arange(300)
    values = np.interp(steps, [138, 160, 199, 200], [0.1, 0.28, 0.28, 0.1])
    values[133] = peak
    (found,) = spikes(Curve(steps, values), 1.3, 0.2)
    assert (found.step, found.peak, found.recovered_at) == (133, peak, recovered_at)


def test_a_leap_right_after_a_gap_in_the_curve_gets_no_later_step():
    steps = np.append(np.arange(0, 640, 16), np.arange(640, 720))
    for start, wanted in ((645, []), (660, [660])):
        loss = Curve(steps, np.where((steps >= start) & (steps < start + 30), 5.0, 0.1))
        assert [one.step for one in spikes(loss, 2, 0.2)] == wanted


def test_examples_that_come_sorted_by_class(fit):
    def by_class(step, x, y):
        rows = RANDOM.choice(np.flatnonzero(step // 75 == CLASSES), 32)
        return X[rows], ONE_HOT[rows]

    assert "Shuffle all examples" in first(fit(net(), CATEGORICAL, change=by_class)).advice


@pytest.mark.parametrize("rate", [0.2, 2.0])
@pytest.mark.parametrize("is_new_folder", [False, True])
def test_a_ruinous_second_phase_is_blamed_on_its_rate(new_folder, rate, is_new_folder):
    training = Training(new_folder(), net(), SPARSE)
    training.fit(X, CLASSES, steps=1_012)
    if is_new_folder:
        training.folder = new_folder()
    found = first(training.fit(X, CLASSES, steps=184, rate=rate))
    assert found.rule in ("update_too_large", "loss_spike")
    assert 1_012 <= found.step <= 1_014
    assert f"from 0.003 to {rate:g}" in found.message


def test_a_second_phase_on_another_task_is_no_spike(new_folder):
    training = Training(new_folder(), net(), SPARSE)
    training.fit(X, CLASSES)
    assert ll.diagnose(training.fit(X, (CLASSES + 1) % 4)) == []


def mixup(step, x, y):
    share = np.random.default_rng(step).random((len(x), 1))
    return share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1]


def warm_restarts(step):
    return 0.015 * (1 + math.cos(math.pi * (step % 140) / 140))


HELD = {"held": (X, CLASSES)}
HEALTHY = {
    "plain": (net(), HELD),
    "one_example_a_step": (net(), {"batch": 1, "steps": 1_500, **HELD}),
    "slow_start": (net(hidden="sigmoid"), {"steps": 800}),
    "logits": (net(4, "linear"), {"from_logits": True}),
    "many_labels": (net(4, "sigmoid"), {"loss": BINARY, "y": TAGS}),
    "noisy_labels": (
        net(1, "sigmoid"),
        {"loss": BINARY, "y": XOR + 0.05 * RANDOM.random(XOR.shape)},
    ),
    "smoothed": (net(), {"loss": CATEGORICAL, "y": 0.7 * ONE_HOT + 0.075}),
    "mixup": (net(), {"loss": CATEGORICAL, "y": ONE_HOT, "change": mixup, "held": (X, ONE_HOT)}),
    "augmented": (
        net(),
        {"change": lambda _, x, y: (x + 0.5 * RANDOM.normal(size=x.shape), y), **HELD},
    ),
    "warm_restarts": (net(), {"rate": warm_restarts}),
    "rescaled_pixels": ([rescaling(1 / 255), *net()], {"x": PIXELS, "rate": 1e-2}),
    "raw_behind_batch_norm": (normalised(0.9), {"x": X * 1e3, "held": (X * 1e3, CLASSES)}),
    "sorted_validation": (net(), {"held": (X[BY_CLASS], CLASSES[BY_CLASS])}),
    "rare_class": (net(1, "sigmoid"), {"loss": BINARY, "y": 1.0 * (2 * AMOUNT.std() < AMOUNT)}),
    "large_targets": (net(1, "linear"), {"loss": "mse", "y": 30 * AMOUNT + 150, "rate": 2e-2}),
    "positive_targets": (
        [dense("h1", 32, "tanh"), dense("out", 1, "relu")],
        {"loss": "mse", "y": AMOUNT.clip(0)},
    ),
    "autoencoder": (net(8, "sigmoid"), {"loss": BINARY, "x": X, "y": PIXELS / 255}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_that_look_odd_raise_no_alarm_at_any_time(fit, name):
    parts, options = HEALTHY[name]
    folder = fit(parts, **options)
    assert faults(ll.diagnose(folder)) == []
    for steps in (1, 10, 60, 150, 290):
        assert while_running(folder, steps) == []
