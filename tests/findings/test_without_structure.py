"""Real trainings in NumPy, logged with `Writer`: the rules have neither a graph nor a loss."""

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.findings.diagnose import diagnose


def faults(folder, **thresholds):
    found = diagnose(folder, **thresholds)
    return [(one.rule, one.layer, one.step) for one in found if one.severity != "note"]


def at_step(when, name, change):
    def apply(step, weights):
        if step == when:
            weights[name] = change(weights[name])

    return apply


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"function": "tanh"},
        {"function": "sigmoid"},
        {"function": "linear"},
        {"steps": 1},
        {"steps": 2, "batch": 1},
        {"batch": 1, "rate": 0.01},
        {"depth": 6, "gain": 1.4},
    ],
    ids=str,
)
def test_healthy_runs_raise_no_alarm(train, options):
    assert faults(train(**options)) == []


def test_a_dead_layer_is_one_finding_with_its_starved_neighbours_under_it(train):
    (found,) = diagnose(train(depth=3, change=at_step(0, "h2/bias", lambda b: b - 20)))
    assert (found.rule, found.severity, found.layer, found.step) == ("dead_units", "error", "h2", 0)
    assert "All 32 units of h2" in found.message
    assert {("dead_units", "h3"), ("no_gradient", "h1")} <= {
        (symptom.rule, symptom.layer) for symptom in found.symptoms
    }


def test_the_step_at_which_units_died_is_named(train):
    folder = train(change=at_step(14, "h1/bias", lambda b: b - 20 * (np.arange(32) >= 2)))
    assert faults(folder) == [("dead_units", "h1", 14)]
    assert "30 of the 32 units" in diagnose(folder)[0].message


def test_units_that_came_back_are_not_reported(train):
    def change(step, weights):
        weights["h1/bias"] = weights["h1/bias"] + {5: -20, 15: 20}.get(step, 0)

    assert faults(train(change=change)) == []


def test_a_threshold_can_be_overridden(train):
    folder = train(change=at_step(0, "h1/bias", lambda b: b - 20 * (np.arange(32) >= 12)))
    assert [(one.rule, one.severity) for one in diagnose(folder)] == [("dead_units", "note")]
    assert faults(folder, dead_share=0.6) == [("dead_units", "h1", 0)]


@pytest.mark.parametrize("function", ["tanh", "sigmoid"])
def test_large_inputs_saturate_the_first_layer(train, function):
    assert faults(train(function, scale=200, rate=1e-3)) == [("saturation", "h1", 0)]


def test_sudden_saturation_has_its_step(train):
    folder = train("tanh", change=at_step(30, "h2/bias", lambda b: b + 12))
    assert faults(folder) == [("saturation", "h2", 30)]


@pytest.mark.parametrize("steps", [1, 60])
def test_deep_sigmoids_starve_the_first_layer(train, steps):
    assert faults(train("sigmoid", depth=12, steps=steps)) == [("vanishing_gradient", "h1", 0)]


def test_large_weights_make_the_gradient_explode(train):
    assert faults(train(depth=8, gain=5, rate=1e-14)) == [("exploding_gradient", "h1", 0)]


def test_a_divergence_comes_before_the_nan_that_it_ends_in(train):
    found = diagnose(train("linear", rate=3))
    assert [one.rule for one in found] == ["exploding_gradient", "non_finite"]
    assert found[0].step < found[1].step


def test_a_swamped_signal_is_traced_to_its_first_layer(train):
    folder = train("linear", 3, rate=0, change=at_step(10, "h2/bias", lambda b: b + 1e7), steps=40)
    assert ("signal_collapse", "h2", 10) in [
        (one.rule, one.layer, one.step)
        for root in diagnose(folder)
        for one in (root, *root.symptoms)
    ]


def test_a_tiny_rate_is_found(train):
    assert [rule for rule, _, _ in faults(train(rate=1e-7))] == ["update_too_small"]


def test_weight_gradients_alone_show_a_vanishing_gradient(new_folder):
    folder, random = new_folder(), np.random.default_rng(0)
    with ll.Writer(folder) as writer:
        for at in range(9):
            gradient = random.normal(size=(8, 8)) * 10.0 ** (at - 10)
            writer.add(f"h{at}/kernel", "weight_gradient", gradient, 0)
    assert faults(folder) == [("vanishing_gradient", "h0", 0)]


def test_a_run_and_its_folder_give_the_same(train):
    folder = train(rate=1e-7)
    assert diagnose(ll.read(folder)) == diagnose(str(folder)) == ll.diagnose(folder) != []


@pytest.mark.parametrize(
    ("thresholds", "error", "words"),
    [
        ({"dead": 0.5}, TypeError, "no threshold 'dead'.*dead_share"),
        ({"dead_share": "half"}, TypeError, "must be a number"),
        ({"dead_share": 90}, ValueError, "share above 0 and up to 1, but is 90"),
        ({"large_update": float("nan")}, ValueError, "above 0"),
    ],
)
def test_a_bad_threshold_is_explained(thresholds, error, words):
    with pytest.raises(error, match=words):
        diagnose("anywhere", **thresholds)
