import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from safetensors import safe_open

import tb_layerlens as ll
from tb_layerlens import storage
from tb_layerlens.writing import log
from tests.records.arrays import assert_counts, assert_exact, finite, hard_arrays
from tests.sample_runs import (
    TENSORS,
    add_step,
    event_files,
    everything,
    served,
    snapshot_files,
    values,
    write_run,
)


@settings(max_examples=60)
@given(hard_arrays())
def test_any_array_comes_back(tmp_path_factory, array):
    log_dir = tmp_path_factory.mktemp("run")
    with ll.Writer(log_dir, strict=True) as writer:
        writer.add("w", "weight", array, step=0)
    run = ll.read(log_dir)
    assert_exact(run.stats("w", "weight", 0), array)
    assert_counts(run.histogram("w", "weight", 0), finite(array))
    assert_counts(run.histogram("w", "weight", 0, "magnitude"), np.abs(finite(array)))
    whole = run.tensor("w", "weight", 0)
    assert (whole.shape, whole.dtype.name) == (array.shape, array.dtype.name)
    assert whole.tobytes() == array.astype(whole.dtype).tobytes()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[1, 2], [3, 4]], [1, 2, 3, 4]),
        (2.5, [2.5]),
        (True, [1]),
        (range(3), [0, 1, 2]),
        (np.ma.masked_invalid([[1.0, np.nan], [3.0, 5.0]]), [1, 3, 5]),
        (np.ma.masked_all((2, 2)), []),
        (np.array([1, 2], np.longdouble), [1, 2]),
        (np.array([1, 2**63], np.uint64), [1, 2.0**63]),
        (np.array([1, -2], ml_dtypes.int4), [1, -2]),
    ],
)
def test_array_likes(tmp_path, given, expected):
    with ll.Writer(tmp_path, strict=True) as writer:
        writer.add("a", "activation", given, step=np.int32(3))
    assert_exact(ll.read(tmp_path).stats("a", "activation", 3), np.array(expected, float))


def test_an_array_may_change_as_soon_as_it_is_added(tmp_path):
    array = np.ones((2, 2))
    with ll.Writer(tmp_path, strict=True) as writer:
        writer.add("w", "weight", array, 0)
        writer.add("a", "activation", array, 0)
        array[:] = 7
    run = ll.read(tmp_path)
    assert run.tensor("w", "weight", 0).max() == run.tensor("a", "activation", 0).max() == 1


def test_every_step_comes_back_in_any_order_and_from_any_thread(tmp_path):
    steps = np.random.default_rng(0).permutation(1_200).tolist()
    with ll.Writer(tmp_path, strict=True) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: writer.add(f"w{step % 3}", "weight", [step], step), steps))
    run = ll.read(tmp_path)
    assert run.steps == list(range(1_200))
    assert [run.stats(f"w{s % 3}", "weight", s).mean for s in run.steps] == run.steps
    assert run.problems == []


def test_files_are_written_by_another_thread_and_without_a_flush(tmp_path, monkeypatch):
    threads, append = set(), storage.append
    monkeypatch.setattr(
        storage, "append", lambda *args: (threads.add(threading.current_thread()), append(*args))
    )
    with ll.Writer(tmp_path, strict=True) as writer:
        add_step(writer, 0)
        deadline = time.monotonic() + 60
        while not (ll.runs(tmp_path) and served(ll.read(tmp_path), [0]) == everything([0], [0])):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert threads
    assert threading.current_thread() not in threads


