import numpy as np
import pytest

from tb_layerlens.findings.diagnose import diagnose
from tb_layerlens.records.curves import pack_curves
from tb_layerlens.records.measurement import NO_FLAGS, Flag
from tb_layerlens.records.origin import Origin
from tb_layerlens.records.step import Document
from tb_layerlens.records.structure import Call, Edge, Layer, Node, Structure

KEYS = [
    *((name, kind) for kind in ("activation", "activation_gradient") for name in "abc"),
    *((f"{name}/w", kind) for kind in ("weight", "weight_gradient", "update") for name in "abc"),
]
CHAIN = Structure(
    tuple(Layer(name, "Dense", calls=(Call(name, (), (), (name,)),)) for name in "abc"),
    (Node("x", "input"), *(Node(name, "layer", name) for name in "abc"), Node("loss", "loss")),
    (Edge("x", "a"), Edge("a", "b"), Edge("b", "c"), Edge("c", "loss")),
)
GRADIENTS = [key for key in KEYS if key[1].endswith("gradient")]


def spoiled(when, keys, value=np.nan):
    def tensors(step):
        random = np.random.default_rng(step)
        made = {key: random.normal(size=(8, 4)) * (1e-3 if "update" in key else 1) for key in KEYS}
        for key in keys if when(step) else ():
            made[key][0, 0] = value
        return made

    return tensors


def finite_loss(step):
    return {"loss": 1.0}


def told(origin):
    return [Document("origin", origin.to_json())]


@pytest.mark.parametrize(
    ("keys", "layer", "words"),
    [
        ([("b", "activation"), ("c", "activation"), *GRADIENTS], "b", "b, forward pass"),
        ([("a", "activation_gradient"), ("a/w", "weight_gradient")], "b", "b, backward pass"),
        ([("c/w", "weight_gradient"), ("c/w", "update")], "c", "c, backward pass"),
        (GRADIENTS, None, "the loss, backward pass"),
        ([("b/w", "update")], "b", "optimizer's update of b/w"),
    ],
)
def test_a_logged_step_tells_the_layer_and_the_pass(log, keys, layer, words):
    tensors = spoiled(lambda step: step == 20, keys)
    (found,) = diagnose(log([0, 10, 20], tensors, finite_loss, structure=CHAIN))
    assert (found.rule, found.severity) == ("non_finite", "error")
    assert (found.layer, found.step, found.last_step) == (layer, 20, None)
    assert words in found.message


def test_a_nan_loss_of_finite_outputs_is_the_losss_own(log):
    tensors = spoiled(lambda step: step == 2, GRADIENTS)
    (found,) = diagnose(log(range(3), tensors, lambda step: {"loss": [1, 1, np.nan][step]}))
    assert (found.layer, found.step) == (None, 2)
    assert "in the loss" in found.message


def test_a_nan_born_between_logged_steps_gets_a_range_and_no_layer(log):
    (found,) = diagnose(log([0, 10, 20, 30], spoiled(lambda step: step >= 20, KEYS)))
    assert (found.layer, found.step, found.last_step) == (None, 11, 19)
    assert "between steps 11 and 19" in found.message


def loss_curve(steps, is_lost):
    """For the documents of step 0."""
    losses = [np.nan if is_lost(step) else 1 - step / 100 for step in steps]
    return {0: [pack_curves({"loss": (list(steps), losses)})]}


@pytest.mark.parametrize(
    ("logged", "in_one_execution", "last_step"),
    [([0, 10], 1, 16), ([0, 10, 20], 1, 16), ([0, 10], 2, 17), ([0, 10, 20], 2, 17)],
)
def test_the_loss_of_every_step_tells_by_when_it_happened(log, logged, in_one_execution, last_step):
    curve = loss_curve(range(0, logged[-1] + 10, in_one_execution), lambda step: step >= 16)
    (found,) = diagnose(log(logged, spoiled(lambda step: step >= 20, KEYS), documents=curve))
    assert (found.rule, found.step, found.last_step) == ("non_finite", 11, last_step)
    assert "the loss is not finite from step 16 on" in found.message


def test_logs_that_have_only_the_first_nan_tell_when_the_loss_was_lost_for_good(log):
    documents = loss_curve(range(30), lambda step: step == 5 or step >= 22)
    documents[0] += told(Origin("forward", 5, 5, layer="b"))
    found = diagnose(log([0, 10, 20], spoiled(lambda _: False, ()), documents=documents))[0]
    assert (found.severity, found.step) == ("error", 5)
    assert found.message.endswith("is not finite from step 22 on.")


