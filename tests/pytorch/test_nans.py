"""The origin of a NaN that is made between logged steps."""

import contextlib
import copy
import gc
import math
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerlens as ll
from tb_layerlens.capture import sparing
from tb_layerlens.reading.run import data_of
from tb_layerlens.records.origin import Origin
from tests.pytorch.oracle import attach
from tests.pytorch.small_models import Net, batches, mlp, train

AT = 7


def origin_in(folder):
    (document,) = data_of(ll.read(folder)).documents("origin")
    found = Origin.from_json(document.body)
    assert (found.first_step, found.last_step) == (AT, AT)
    return found


def spoilt(value, targets=None):
    data = batches(10)
    if targets:
        data = [(x, targets(x)) for x, _ in data]
    data[AT][0 if targets is None else 1][3, 0] = value
    return data


def logarithm():
    """Only the spoilt batch has an input below -50."""
    log = Net(lambda m, x: (x + 50).log() * m.scale, scale=nn.Parameter(torch.ones(6)))
    return nn.Sequential(nn.Identity(), log, nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 3))


def run(model, folder, data, loss_of=F.cross_entropy, called=None, **options):
    with attach(model, folder, **{"every": 100, **options}) as lens:
        train(called or model, torch.optim.SGD(model.parameters(), 0.01), data, loss_of)
    return lens


def test_in_the_input(tmp_path):
    run(mlp(), tmp_path, spoilt(math.nan))
    found = origin_in(tmp_path)
    assert (found.stage, found.layer, found.examples) == ("input", "input", (3,))


def test_in_the_targets(tmp_path):
    run(mlp(), tmp_path, spoilt(math.nan, lambda x: x[:, :3].clone()), F.mse_loss)
    found = origin_in(tmp_path)
    assert (found.stage, found.name, found.examples) == ("input", "target", (3,))


@pytest.mark.parametrize(
    "options", [{}, {"every": 1}, {"layers": "4"}, {"every": 1, "layers": "4"}]
)
def test_in_the_forward_pass(tmp_path, options):
    lens = run(logarithm(), tmp_path, spoilt(-60), stop_on="error", **options)
    found = origin_in(tmp_path)
    assert (found.stage, found.layer) == ("forward", "1")
    assert lens.should_stop
    assert (lens.findings[0].rule, lens.findings[0].step) == ("non_finite", AT)


def test_within_a_compiled_model(tmp_path):
    model = logarithm()
    run(model, tmp_path, spoilt(-60), called=torch.compile(model, backend="eager"))
    assert origin_in(tmp_path).layer == "1"


def test_in_the_loss(tmp_path):
    data = spoilt(-1, lambda x: torch.ones(len(x), 3))
    run(mlp(), tmp_path, data, lambda p, y: (p.square() + y.log()).mean())
    assert origin_in(tmp_path).stage == "loss"


def root(m, x):
    """Its slope is infinite where the first input is zero."""
    return (m.a(x) * x[:, :1]).abs().sqrt()


@pytest.mark.parametrize(
    ("where", "every", "place"),
    [
        ("in a block", 1, "layer 0"),
        ("in a block", 100, "the ops after 0/a"),
        ("before a custom layer", 1, "layer 0"),
        ("between layers", 1, "the ops after a"),
        ("between layers", 100, "the ops after a"),
        ("between two calls", 1, "root"),
        ("beside a residual", 1, "root"),
        ("after a custom layer", 100, "a or the ops after it"),
    ],
)
def test_in_the_backward_pass_no_innocent_layer_is_blamed(tmp_path, where, every, place):
    block, last = Net(root, a=nn.Linear(6, 6)), nn.Linear(6, 3)
    weightless = Net(lambda m, h, x: (h * x[:, :1]).abs().sqrt())
    parts = {"a": block.a, "root": weightless, "b": last}
    scaling = Net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.ones(6)))
    models = {
        "between two calls": Net(lambda m, x: m.b(m.a(m.root(m.a(x), x))), **parts),
        "beside a residual": Net(lambda m, x: m.b((h := m.a(x)) + m.root(h, x)), **parts),
        "after a custom layer": Net(lambda m, x: m.b(root(m, x)), a=scaling, b=last),
        "in a block": nn.Sequential(block, last),
        "before a custom layer": nn.Sequential(block, Net(lambda m, x: x * 2), last),
        "between layers": Net(lambda m, x: m.b(root(m, x)), a=block.a, b=last),
    }
    run(models[where], tmp_path, spoilt(0), every=every)
    assert f"first appeared in {place}, backward pass" in origin_in(tmp_path).sentence()


