"""Keras in two real processes gives one run, with the numbers of the whole batch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tb_layerlens as ll
from tests.conformance.oracle import BACKEND, assert_stats, why
from tests.conformance.two_processes import BAD_ROW, RATE, ROWS, STEPS, X, Y, first_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BACKEND == "tensorflow", reason="It has strategies of its own."),
]
NAMES = "hidden/kernel", "hidden/bias", "out/kernel", "out/bias"
IS_JAX = BACKEND == "jax"


def run_two(folder):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    flags = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    flags["JAX_PLATFORMS"] = "cpu"
    code = "from tests.conformance import conftest, two_processes; two_processes.start()"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, number, folder, port],
            env=os.environ | flags | {"PYTHONHASHSEED": number},
            cwd=Path(__file__).parents[2],
        )
        for number in "01"
    ]
    try:
        assert [one.wait(400) for one in processes] == [0, 0]
    finally:
        for one in processes:
            one.kill()


def steps_by_hand():
    """For each step its loss, and its tensors by kind and name."""
    weights = [one.astype(float) for one in first_weights()]
    for x, y in zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True):
        w1, b1, w2, b2 = weights
        hidden = np.tanh(x @ w1 + b1)
        out = hidden @ w2 + b2
        at_out = (out - y) / ROWS
        at_hidden = at_out @ w2.T
        inner = at_hidden * (1 - hidden**2)
        gradients = [x.T @ inner, inner.sum(0), hidden.T @ at_out, at_out.sum(0)]
        tensors = {
            "activation": {"hidden": hidden, "out": out},
            "activation_gradient": {"hidden": at_hidden, "out": at_out},
            "weight": dict(zip(NAMES, weights, strict=True)),
            "weight_gradient": dict(zip(NAMES, gradients, strict=True)),
            "update": {name: -RATE * one for name, one in zip(NAMES, gradients, strict=True)},
        }
        yield np.mean((out - y) ** 2), tensors
        weights = [w - RATE * g for w, g in zip(weights, gradients, strict=True)]


def check_numbers(folder, kinds=None):
    losses, tensors = zip(*steps_by_hand(), strict=True)
    run = ll.read(folder)
    assert list(ll.runs(folder)) == ["."]
    assert (run.steps, len(run.attempts)) == ([0, 4], 1)
    assert run.curve("loss")[1] == pytest.approx(losses, rel=1e-4)
    assert run.curve("train_loss")[1] == pytest.approx([np.mean(losses)], rel=1e-4)
    for kind in kinds or tensors[4]:
        for name, values in tensors[4][kind].items():
            assert_stats(run, name, kind, 4, values, 2e-3 if kind == "update" else 1e-4)
    return run


def check_shards_on_torch(folder):
    run = check_numbers(folder, ("weight", "update"))
    assert "ModelParallel" in why(run, "hidden", "activation", 4)
    assert "ModelParallel" in why(run, "out/kernel", "weight_gradient", 4)
    assert ["sharded" in one for one in run.problems] == [True]


def check_nans(folder, how):
    place = f"example {BAD_ROW} of the batch"
    if not IS_JAX:
        place = f"example {BAD_ROW - ROWS // 2} of worker 1's batch"
        place = f"example {BAD_ROW} of worker 0's batch" if how == "model" else place
    for step in (4, 6):
        finding = ll.diagnose(folder / f"{how}_nan_{step}")[0]
        assert (finding.rule, finding.step) == ("non_finite", step)
        assert place in finding.message


def check_the_first_alone(folder):
    """On JAX the other would not join in our collectives. On PyTorch there are none."""
    said = [(folder / f"warnings_{number}").read_text() for number in range(2)]
    if IS_JAX:
        assert ["every process needs the callback" in one for one in said] == [True, False]
        assert not (folder / "alone").exists()
        return
    assert said == ["", ""]
    run = ll.read(folder / "alone")
    tensors = list(steps_by_hand())[4][1]
    assert_stats(run, "out", "activation", 4, tensors["activation"]["out"][: ROWS // 2], 1e-4)
    finding = ll.diagnose(folder / "alone_nan")[0]
    assert (finding.step, finding.layer) == (4, None)
    assert "on another worker" in finding.message


def test_two_processes(tmp_path):
    """One test, since the tests of a file may be shared out, and each would start them anew."""
    run_two(tmp_path)
    for name in ("data", "scaled", *(["model"] if IS_JAX else ["ddp", "on_device"])):
        run = check_numbers(tmp_path / name)
        assert run.problems == []
        weights = next(steps_by_hand())[1]["weight"]
        np.testing.assert_array_equal(run.tensor(NAMES[0], "weight", 0), weights[NAMES[0]])
    for how in ("data", "model", *([] if IS_JAX else ["ddp"])):
        check_nans(tmp_path, how)
    check_the_first_alone(tmp_path)
    if IS_JAX:
        spike = 3 * STEPS + 5
        assert ll.read(tmp_path / "spike_0").steps == [0, *range(spike - 3, 4 * STEPS)]
        assert not (tmp_path / "spike_1").exists()
        assert ll.read(tmp_path / "executions").steps == [0, 6]
        assert ll.read(tmp_path / "one_failed").steps == [0, 4, 6]
        assert ll.read(tmp_path / "failed").steps == [0]
    else:
        check_shards_on_torch(tmp_path / "model")
