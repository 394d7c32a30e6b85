"""What the graph, the layers' classes and the loss add, on made-up tensors."""

import itertools

import numpy as np
import pytest

from tb_layerlens.findings.diagnose import diagnose
from tb_layerlens.records.internals import Heads, Internals
from tb_layerlens.records.measurement import DISCONNECTED, FROZEN, NO_FLAGS, NOT_REQUESTED, Flag
from tb_layerlens.records.names import Key
from tb_layerlens.records.step import Document
from tb_layerlens.records.structure import Call, Edge, Layer, Node, Structure, Weight

STEPS = [0, 1, 2, *range(10, 101, 10)]
SIZES = {
    "activation": 1,
    "activation_gradient": 1e-2,
    "weight": 0.2,
    "weight_gradient": 1e-2,
    "update": 1e-3,
}
CHAIN = ["x a b out loss"]
RESIDUAL = ["x a b gate add out loss", "a add"]
TOWERS = ["x a add out loss", "x b add"]
UNGRADED = {Key(name, "activation_gradient"): DISCONNECTED for name in ("gate", "add")}


def falling(step):
    return {"loss": 2 / (1 + step / 10)}


def flat(step):
    return {"loss": 2.0}


def structure(paths, functions):
    edges = [Edge(*pair) for path in paths for pair in itertools.pairwise(path.split())]
    order = [name for name in ("a", "b", "gate", "add", "out") if name in " ".join(paths).split()]
    layers = [
        Layer(
            name,
            "Add" if name == "add" else "Dense",
            {} if name == "add" else {"activation": functions.get(name, "linear")},
            () if name == "add" else (Weight(f"{name}/kernel", (20, 20), "float32", True),),
            (Call(name, (), (), (name,)),),
        )
        for name in order
    ]
    nodes = [
        Node("x", "input"),
        *(Node(name, "layer", name) for name in order),
        Node("loss", "loss"),
    ]
    return Structure(tuple(layers), tuple(nodes), tuple(edges))


@pytest.fixture
def found(log):
    """`changes` maps "name kind" to a function of the ordinary tensor and the step."""

    def found(changes, paths=CHAIN, functions=None, metrics=falling, **more):
        model = structure(paths, functions or {})

        def tensors(step):
            random, made = np.random.default_rng(step), {}
            for layer, (kind, size) in itertools.product(model.layers, SIZES.items()):
                per_example = kind.startswith("activation")
                name = layer.name if per_example else f"{layer.name}/kernel"
                if (per_example or layer.weights) and (name, kind) not in more.get("absences", ()):
                    source = np.random.default_rng(0) if kind == "weight" else random
                    usual = size * source.normal(size=(32 if per_example else 20, 20))
                    change = changes.get(f"{layer.name} {kind}") or changes.get(f"* {kind}")
                    made[name, kind] = change(usual, step) if change else usual
            return made

        findings = diagnose(log(STEPS, tensors, metrics, structure=model, **more))
        found.last = findings
        return [(finding.severity, finding.rule, finding.layer) for finding in findings]

    return found


def times(factor):
    return lambda values, step: values * factor


def dead(count):
    return lambda values, step: np.abs(values) * (np.arange(20) >= count)


def test_ordinary_tensors_give_nothing_even_if_the_loss_is_flat(found):
    assert found({}, metrics=flat) == []


@pytest.mark.parametrize(("metrics", "severity"), [(falling, "note"), (flat, "warning")])
def test_many_dead_units_are_a_fault_only_with_a_stalled_loss(found, metrics, severity):
    assert found({"a activation": dead(16)}, CHAIN, {"a": "relu"}, metrics) == [
        (severity, "dead_units", "a")
    ]


def test_the_losses_of_a_gan_are_not_consulted(found):
    two = found(
        {"a activation": dead(16)}, CHAIN, {"a": "relu"}, lambda _: {"loss": 1, "loss_1": 1}
    )
    assert two == [("note", "dead_units", "a")]


def test_dead_layers_on_separate_branches_are_separate_findings(found):
    changes = {"a activation": dead(20), "b activation": dead(20)}
    functions = {"a": "relu", "b": "relu"}
    assert [layer for _, _, layer in found(changes, TOWERS, functions)] == ["a", "b"]
    assert [layer for _, _, layer in found(changes, CHAIN, functions)] == ["a"]


def test_dead_units_that_lead_to_no_loss_are_left_alone(found):
    aside = {"gate activation": dead(20)}, [*CHAIN, "b gate"], {"gate": "relu"}
    assert found(*aside, absences=UNGRADED) == []
    assert found(*aside) == [("error", "dead_units", "gate")]  # The graph lacks an edge.