@pytest.mark.parametrize("every", [100, 1])
def test_after_the_last_layer(tmp_path, every):
    model = Net(lambda m, x: m.a(x) * x[:, :1] / x[:, :1], a=nn.Linear(6, 3))
    run(model, tmp_path, spoilt(0), every=every)
    assert "in the ops before the loss, forward pass" in origin_in(tmp_path).sentence()


@pytest.mark.parametrize("every", [100, 1])
@pytest.mark.parametrize(("value", "layer"), [(-60, "1"), (math.nan, "input")])
def test_in_a_later_micro_batch(tmp_path, value, layer, every):
    model, data = logarithm(), spoilt(value)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with attach(model, tmp_path, every=every):
        for batch in data:
            optimizer.zero_grad()
            for x, y in (data[0], batch, data[1]):
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert origin_in(tmp_path).layer == layer


def test_the_replay_changes_nothing_in_a_loop_that_skips_bad_batches(tmp_path):
    def keep(module, x):
        module.total += 1
        module.seen["calls"] += 1
        return x * (module.noise.random() + module.total.item() + module.seen["calls"]) / 99

    def training(folder):
        torch.manual_seed(0)
        counting = Net(lambda m, x: setattr(m, "calls", m.calls + 1) or x, calls=0)
        own = {"noise": np.random.default_rng(0), "total": torch.zeros(()), "seen": Counter()}
        keeping = Net(keep, **own)
        stack = [nn.BatchNorm1d(6), nn.Dropout(0.1), counting, keeping, nn.Linear(6, 3)]
        model = nn.Sequential(*stack)
        lens, optimizer = (
            folder and attach(model, folder, every=100),
            torch.optim.Adam(model.parameters()),
        )
        for x, y in spoilt(-1, lambda x: torch.ones(len(x), 3)):
            optimizer.zero_grad()
            loss = (model(x).square() + y.log()).mean()
            loss.backward()
            if loss.isfinite():
                optimizer.step()
        if lens:
            lens.close()
        state = {name: one.tolist() for name, one in model.state_dict().items()}
        return state, counting.calls, torch.get_rng_state().tolist()

    assert training(None) == training(tmp_path)
    assert data_of(ll.read(tmp_path)).documents("origin") == []


def with_a_scaler(folder, bad_steps, steps=60, **options):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, folder, **{"every": 100, **options}) as lens:
        for at, (x, y) in enumerate(batches(steps)):
            if at in bad_steps:
                x[3, 0] = math.nan
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            if lens.should_stop:
                break
    return [one for one in lens.findings if one.rule == "non_finite"], at + 1


@pytest.mark.parametrize("bad_steps", [[AT], [0, 1, 2], [AT, 20, 57, 58, 59]], ids=str)
def test_nans_that_a_scaler_absorbs_are_a_warning_and_stop_nothing(tmp_path, bad_steps):
    (found,), steps = with_a_scaler(tmp_path, bad_steps, stop_on="error")
    assert (found.severity, found.step, found.layer) == ("warning", bad_steps[0], "input")
    more = f" and {len(bad_steps) - 1} more" * (len(bad_steps) > 1)
    assert f"at that step{more}, but the weights stayed finite" in found.message
    assert steps == 60


@pytest.mark.parametrize("before", [[], [3]], ids=str)
def test_a_scaler_that_skips_every_step_is_an_error_from_the_first_of_them(tmp_path, before):
    found, steps = with_a_scaler(tmp_path, [*before, *range(AT, 60)], stop_on="error")
    told = [(one.severity, one.step, one.layer) for one in found]
    assert told == [("error", AT, "input"), *(("warning", at, "input") for at in before)]
    assert steps == AT + 20


def test_a_scaler_that_skips_most_steps_is_the_first_error(tmp_path):
    with_a_scaler(tmp_path, [at for at in range(60) if at % 5])
    found = ll.diagnose(tmp_path)[0]
    assert (found.rule, found.severity, found.step) == ("non_finite", "error", 1)
    assert "that step and 47 more" in found.message


def test_a_training_that_ends_before_its_loss_comes_back_is_an_error(tmp_path):
    (found,), _ = with_a_scaler(tmp_path, range(AT, 10), steps=10)
    assert (found.severity, found.step) == ("error", AT)


