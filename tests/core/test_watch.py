"""NaNs and spikes between logged steps."""

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture import replay_limits, spikes
from tb_layerlens.records.origin import Origin
from tests.core.numpy_backend import NumpyHistory, NumpyObserver, Variable
from tests.core.trainings import Fits, assert_same_state, batch, documents, network, train

STEP = 213  # After the watch has once looked at the weights and begun a new history.


def origins(folder):
    return [Origin.from_json(body) for body in documents(folder, "origin").values()]


def spoilt(stage, net):
    def batches(step):
        x, y = batch(step)
        if step == STEP and stage == "input":
            x[3, 1] = np.nan
        elif step == STEP and stage == "forward":
            x[3] = 1e6 * net.layers[0].kernel.value[:, 0]
        elif step == STEP and stage == "loss":
            y[3] = 1e200
        elif step == STEP:
            net.rate = np.inf
        return x, y

    return batches


@pytest.mark.parametrize(
    ("stage", "layer"),
    [("input", None), ("forward", "hidden"), ("loss", None), ("update", "hidden")],
)
def test_a_nan_is_traced_and_training_is_left_as_it_was(tmp_path, capsys, stage, layer):
    net, plain = (network("exp" if stage == "forward" else "tanh") for _ in range(2))
    for one in (net, plain):
        one.rate, one.layers[0].kernel.value = 0.002, one.layers[0].kernel.value / 10
    train(net, tmp_path, 230, spoilt(stage, net), every=100, strict=True)
    train(plain, None, 230, spoilt(stage, plain))
    assert_same_state(net, plain)
    (origin,) = origins(tmp_path)
    assert (origin.stage, origin.first_step, origin.last_step) == (stage, STEP, STEP)
    assert origin.examples == (3,) if stage == "input" else origin.layer == layer
    run = ll.read(tmp_path)
    assert run.steps == [0, 100, 200, STEP]
    assert np.isfinite(run.tensor("hidden/kernel", "weight", STEP)).all()
    assert capsys.readouterr().out.count("error: ") == 1


def test_a_nan_of_the_backward_pass_in_the_very_last_step(tmp_path):
    def batches(step):
        x, y = batch(step)
        return x * (step != 7), y

    net = network("root")
    net.rate = 0.0
    train(net, tmp_path, 8, batches, every=100, strict=True)
    (origin,) = origins(tmp_path)
    assert (origin.stage, origin.layer, origin.first_step) == ("backward", "hidden", 7)


def test_without_a_replay_there_is_a_range_and_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(NumpyHistory, "restart", lambda history: history.give_up("it prints"))
    net = network()
    train(net, tmp_path, 230, spoilt("update", net), every=100, strict=True)
    (origin,) = origins(tmp_path)
    assert (origin.stage, origin.why_unknown) == ("unknown", "it prints")
    assert (origin.first_step, origin.last_step) == (201, STEP + 1)


def test_an_infinite_constant_is_no_fault_in_a_fit_that_logs_no_step(tmp_path):
    net = network()
    net.constants["mask"] = Variable(np.array([0, -np.inf]))
    fits = Fits(net, tmp_path, every=100)
    fits.fit(3), fits.fit(3)
    assert origins(tmp_path) == []


@pytest.mark.parametrize("trace_nan", [True, False])
def test_a_spike_gets_the_steps_around_it_logged(tmp_path, trace_nan):
    def batches(step):
        x, y = batch(step)
        return x, y + 30 * (step == 155)

    net, plain = network(), network()
    train(net, tmp_path, 190, batches, every=100, trace_nan=trace_nan, strict=True)
    losses = train(plain, None, 190, batches)
    assert_same_state(net, plain)
    run = ll.read(tmp_path)
    assert run.steps == [0, 100, *range(152 if trace_nan else 156, 164)]
    assert [run.metrics(step)["loss"] for step in run.steps] == [losses[at] for at in run.steps]


def test_a_noisy_run_triggers_little(tmp_path):
    def batches(step):
        x, y = batch(step)
        return x, y + 5 * (step % 100 == 99)

    fits = Fits(network(), tmp_path, every=10**6)
    fits.fit(4_500, batches)
    # Three at once, and then one for each 2,000 steps.
    assert fits.recorder.observer.history.replays == 5
    assert len(ll.read(tmp_path).steps) <= 1 + 5 * (spikes.STEPS_BEFORE + 1 + spikes.STEPS_AFTER)


def test_a_healthy_run_triggers_nothing(tmp_path):
    fits = Fits(network(), tmp_path, every=10**6)
    fits.fit(3_000)
    assert (ll.read(tmp_path).steps, fits.recorder.observer.history.replays) == ([0], 0)


@pytest.fixture
def fetches(monkeypatch):
    """Makes the back end send its losses later. Gives how many steps had run at each fetch."""
    end, ended, fetched = NumpyObserver.end, [], []

    def late_end(self, result):
        observed = end(self, result)
        ended.append(None)
        if not observed.outline:
            step, losses, observed.losses = len(ended) - 1, observed.losses, ()

            def fetch(observed):
                fetched.append(len(ended) - step)
                observed.losses = losses

            observed.fetch = fetch
        return observed

    monkeypatch.setattr(NumpyObserver, "end", late_end)
    return fetched


def test_losses_that_come_late_are_fetched_behind_the_next_step_and_none_is_lost(tmp_path, fetches):
    net = network("tanh")
    train(net, tmp_path, 230, spoilt("input", net), every=100, strict=True)
    (origin,) = origins(tmp_path)
    assert (origin.stage, origin.first_step, origin.last_step) == ("input", STEP, STEP)
    assert ll.read(tmp_path).curve("loss")[0].tolist() == list(range(230))
    assert fetches[:200].count(2) >= 195  # All but those before a logged step or a check.


def test_the_state_that_is_kept_anew_after_an_epoch_is_small():
    assert replay_limits.small_state([3 * 2**20, 16, 2 * 2**20, 4]) == [3, 1, 2]
    assert replay_limits.small_state([64] * 300 + [4] * 300) == [*range(300, 600), *range(128)]