def test_a_partly_dead_frozen_layer_is_left_alone(found):
    frozen = {Key("a/kernel", kind): FROZEN for kind in ("weight_gradient", "update")}
    assert found({"a activation": dead(19)}, CHAIN, {"a": "relu"}, absences=frozen) == []


def test_a_relu_that_is_not_logged_shows_in_the_layer_before_it(found):
    changes = {"a activation": lambda values, _: values - 9, "a activation_gradient": times(0)}
    assert found(changes) == [("error", "dead_units", "a")]


def test_a_confident_output_is_not_saturated_but_a_hidden_layer_is(found):
    def hard(values, step):
        return np.tanh(100 * values)

    assert found({"out activation": hard}, CHAIN, {"out": "tanh"}) == []
    assert found({"b activation": hard}, CHAIN, {"b": "tanh"}) == [("warning", "saturation", "b")]


@pytest.mark.parametrize("start", [0, 40])
def test_predictions_of_0_and_1_are_saturated_once_errors_get_no_gradient(found, start):
    def sure(values, step):
        chances = np.exp((values - values.max(1, keepdims=True)) * (1e6 if step >= start else 1))
        return chances / chances.sum(1, keepdims=True)

    confident, functions = {"out activation": sure}, {"out": "softmax"}
    assert found(confident, CHAIN, functions) == []
    stuck = confident | {"* weight_gradient": lambda values, step: values * (step < start)}
    assert found(stuck, CHAIN, functions, flat) == [("warning", "saturation", "out")]
    assert found.last[0].step == start
    assert ("Lower the learning rate" in found.last[0].advice) == bool(start)
    assert found(stuck, CHAIN, functions, lambda step: {"loss": 2.0 if step < 3 else 1e-7}) == []


def test_a_scaled_down_branch_is_fine_but_a_scaled_down_trunk_is_not(found):
    faint = times(1e-7)
    assert found({"b activation_gradient": faint}, RESIDUAL) == []
    assert found({"a activation_gradient": faint}) == [("warning", "vanishing_gradient", "a")]


def test_a_side_branch_answers_only_for_its_own_fall(found):
    trunk = {"a activation_gradient": times(1e-2), "add activation_gradient": times(1e-2)}
    branch = trunk | {"gate activation_gradient": times(1e-4)}
    assert found(branch | {"b activation_gradient": times(1e-6)}, RESIDUAL) == []
    faded = found(branch | {"b activation_gradient": times(1e-8)}, RESIDUAL)
    assert faded == [("warning", "vanishing_gradient", "b")]


def test_a_zero_initialised_layer_may_hold_the_gradient_back_while_it_opens(found):
    changes = {"b weight": lambda values, step: values * step * 1e-8}
    assert found(changes | {"a activation_gradient": times(1e-7)}) == []


def test_large_outputs_may_have_small_gradients_and_small_ones_large(found):
    assert found({"a activation": times(1e6), "a activation_gradient": times(1e-6)}) == []
    assert found({"a activation": times(1e-5), "a activation_gradient": times(1e5)}) == []
    assert found({"a activation_gradient": times(1e5)}) == [("warning", "exploding_gradient", "a")]


def test_a_constant_is_a_collapse_only_if_it_lasts_to_the_output(found):
    def same(values, step):
        return np.tile(values[0], (32, 1))

    assert found({"b activation": same}, TOWERS) == []
    both = {"b activation": same, "out activation": same}
    assert found(both) == [("warning", "signal_collapse", "b")]


def test_a_constant_that_leads_to_no_loss_is_no_collapse(found):
    def masked(values, step):
        return np.where(np.arange(20) < 10, values, -1e9)

    paths = [*CHAIN, "b gate add"]
    assert (
        found({"gate activation": masked, "add activation": masked}, paths, absences=UNGRADED) == []
    )
    every = {f"{name} activation": masked for name in ("b", "gate", "add", "out")}
    assert found(every, paths) == [("warning", "signal_collapse", "b")]


@pytest.mark.parametrize(("metrics", "severity"), [(falling, "note"), (flat, "warning")])
def test_a_burst_of_large_updates_is_a_fault_if_the_model_does_not_learn(found, metrics, severity):
    burst = {"b update": lambda values, step: values * (100 if step == 0 else 1)}
    assert found(burst, metrics=metrics) == [(severity, "update_too_large", "b")]