def test_once_the_watch_has_given_up_the_losses_still_tell_of_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sparing, "_MOST_WATCHED", 2)
    (error, warning), _ = with_a_scaler(tmp_path, [AT, 9, 11, *range(30, 60)])
    assert (error.severity, error.step, error.layer) == ("error", 30, None)
    assert "that step and 2 more" in warning.message


def test_a_batch_of_ignored_labels_does_not_hide_the_nan_that_does_harm(tmp_path):
    data = spoilt(math.nan)
    data[3][1][:] = -100
    error, warning, *_ = run(mlp(), tmp_path, data).findings
    assert (error.severity, error.step, error.layer) == ("error", AT, "input")
    assert (warning.severity, warning.step) == ("warning", 3)
    assert "first appeared in the loss" in warning.message


def test_a_spike_between_logged_steps_is_logged_at_its_step(tmp_path):
    data = batches(70)
    data[55] = data[55][0] * 300, data[55][1].roll(1)
    run(mlp(), tmp_path, data)
    logged = ll.read(tmp_path)
    assert logged.steps[:3] == [0, 55, 56]
    assert logged.stats("input", "input", 55).std > 200
    assert logged.stats("0/weight", "weight_gradient", 55).count == 96


def chances(p, y):
    return F.binary_cross_entropy(p.sigmoid(), F.one_hot(y, 3).float())


def checked(p, y):
    loss = F.cross_entropy(p, y)
    if not loss.isfinite():
        raise SystemExit("The loss is NaN.")
    return loss


def sampling():
    """It raises within the forward pass."""
    draw = Net(lambda m, x: torch.distributions.Normal(x, 1.0, True).rsample())
    return nn.Sequential(*logarithm(), draw)


@pytest.mark.parametrize("every", [100, 1])
@pytest.mark.parametrize(
    ("make", "loss_of", "error"),
    [
        (logarithm, chances, RuntimeError),
        (logarithm, checked, SystemExit),
        (sampling, F.cross_entropy, ValueError),
    ],
)
def test_a_loop_that_ends_before_the_backward_pass(tmp_path, capsys, make, loss_of, error, every):
    model, data = make(), spoilt(-60)
    plain, random = copy.deepcopy(model), torch.get_rng_state()
    with pytest.raises(error):
        train(plain, torch.optim.SGD(plain.parameters(), 0.01), data, loss_of)
    torch.set_rng_state(random)
    with pytest.raises(error):
        run(model, tmp_path, data, loss_of, every=every)
    torch.testing.assert_close(
        model.state_dict(), plain.state_dict(), rtol=0, atol=0, equal_nan=True
    )
    found = origin_in(tmp_path)
    assert (found.stage, found.layer) == ("forward", "1")
    assert found.sentence() in capsys.readouterr().out
    assert [one.rule for one in ll.diagnose(tmp_path) if one.severity != "note"] == ["non_finite"]
    (problem,) = ll.read(tmp_path).problems
    assert f"Step {AT} broke off" in str(problem)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_loop_that_ends_long_before_its_lens(tmp_path, in_parts):
    def main():
        model = logarithm()
        lenses.append(attach(model, tmp_path, every=100))
        called = (lambda x: model[2:](model[1](x))) if in_parts else model
        train(called, torch.optim.SGD(model.parameters(), 0.01), spoilt(-60), checked)

    lenses = []
    with contextlib.suppress(SystemExit):
        main()
    gc.collect()
    lenses[0].close()
    assert origin_in(tmp_path).layer == "1"


def test_passes_that_go_nowhere_are_not_piled_up(tmp_path):
    model, batches_seen = mlp(), []
    with attach(model, tmp_path, every=100):
        train(model, torch.optim.SGD(model.parameters(), 0.01), batches(2))
        for _ in range(6):
            model(x := torch.randn(8, 6))
            batches_seen.append(weakref.ref(x))
        assert [one() is None for one in batches_seen] == [True] * 5 + [False]


def test_a_last_pass_without_a_nan_is_no_step(tmp_path):
    model, data = mlp(), batches(3)
    with attach(model, tmp_path, every=1):
        train(model, torch.optim.SGD(model.parameters(), 0.01), data)
        model(data[0][0])
    run = ll.read(tmp_path)
    assert (run.steps, run.problems) == ([0, 1, 2], [])
