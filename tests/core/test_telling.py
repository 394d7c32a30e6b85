"""Findings are told while training runs, once each."""

import contextlib
import io
import threading

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture import reporting
from tb_layerlens.findings.finding import Finding
from tb_layerlens.reading.index import list_run
from tb_layerlens.views.stored_summary import stored_summary
from tests.core.numpy_backend import NumpyObserver
from tests.core.trainings import Fits, batch, network, train, watch


def dead():
    return network("relu", bias=-99.0)


def nan_at_33(step):
    x, y = batch(step)
    return x * (np.nan if step == 33 else 1), y


@pytest.fixture
def judgements(monkeypatch):
    """For each, whether the run was still running, and whether it was on the training's thread."""
    seen, find, ours = [], reporting.find, threading.get_ident()

    def spy(run, is_running):
        seen.append((is_running, threading.get_ident() == ours))
        return find(run, is_running=is_running)

    monkeypatch.setattr(reporting, "find", spy)
    return seen


def test_told_once_and_worked_out_off_the_training_thread(tmp_path, capsys, judgements):
    told = []

    def on_finding(finding):
        told.append((finding, threading.current_thread()))

    with watch(dead(), tmp_path, on_finding=on_finding, strict=True) as step:
        assert step.findings == []
        for at in range(200):
            step(*batch(at))
    assert not step.should_stop
    assert step.findings == ll.diagnose(tmp_path)
    assert [(one.rule, thread) for one, thread in told] == [("dead_units", threading.main_thread())]
    assert capsys.readouterr().out.count(told[0][0].advice) == 1
    assert {*judgements[:-1]} == {(True, False)} and not judgements[-1][0]


def test_an_output_that_is_closed_does_not_end_the_training(tmp_path):
    (output := io.StringIO()).close()
    with (
        contextlib.redirect_stdout(output),
        pytest.warns(ll.LayerLensWarning, match="could not print a finding"),
        watch(network(), tmp_path, stop_on="error", strict=False) as step,
    ):
        for at in range(40):
            step(*nan_at_33(at))
    assert step.should_stop and step.findings[0].step == 33


@pytest.mark.parametrize(("rule", "times"), [("update_too_large", 1), ("dead_units", 2)])
def test_a_fault_of_the_whole_model_is_told_once_at_whichever_layer(
    tmp_path, monkeypatch, rule, times
):
    def find(run, is_running):
        return [Finding(rule, "warning", "early" if is_running else "late", 0, "", "")]

    monkeypatch.setattr(reporting, "find", find)
    told = []
    with watch(dead(), tmp_path, on_finding=told.append, strict=True) as step:
        for at in range(200):
            step(*batch(at))
    assert len(told) == times


def test_a_training_that_has_ended_leaves_its_row_of_the_runs_table(tmp_path):
    def stored():
        folder = str(tmp_path / "layerlens")
        return stored_summary("run", folder, list_run(folder))

    losses = train(net := dead(), tmp_path, 30, strict=True)
    assert (stored().steps, stored().worst.rule) == (30, "dead_units")
    assert stored().scores["loss"].final == pytest.approx(losses[-1])
    # A short training that follows at once may be one of many, so it stores nothing.
    train(net, tmp_path, 10, strict=True)
    assert stored() is None


def test_a_healthy_run_prints_nothing(tmp_path, capsys):
    train(network(), tmp_path, 300, stop_on="warning", strict=True)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("stop_on", [None, "error", "warning"])
def test_an_error_stops_at_its_own_step(tmp_path, capsys, stop_on):
    with watch(net := network(), tmp_path, stop_on=stop_on, strict=True) as step:
        while net.steps < 40 and not step.should_stop:
            step(*nan_at_33(net.steps))
        assert step.findings[0].rule == "non_finite"
    assert net.steps == (34 if stop_on else 40)
    assert capsys.readouterr().out.count("LayerLens stops the training") == bool(stop_on)


@pytest.mark.parametrize("stop_on", ["error", "warning"])
def test_a_warning_stops_only_if_asked_to(tmp_path, stop_on):
    with watch(network(), tmp_path, stop_on=stop_on, strict=True) as step:
        for at in range(160):
            x, y = batch(at)
            step(x, y + 50 * (at == 155))
    assert [one.severity for one in step.findings if one.severity != "note"] == ["warning"]
    assert step.should_stop == (stop_on == "warning")


def test_an_error_of_on_finding_is_the_users_own(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(network(), tmp_path, 40, nan_at_33, on_finding=lambda finding: 1 / 0)
    assert ll.read(tmp_path).steps[-1] == 33


def test_one_of_several_workers_never_stops_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(NumpyObserver, "workers", 2)
    warns = pytest.warns(ll.LayerLensWarning, match="stop_on")
    with warns, watch(network(), tmp_path, stop_on="error") as step:
        step(*nan_at_33(33))
    assert not step.should_stop


def test_a_loop_of_fits_tells_once_and_judges_rarely(tmp_path, capsys, judgements):
    fits = Fits(dead(), tmp_path, max_snapshot_bytes=0)
    for _ in range(200):
        last = fits.fit(1)
    assert capsys.readouterr().out.count("LayerLens found") == 1
    assert sum(not is_running for is_running, _ in judgements) < 30
    assert last.teller.findings == ll.diagnose(tmp_path)