def test_a_burst_takes_what_followed_from_it_as_symptoms_however_late(found):
    changes = {
        "b update": lambda values, step: values * (100 if step == 0 else 1e-6 if step >= 20 else 1),
        "b activation": lambda values, step: np.abs(values) * (step < 10),
        "a weight_gradient": lambda values, step: values * (step < 10),
        "out activation": lambda values, step: values * (step < 70),
    }
    assert found(changes, CHAIN, {"b": "relu"}, flat) == [("error", "update_too_large", "b")]


def test_tiny_updates_are_fine_during_a_warm_up_or_after_learning(found):
    tiny = {"* update": times(1e-4)}
    assert [rule for _, rule, _ in found(tiny, metrics=flat)] == ["update_too_small"]
    assert found(tiny, metrics=lambda step: {"loss": 2, "learning_rate": 1e-9 * step}) == []
    assert found({"* update": lambda values, step: values * 0.8**step}) == []


def test_steps_that_only_accumulate_are_not_too_small(found):
    changes = {"* update": lambda values, step: values * (step == 1)}
    flags = {1: NO_FLAGS}
    assert found(changes, metrics=flat, flags=lambda step: flags.get(step, Flag.ACCUMULATING)) == []


def test_a_layer_that_the_optimizer_forgot(found):
    assert found({"a update": times(0)}) == [("warning", "update_too_small", "a")]


@pytest.mark.parametrize(
    ("why", "expected"),
    [
        (DISCONNECTED, [("warning", "no_gradient", "b")]),
        (NOT_REQUESTED, [("note", "no_gradient", "b")]),
        (FROZEN, []),
    ],
)
def test_layers_without_a_gradient_are_reported_at_the_cut(found, why, expected):
    absences = {Key(f"{name}/kernel", "weight_gradient"): why for name in "ab"}
    assert found({}, absences=absences) == expected


@pytest.mark.parametrize(
    ("dtype", "size", "scale", "expected"),
    [
        ("float16", 1e-5, 1, [("warning", "underflow", "a")]),
        ("float16", 1e-5, 2**15, []),
        ("float16", 1, 1, []),
        ("float32", 1e-5, 1, []),
    ],
)
def test_underflow_needs_float16_and_too_small_a_loss_scale(found, dtype, size, scale, expected):
    changes = {"* activation_gradient": lambda values, step: (values * size).astype(dtype)}
    assert found(changes, metrics=lambda step: falling(step) | {"loss_scale": scale}) == expected


def test_units_that_died_just_before_the_end_are_found(found):
    late = {"a activation": lambda values, step: dead(19 * (step >= 80))(values, step)}
    assert found(late, CHAIN, {"a": "relu"}) == [("warning", "dead_units", "a")]


def test_units_lost_to_a_faded_signal_are_its_symptom(found):
    changes = {
        "a activation_gradient": times(1e-8),
        "b activation_gradient": times(1e-4),
        "b activation": lambda values, step: dead(19 * (step >= 2))(values, step),
    }
    assert found(changes, CHAIN, {"b": "relu"}) == [("warning", "vanishing_gradient", "a")]


def test_a_sign_that_passes_its_gradient_straight_through_is_not_saturated(found):
    signs = {"b activation": lambda values, step: np.sign(values)}
    assert found(signs, CHAIN, {"b": None}) == []
    squashed = signs | {"a activation_gradient": times(0.05)}
    assert found(squashed, CHAIN, {"b": None}) == [("warning", "saturation", "b")]


def noisy(step):
    """A loss that seems to fall by chance."""
    return {"loss": 2.0 if step < 50 else 1.2}


def test_a_noisy_loss_excuses_neither_still_weights_nor_a_faded_gradient(found):
    assert found({"* update": times(1e-4)}, metrics=noisy)[0][1] == "update_too_small"
    fading = {"a activation_gradient": times(1e-4), "b activation_gradient": times(1e-2)}
    assert found(fading, metrics=noisy) == []
    flat_outputs = {f"{name} activation": lambda v, _: 1 + 1e-5 * v for name in ("b", "out")}
    assert found(fading | flat_outputs, metrics=noisy) == [("warning", "vanishing_gradient", "a")]


def test_a_gradient_that_faded_before_it_was_blocked(found):
    changes = {
        "a activation_gradient": lambda values, step: values * 1e-8 * (step < 2),
        "b activation_gradient": times(1e-4),
        "b activation": lambda values, step: dead(20 * (step >= 2))(values, step),
    }
    assert found(changes, CHAIN, {"b": "relu"}) == [("error", "vanishing_gradient", "a")]