def test_a_script_that_just_ends_loses_nothing_and_imports_no_framework(tmp_path):
    script = """
import sys, tb_layerlens as ll
assert "numpy" not in sys.modules
with ll.Writer(sys.argv[1] + "/closed") as writer:
    writer.add("w", "weight", [1.0, 2.0], 0)
run = ll.read(sys.argv[1] + "/closed")
run.stats("w", "weight", 0), run.histogram("w", "weight", 0), run.tensor("w", "weight", 0)
run.layer(0), run.graph(), ll.diagnose(run)
ll.Writer(sys.argv[1] + "/open").add("w", "weight", [5.0], 9)
assert not {"tensorflow", "keras", "tf_keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert ll.read(tmp_path / "open").tensor("w", "weight", 9).tolist() == [5.0]


def test_tensorflow_reads_the_event_file(tmp_path):
    import tensorflow as tf

    (path,) = event_files(write_run(tmp_path, range(3)))
    first, *events = tf.compat.v1.train.summary_iterator(str(path))
    assert first.file_version == "brain.Event:2"
    summaries = [(event.step, value) for event in events for value in event.summary.value]
    assert {value.metadata.plugin_data.plugin_name for _, value in summaries} == {"layerlens"}
    assert {value.metadata.plugin_data.content for _, value in summaries} == {b'{"version":1}'}
    assert {step for step, value in summaries if value.tag == "layerlens/scalars"} == {0, 1, 2}
    assert all(tf.make_ndarray(value.tensor).shape == (1,) for _, value in summaries)


def test_safetensors_reads_the_snapshots(tmp_path):
    extra = {"odd": np.arange(3, dtype=np.int8), "wide": np.ones(2), "none": np.ones((0, 2), "f2")}
    with ll.Writer(tmp_path, strict=True) as writer:
        for name, array in extra.items():
            writer.add(name, "weight", array, 0)
        add_step(writer, 0)
    found = {}
    for path in snapshot_files(tmp_path):
        assert path.parent == tmp_path / "layerlens" / "plugins" / "layerlens"
        assert "tfevents" not in path.name
        with safe_open(path, "np") as file:
            found |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    expected = {f"{kind}/{name}": values(name, kind, 0) for name, kind in TENSORS}
    np.testing.assert_equal(found, expected | {f"weight/{name}": a for name, a in extra.items()})


def test_snapshots_come_at_widening_gaps_or_on_request(tmp_path):
    with ll.Writer(tmp_path, examples=3, strict=True) as writer:
        for step in range(0, 100, 5):
            wish = {20: False, 50: True}.get(step)
            writer.add("a", "activation", np.arange(10.0)[:, None], step, snapshot=wish)
    run = ll.read(tmp_path)
    assert run.snapshot_steps == [0, 5, 50, 65]
    assert run.tensor("a", "activation", 50).tolist() == [[0], [1], [2]]
    assert run.stats("a", "activation", 50).count == 10


@pytest.mark.parametrize("budget", [0, 100, 4_500, 9_000, 14_000])
def test_the_snapshot_budget_holds_over_all_attempts(tmp_path, budget):
    for start in (0, 10):
        with ll.Writer(tmp_path, max_snapshot_bytes=budget, strict=True) as writer:
            for step in range(start, start + 10):
                writer.add("w", "weight", np.ones(1_000, np.float32), step, snapshot=True)
    assert sum(path.stat().st_size for path in snapshot_files(tmp_path)) <= budget
    run = ll.read(tmp_path)
    assert run.snapshot_steps == list(range(budget // 4_500))
    assert run.steps == list(range(20))
    assert any("max_snapshot_bytes" in problem for problem in run.problems) == (budget > 0)


def test_without_examples_no_example_reaches_any_file(tmp_path):
    secret = np.random.default_rng(0).normal(size=(4, 9)).astype(np.float32)
    with ll.Writer(tmp_path, examples=0, strict=True) as writer:
        for kind in ("activation", "activation_gradient"):
            writer.add("a", kind, secret, 0, snapshot=True)
            writer.add("scalar", kind, 1.0, 0, snapshot=True)
        writer.add("w", "weight", np.ones(3), 0)
    for path in snapshot_files(tmp_path):
        with safe_open(path, "np") as file:
            assert file.keys() == ["weight/w"]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(row[:2].tobytes() in written for row in secret)
    assert ll.read(tmp_path).snapshot_steps == [0]


def test_nothing_is_created_until_something_is_added(tmp_path):
    ll.Writer(tmp_path / "run").close()
    assert os.listdir(tmp_path) == []


def test_a_later_change_of_directory_does_not_move_the_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ll.Writer("run", strict=True) as writer:
        monkeypatch.chdir(tmp_path.parent)
        add_step(writer, 0)
    assert ll.read(tmp_path / "run").steps == [0]


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"examples": -1}, ValueError, "examples must be at least 0, but is -1. Pass"),
        ({"examples": 1.5}, TypeError, "examples must be an int, but is 1.5. Pass"),
        ({"examples": True}, TypeError, "but is True"),
        ({"max_snapshot_bytes": "1GB"}, TypeError, "but is '1GB'. Pass a number of bytes"),
        ({"max_snapshot_bytes": -5}, ValueError, "but is -5"),
        ({"strict": "yes"}, TypeError, "strict must be True or False, but is 'yes'"),
        ({"log_dir": None}, TypeError, "log_dir must be a path, but is None"),
        ({"log_dir": ""}, ValueError, "log_dir is empty"),
        ({"log_dir": __file__}, ValueError, "is a file. Pass a folder"),
        ({"log_dir": "nosuch://bucket"}, ll.LayerLensError, "no driver for nosuch://"),
    ],
)
def test_a_bad_option_fails_at_once(tmp_path, options, error, says):
    with pytest.raises(error, match=re.escape(says)):
        ll.Writer(**{"log_dir": tmp_path} | options)


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"name": 3}, TypeError, "name must be a str, but is 3"),
        ({"name": ""}, ValueError, "name must have 1 to 1,024 characters"),
        ({"name": "x" * 2_000}, ValueError, "has 2,000"),
        ({"name": "\ud800"}, ValueError, "not valid Unicode"),
        ({"kind": "gradient"}, ValueError, "Unknown kind 'gradient'. Use one of: activation,"),
        ({"step": -1}, ValueError, "step must be at least 0, but is -1"),
        ({"step": 1.5}, TypeError, "step must be an int, but is 1.5"),
        ({"step": 2**60}, ValueError, "step must be at most"),
        ({"array": ["a"]}, TypeError, "has the type <U1"),
        ({"array": [1j]}, TypeError, "has the type complex128"),
        ({"array": None}, TypeError, "has the type object"),
        ({"array": [[1], [2, 3]]}, ValueError, "is no array"),
    ],
)
def test_a_bad_argument_is_named_and_harms_nothing(tmp_path, arguments, error, says):
    good = {"name": "w", "kind": "weight", "array": [1.0], "step": 0}
    with ll.Writer(tmp_path) as writer:
        with pytest.raises(error, match=re.escape(says)):
            writer.add(**good | arguments)
        writer.add(**good)
    assert ll.read(tmp_path).names("weight") == ["w"]


def test_a_closed_writer_says_so(tmp_path):
    with ll.Writer(tmp_path) as writer:
        add_step(writer, 0)
    writer.close()
    with pytest.raises(ll.LayerLensError, match="closed"):
        add_step(writer, 1)


@pytest.mark.parametrize(("size", "is_on_disk"), [(2**18, True), (2**10, False)])
def test_only_a_snapshot_that_overfills_the_queue_is_waited_for(
    tmp_path, monkeypatch, size, is_on_disk
):
    monkeypatch.setattr(log, "MAX_QUEUED_BYTES", 2**20)
    monkeypatch.setattr(log, "_DISK_LINGER_SECONDS", 3_600)
    with ll.Writer(tmp_path) as writer:
        writer.add("dense/kernel", "weight", np.ones(size), 0)
        assert any(tmp_path.rglob("*.safetensors")) is is_on_disk