@pytest.mark.parametrize(("stage", "steps"), [("update", [5]), ("forward", [8, 5])])
def test_a_nan_that_was_added_up_by_hand_is_to_blame_for_the_update(log, stage, steps):
    origins = Origin("forward", 5, 5, layer="b", spared_weights=True), Origin(stage, 8, 8)
    documents = {0: [*told(origins[0]), *told(origins[1])]}
    found = diagnose(log([0, 10], spoiled(lambda step: step == 10, KEYS), documents=documents))
    assert [one.step for one in found] == steps
    assert found[0].severity == "error"


@pytest.mark.parametrize(
    ("lost", "metrics", "rules"),
    [
        ({19}, {}, ["non_finite"]),
        ({16, 17}, {}, []),
        ({19}, {"loss_scale": 8.0}, []),
        ({17, 18, 19}, {"loss_scale": 8.0}, ["non_finite"]),
    ],
)
def test_a_loss_that_may_yet_recover_is_no_fault(log, lost, metrics, rules):
    curve = loss_curve(range(20), lost.__contains__)
    folder = log([0, 10], spoiled(lambda _: False, ()), lambda _: metrics, documents=curve)
    assert [found.rule for found in diagnose(folder)] == rules


def test_the_trainers_record_is_used_where_there_is_one(log):
    origin = Origin("backward", 17, 17, layer="b", name="a", kind="activation_gradient")
    tensors = spoiled(lambda step: step >= 20, KEYS)
    (found,) = diagnose(log([0, 10, 20], tensors, documents={20: told(origin)}))
    assert (found.layer, found.step, found.message) == ("b", 17, origin.sentence())
    assert (found.name, found.kind) == ("a", "activation_gradient")


def test_a_malformed_record_leaves_the_logged_steps_to_tell(log):
    tensors = spoiled(lambda step: step >= 20, KEYS)
    (found,) = diagnose(log([0, 10, 20], tensors, documents={20: [Document("origin", {"x": 1})]}))
    assert (found.step, found.last_step) == (11, 19)


def test_one_bad_step_among_thousands_is_found(log):
    def tensors(step):
        return {("a", "activation"): np.array([1.0, np.nan if step == 1_501 else 2.0])}

    (found,) = diagnose(log(range(2_600), tensors))
    assert (found.layer, found.step) == ("a", 1_501)


@pytest.mark.parametrize(
    ("when", "metrics"), [(lambda step: step % 2, finite_loss), (lambda step: True, None)]
)
def test_a_mask_of_minus_infinity_is_no_fault(log, when, metrics):
    assert diagnose(log(range(6), spoiled(when, [("a", "activation")], -np.inf), metrics)) == []


def test_a_mask_is_not_blamed_for_a_later_nan(log):
    def tensors(step):
        made = spoiled(lambda step: step == 3, [("c", "activation"), *GRADIENTS])(step)
        made["a", "activation"][0, 0] = -np.inf
        return made

    (found,) = diagnose(log(range(4), tensors, finite_loss))
    assert (found.layer, found.step) == ("c", 3)


def test_a_nan_that_reaches_nothing_is_a_note(log):
    tensors = spoiled(lambda step: step >= 2, [("a", "activation")])
    (found,) = diagnose(log(range(5), tensors, finite_loss))
    assert (found.severity, found.layer, found.step) == ("note", "a", 2)


@pytest.mark.parametrize(
    ("skipped", "expected"),
    [({0, 10, 50}, []), ({90}, []), ({40, 50, 60, 70, 80, 90}, ["non_finite"])],
)
def test_skipped_steps_are_a_fault_only_if_they_never_end(log, skipped, expected):
    folder = log(
        range(0, 100, 10),
        spoiled(skipped.__contains__, GRADIENTS, np.inf),
        finite_loss,
        flags=lambda step: Flag.STEP_SKIPPED if step in skipped else NO_FLAGS,
    )
    assert [found.rule for found in diagnose(folder)] == expected


def test_a_run_that_is_nan_from_its_first_step(log):
    (found,) = diagnose(log(range(3), spoiled(lambda step: True, KEYS)))
    assert found.step == 0
    assert "already in the weight a/w" in found.message


@pytest.mark.parametrize(("at_first", "has_grown"), [(30_000, False), (30, True)])
def test_what_was_in_the_thousands_all_along_has_not_grown(log, at_first, has_grown):
    def tensors(step):
        made = spoiled(lambda step: step == 20, [("b", "activation"), *GRADIENTS])(step)
        made["a", "activation"][0, 0] = 30_000 if step else at_first
        return {key: array.astype("float16") for key, array in made.items()}

    found = diagnose(log([0, 10, 20], tensors, finite_loss, structure=CHAIN))
    (nan,) = (one for one in found if one.rule == "non_finite")
    assert ("Values had grown" in nan.advice) == has_grown
    assert ("65,504" in nan.advice) != has_grown
