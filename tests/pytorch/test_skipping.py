"""Loops that guard against NaNs by skipping a batch."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tests.pytorch.oracle import Oracle, attach
from tests.pytorch.small_models import Net, batches, mlp
from tests.pytorch.test_nans import AT

GUARDS = ["before the backward pass", "after it", "after it, zeroing late"]


def logarithm(*more):
    """Only a spoilt batch has an input below -50."""
    torch.manual_seed(0)
    log = Net(lambda m, x: x + 0 * (x + 50).log())
    return nn.Sequential(log, nn.Linear(6, 6), *more, nn.Linear(6, 3))


def root():
    """Only a spoilt batch has an input of zero, where the slope is infinite."""
    torch.manual_seed(0)
    first = Net(lambda m, x: (m.a(x) * x[:, :1]).abs().sqrt(), a=nn.Linear(6, 6))
    return nn.Sequential(first, nn.Linear(6, 3))


def spoilt(places, value=-60, count=14):
    data = batches(count)
    for at in places:
        data[at][0][3, 0] = value
    return data


def guarded(model, data, guard, loss_of=F.cross_entropy, called=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in data:
        if "late" not in guard:
            optimizer.zero_grad()
        loss = loss_of((called or model)(x), y)
        if "before" in guard and not loss.isfinite():
            continue
        if "late" in guard:
            optimizer.zero_grad()
        loss.backward()
        if all(one.grad.isfinite().all() for one in model.parameters()):
            optimizer.step()


def only_nan_finding(folder):
    (found,) = (one for one in ll.diagnose(folder) if one.rule == "non_finite")
    return found


@pytest.mark.parametrize("options", [{"every": 100}, {"every": 1}, {"every": 1, "layers": "3"}])
@pytest.mark.parametrize("guard", GUARDS)
def test_skipped_batches_are_traced_and_counted(tmp_path, capsys, guard, options):
    data, plain = spoilt([AT, AT + 1, 10, 13]), logarithm(nn.Dropout(0.1))
    guarded(plain, data, guard)
    random, model = torch.get_rng_state(), logarithm(nn.Dropout(0.1))
    with attach(model, tmp_path, stop_on="error", **options) as lens:
        guarded(model, data, guard)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    found, run = only_nan_finding(tmp_path), ll.read(tmp_path)
    assert (found.severity, found.layer, found.step) == ("warning", "0", AT)
    assert "forward pass" in found.message and "that batch and 3 more" in found.message
    assert capsys.readouterr().out.count("The loop skipped") == 1 and not lens.should_stop
    steps, losses = run.curve("loss")
    assert steps.tolist() == list(range(10)) and all(map(math.isfinite, losses))
    assert run.problems == [] and found.metric is None  # No step has a NaN to show.


@pytest.mark.parametrize("guard", GUARDS)
def test_the_step_after_a_skipped_batch_is_exact_and_the_graph_as_ever(tmp_path, guard):
    data, model, twin = spoilt([1], count=3), logarithm(), logarithm()
    with attach(twin, tmp_path / "sound"):
        guarded(twin, data[:1], guard)
    oracle = Oracle(twin)
    oracle.backward(F.cross_entropy(oracle.model(data[2][0]), data[2][1]))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    with attach(model, tmp_path / "skips"):
        guarded(model, data, guard)
    oracle.check(tmp_path / "skips", step=1)
    sound, skips = (data_of(ll.read(tmp_path / name)).structure for name in ("sound", "skips"))
    assert sound == skips


@pytest.mark.parametrize("every", [100, 1])
def test_a_nan_of_the_backward_pass(tmp_path, every):
    with attach(model := root(), tmp_path, every=every):
        guarded(model, spoilt([AT], 0), "after it")
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.step) == ("warning", AT)
    assert found.layer.startswith("0") and "backward pass" in found.message


@pytest.mark.parametrize(("target", "place"), [(math.nan, "in the targets"), (1e30, "in the loss")])
def test_a_nan_that_only_a_loss_module_gives(tmp_path, target, place):
    data = [(x, x[:, :3].clone()) for x, _ in batches(10)]
    data[AT][1][3, 0] = target
    with attach(model := mlp(), tmp_path, every=100):
        guarded(model, data, GUARDS[0], nn.MSELoss())
    found = only_nan_finding(tmp_path)
    assert (found.step, found.message[:3]) == (AT, "NaN" if math.isnan(target) else "Inf")
    assert place in found.message


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("places", [range(3), range(AT, AT + 19)], ids=["first", "many"])
def test_a_row_of_skipped_batches_in_a_resumed_training(tmp_path, guard, places):
    with attach(model := logarithm(), tmp_path, every=100, initial_step=100):
        guarded(model, spoilt(places, count=30), guard)
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.layer, found.step) == ("warning", "0", 100 + places[0])
    assert f"that batch and {len(places) - 1} more" in found.message


@pytest.mark.parametrize("every", [100, 1])
@pytest.mark.parametrize("keeps_graphs", [False, True])
@pytest.mark.parametrize(("parts", "bad"), [(1, 0), (3, 0), (3, 2)])
def test_an_update_that_follows_all_the_same(tmp_path, parts, bad, keeps_graphs, every):
    model, data, losses = mlp(), spoilt([AT * parts + bad], math.nan, 10 * parts), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, tmp_path, every=every):
        for at, (x, y) in enumerate(data, 1):
            losses = [*losses[: at * keeps_graphs], F.cross_entropy(model(x), y)]
            if losses[-1].isfinite():
                losses[-1].backward()
            if at % parts == 0:
                optimizer.step()
                optimizer.zero_grad()
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.step) == ("warning", AT)
    assert found.message.endswith(
        f"(example 3 of the batch), step {AT}. The loop skipped that batch."
    )


def test_a_model_that_trains_in_eval_mode(tmp_path):
    with attach(model := logarithm().eval(), tmp_path, every=100):
        guarded(model, spoilt([AT]), GUARDS[0])
    assert (only_nan_finding(tmp_path).layer, only_nan_finding(tmp_path).step) == ("0", AT)


def test_a_last_batch_that_a_validation_follows(tmp_path):
    with attach(model := logarithm(nn.Dropout(0.1)), tmp_path, every=100):
        guarded(model, spoilt([AT], count=AT + 1), GUARDS[0])
        with torch.no_grad():
            model.eval()(batches(1)[0][0])
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.layer, found.step) == ("warning", "0", AT)
    assert not any(one.training for one in model.modules())


def test_a_model_that_is_called_in_parts(tmp_path):
    model = nn.ModuleDict({"body": logarithm(), "head": nn.Linear(3, 3)})
    with attach(model, tmp_path, every=100):
        guarded(model, spoilt([AT, 9]), GUARDS[0], called=lambda x: model.head(model.body(x)))
    found = only_nan_finding(tmp_path)
    assert (found.layer, found.step) == ("body/0", AT) and "and 1 more" in found.message


@pytest.mark.parametrize("first", [0, AT])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_loop_that_skips_for_ever_is_told_while_it_runs(tmp_path, guard, first):
    with attach(model := logarithm(), tmp_path, every=100, stop_on="error") as lens:
        guarded(model, spoilt(range(first, 40), count=40), guard)
        assert lens.should_stop
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.layer, found.step) == ("error", "0", first)
    assert "with no update in between" in found.message


@pytest.mark.parametrize("at", [0, AT])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_skipped_batch_that_has_spoilt_a_batch_normalisation(tmp_path, guard, at):
    with attach(model := logarithm(nn.BatchNorm1d(6)), tmp_path, every=100):
        guarded(model, spoilt([at]), guard)
    assert model[2].running_mean.isnan().all()
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.layer, found.step) == ("error", "0", at)
    assert "had spoilt 2/running_mean" in found.message


def test_weights_that_make_every_later_batch_nan_are_the_cause(tmp_path):
    def spoiling():
        for at, batch in enumerate(batches(14)):
            if at == AT:
                model[2].bias.data[0] = math.nan
            yield batch

    with attach(model := mlp(), tmp_path, every=AT - 1):
        guarded(model, spoiling(), GUARDS[0])
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.name, found.step) == ("error", "2/bias", AT)


def test_a_later_nan_that_does_harm_is_still_found(tmp_path):
    with attach(model := logarithm(), tmp_path, every=100, stop_on="error") as lens:
        guarded(model, spoilt([3], count=AT + 1), GUARDS[0])
        F.cross_entropy(model(spoilt([0])[0][0]), batches(1)[0][1]).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.step, lens.should_stop) == ("error", AT, True)


@pytest.mark.parametrize(("make", "value"), [(logarithm, -60), (root, 0)])
def test_a_loop_that_ends_after_the_backward_pass(tmp_path, make, value):
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with contextlib.suppress(RuntimeError), attach(model, tmp_path, every=100):
        for x, y in spoilt([AT], value):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
    found = only_nan_finding(tmp_path)
    assert (found.severity, found.layer[0], found.step) == ("error", "0", AT)
    assert ("backward" if make is root else "forward") in found.message


def test_passes_that_a_sound_loop_leaves_behind_are_not_run_again(tmp_path):
    calls = []
    masked = Net(lambda m, x: calls.append(1) or x.masked_fill(torch.arange(3) == 2, -math.inf))
    model = nn.Sequential(mlp(), masked)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, tmp_path, every=100):
        for x, y in batches(30):
            model(x)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y % 2).backward()
            optimizer.step()
    assert len(calls) == 60
    assert "non_finite" not in {one.rule for one in ll.diagnose(tmp_path)}
