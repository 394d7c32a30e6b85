"""Several devices, several workers and tf-keras, each checked against NumPy on the whole batch."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture.device import placement
from tb_layerlens.records.measurement import Flag
from tests.capture.scripts import BATCH, X, Y, dense_model, wide_data
from tests.conformance.oracle import assert_stats

pytestmark = pytest.mark.slow


def run_scripts(name, log_dir, *environments):
    command = [sys.executable, "-m", "tests.capture.scripts", name, str(log_dir)]
    outputs = [log_dir / f"output-{index}.txt" for index in range(len(environments))]
    processes = []
    try:
        for environment, output in zip(environments, outputs, strict=True):
            with output.open("w") as file:
                options = {"cwd": Path(__file__).parents[2], "stdout": file, "stderr": file}
                processes.append(subprocess.Popen(command, env=os.environ | environment, **options))
        for process, output in zip(processes, outputs, strict=True):
            assert process.wait(600) == 0, output.read_text()[-4_000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def assert_whole_batch(run, step=4, rtol=2e-5, sees_layers=True):
    """The step's forward and backward pass by hand, from the weights that its snapshot holds."""
    rows = slice(step % 4 * BATCH, (step % 4 + 1) * BATCH)
    x, y = X[rows].astype("float64"), Y[rows]
    w1, b1, w2, b2 = (run.tensor(name, "weight", step) for name in run.names("weight"))
    hidden = np.tanh(x @ w1 + b1)
    error = hidden @ w2 + b2 - y
    at_hidden = (error / BATCH) @ w2.T
    assert_stats(run, "out/kernel", "weight_gradient", step, hidden.T @ error / BATCH, rtol)
    at_kernel = x.T @ (at_hidden * (1 - hidden**2))
    assert_stats(run, "hidden/kernel", "weight_gradient", step, at_kernel, rtol)
    if not sees_layers:
        return
    assert run.names("activation") == ["hidden", "out"]
    assert_stats(run, "hidden", "activation", step, hidden, rtol)
    assert_stats(run, "hidden", "activation_gradient", step, at_hidden, rtol)
    assert run.metrics(step)["loss"] == pytest.approx(np.mean(error**2), rtol)
    assert run.graph().edges[1:] == [("hidden", "out"), ("out", "loss")]


def test_mirrored_replicas_merge_into_the_whole_batch(tmp_path):
    run_scripts("mirrored", tmp_path, {})
    run = ll.read(tmp_path / "fit")
    assert_whole_batch(run)
    assert run.layer("hidden").output_shapes == [((BATCH, 5),)]
    assert run.tensor("hidden", "activation", 4).shape == (BATCH, 5)
    assert_whole_batch(ll.read(tmp_path / "loop"), step=0)
    assert_whole_batch(ll.read(tmp_path / "accumulating"), sees_layers=False)


def test_mirrored_replicas_are_measured_on_their_devices(tmp_path):
    run_scripts("mirrored_on_devices", tmp_path, {placement.FORCE: "1"})
    run, (x, y) = ll.read(tmp_path), (one[:512].astype("float64") for one in wide_data())
    (name,) = run.names("activation")
    out = x @ run.tensor(f"{name}/kernel", "weight", 0)
    assert_stats(run, name, "activation", 0, out, 2e-5)
    assert_stats(run, name, "activation_gradient", 0, 2 * (out - y) / out.size, 2e-5)
    np.testing.assert_allclose(run.tensor(name, "activation", 0), out[:3], atol=1e-5)


@pytest.mark.parametrize("is_forced", ["", "1"], ids=["host", "device"])
def test_two_workers_show_as_one_run(tmp_path, is_forced):
    with socket.socket() as one, socket.socket() as other:
        for listener in (one, other):
            listener.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (one, other)]
    configs = [
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": i}} for i in (0, 1)
    ]
    environments = ({"TF_CONFIG": json.dumps(one), placement.FORCE: is_forced} for one in configs)
    run_scripts("worker", tmp_path, *environments)
    assert list(ll.runs(tmp_path)) == ["both", "chief"]
    run = ll.read(tmp_path / "both")
    assert (run.steps, [attempt.workers for attempt in run.attempts]) == ([0, 2], [2])
    assert_whole_batch(run, step=0)
    alone = ll.read(tmp_path / "chief")
    assert alone.stats("hidden", "activation", 0).count == BATCH // 2 * 5
    gradient = alone.stats("out/kernel", "weight_gradient", 2)
    assert gradient.norm == run.stats("out/kernel", "weight_gradient", 2).norm
    assert not gradient.flags & Flag.PARTIAL


def test_a_fit_that_is_killed_keeps_its_steps_and_can_be_resumed(tmp_path):
    command = [sys.executable, "-m", "tests.capture.scripts", "endless", str(tmp_path)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as trainer:
        seen = []
        try:
            while len(seen) < 70 and trainer.poll() is None:
                time.sleep(0.05)
                seen = [step for run in ll.runs(tmp_path).values() for step in run.steps]
        finally:
            trainer.kill()
    run = ll.read(tmp_path)
    assert run.steps == list(range(len(run.steps)))
    assert len(run.steps) >= len(seen) >= 70
    for step in run.snapshot_steps:
        assert_whole_batch(run, step, rtol=1e-4)
    assert run.snapshot_steps[:3] == [0, 4, 16]

    model = dense_model(keras)
    model.compile("adam", "mse")
    resumed = ll.LayerLens(tmp_path, every=1, initial_step=50, strict=True)
    model.fit(X, Y, BATCH, verbose=0, callbacks=[resumed])
    assert ll.read(tmp_path).steps == list(range(54))
    assert ll.read(tmp_path, attempt=0).steps == run.steps


def test_a_watch_that_is_never_closed_keeps_the_losses_of_its_last_steps(tmp_path):
    run_scripts("never_closed", tmp_path, {})
    steps, losses = ll.read(tmp_path).curve("loss")
    assert (list(steps), list(losses)) == (list(range(8)), [0.25**step for step in range(8)])


def test_tf_keras(tmp_path):
    run_scripts("legacy", tmp_path, {"TF_USE_LEGACY_KERAS": "1"})
    for name in ("plain", "eager", "loop", "xla"):
        assert ll.read(tmp_path / name).steps == [0, 2, 4, 6]
        assert_whole_batch(ll.read(tmp_path / name))
    assert_whole_batch(ll.read(tmp_path / "float16"), rtol=5e-3)
    assert_whole_batch(ll.read(tmp_path / "accumulating"), sees_layers=False)
    assert 0 < ll.read(tmp_path / "dropout").stats("drop", "activation", 2).zero < BATCH * 5