def test_an_update_that_wipes_out_the_weights_is_a_fault_if_little_is_learned(found):
    burst = {"b update": lambda values, step: values * (2_000 if step == 0 else 1)}
    assert found(burst, metrics=noisy) == [("warning", "update_too_large", "b")]


def test_branches_that_are_cut_off_at_one_place_are_one_finding(found):
    absences = {Key(f"{name}/kernel", "weight_gradient"): DISCONNECTED for name in "ab"}
    absences |= {Key(name, "activation_gradient"): DISCONNECTED for name in "ab"}
    assert found({}, TOWERS, absences=absences) == [("warning", "no_gradient", "b")]


def heads(logit, entropy):
    """Documents for a layer with an ordinary head, and one of this `logit(step)` and entropy."""
    told = {s: Internals({"a": Heads((3.0, logit(s)), (2.5, entropy), 3.0)}) for s in STEPS}
    return {step: [Document("internals", own.to_json())] for step, own in told.items()}


@pytest.mark.parametrize(
    ("logit", "entropy", "metrics", "expected"),
    [
        (lambda step: 1.1**step, 0.01, flat, [("warning", "attention_collapse", "a")]),
        (lambda step: 1.1**step, 0.01, falling, [("note", "attention_collapse", "a")]),
        (lambda step: 1.1**step, 2.0, flat, []),  # An offset that all logits share.
        (lambda step: 12.0, 0.01, flat, []),
    ],
)
def test_attention_collapses_when_logits_are_large_and_a_head_narrow(
    found, logit, entropy, metrics, expected
):
    assert found({}, metrics=metrics, documents=heads(logit, entropy)) == expected


def test_attention_that_one_update_wrecked_is_its_symptom(found):
    burst = {"b update": lambda values, step: values * (2_000 if step == 0 else 1)}
    wrecked = heads(lambda step: 5e3 if step else 1.0, 0.0)
    assert found(burst, metrics=flat, documents=wrecked) == [("warning", "update_too_large", "b")]
    assert [one.rule for one in found.last[0].symptoms] == ["attention_collapse"]


def test_growing_activations_are_a_fault_only_with_harm(found):
    def relapsing(step):
        return {"loss": 0.1 + (step / 50 - 1) ** 2}

    grow = {"b activation": lambda values, step: values * 1.095**step}
    assert found(grow) == [("note", "activation_growth", "b")]
    assert found(grow, metrics=relapsing) == [("warning", "activation_growth", "b")]
    half = {"b activation": lambda values, step: (values * 1.095**step).astype("float16")}
    assert found(half) == [("warning", "activation_growth", "b")]
    assert found({"b activation": times(1e3)}) == []


@pytest.mark.parametrize("layer", ["a", "*"])
def test_a_gradient_that_becomes_zero_in_mid_run(found, layer):
    cut = {f"{layer} weight_gradient": lambda values, step: values * (step < 60)}
    assert [one[:2] for one in found(cut)] == [("warning", "no_gradient")]
    assert found.last[0].step == 60


def test_a_constant_softmax_is_blamed_and_not_the_layer_before(found):
    same = {
        "b activation": lambda v, _: np.ones_like(v),
        "out activation": lambda v, _: np.ones((32, 1)),
    }
    assert found(same, functions={"out": "softmax"}, metrics=flat) == [
        ("error", "output_mismatch", "out")
    ]
    assert [(one.rule, one.layer) for one in found.last[0].symptoms] == [("signal_collapse", "out")]


def test_a_message_tells_how_low_the_loss_had_been(found):
    def wrecked(step):
        return {"loss": 0.06 if step < 60 else 52.9 if step < 80 else 0.878}

    burst = {"b update": lambda values, step: values * (2_000 if step == 70 else 1)}
    found(burst, metrics=wrecked)
    assert found.last[0].message.endswith("from 52.9 to 0.878. It had been down to 0.06.")


def test_a_rate_that_is_gone_quotes_the_step_that_the_chart_opens_at(found):
    found({"* update": lambda values, step: values * 2.8e-3 * (step < 10)}, metrics=flat)
    assert "e-5 of its size in that step, and later not at all" in found.last[0].message


def test_the_dummy_rate_of_an_optimizer_of_optimizers_is_not_quoted(found):
    found({"* update": times(1e-4)}, metrics=lambda step: {"loss": 2.0, "learning_rate": 0.0})
    assert found.last[0].advice.startswith("Raise the learning rate until")
