"""An index that stays open while its files grow, are copied, replaced and deleted."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens import storage
from tb_layerlens.reading.index import RunIndex
from tests.reading.forging import flip, records_in
from tests.sample_runs import add_step, event_files, values, write_run


def index_of(log_dir):
    return RunIndex(str(log_dir / "layerlens"))


def look(index, seed=0):
    """Refreshes, checks the values of one tensor, and returns the view."""
    index.refresh()
    data = index.view()
    peaks = [values("head", "activation", step, seed).max() for step in data.steps]
    table = data.table("activation", ["max"], ["head"])
    known = table.present[0]
    assert table["max"][0, known].tolist() == np.array(peaks)[known].tolist()
    for found, peak in zip(data.histograms("head", "activation", data.steps), peaks, strict=True):
        assert found is None or found.max == peak
    return data


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_at = [], storage._LocalReader.read_at

    def counting(self, offset, size):
        sizes.append(len(data := read_at(self, offset, size)))
        return data

    monkeypatch.setattr(storage._LocalReader, "read_at", counting)
    return sizes


@pytest.mark.parametrize("damaged", [False, True])
def test_a_refresh_reads_only_what_is_new(tmp_path, bytes_read, damaged):
    with ll.Writer(tmp_path, strict=True) as writer:
        for step in range(200):
            add_step(writer, step)
        writer.flush()
        (path,) = event_files(tmp_path)
        if damaged:
            flip(path, records_in(path.read_bytes())[20][2])
        index = index_of(tmp_path)
        before = look(index)
        bytes_read.clear()
        assert not index.refresh()
        assert index.view() is before
        assert bytes_read == []

        add_step(writer, 200)
        writer.flush()
        after = look(index)
        assert sum(bytes_read) < 6_000 < path.stat().st_size / 20
        assert after.steps == [*before.steps, 200]
        assert after.revision != before.revision
        assert not before.table("activation", (), steps=[200]).present.any()


def test_a_file_that_is_being_copied(tmp_path):
    (path,) = event_files(write_run(tmp_path))
    data, index, generator = path.read_bytes(), index_of(tmp_path), random.Random(0)
    ends = {step: end for topic, step, _, end in records_in(data) if topic == "scalars"}
    path.write_bytes(b"")
    while (size := path.stat().st_size) < len(data):
        assert set(look(index).steps) >= {step for step, end in ends.items() if end <= size}
        with path.open("ab") as file:
            file.write(data[size : size + generator.randrange(1, 400)])
    assert (look(index).steps, index.view().problems) == ([0, 1, 2, 3, 4, 5], [])


@pytest.mark.parametrize("seed", range(4))
def test_a_file_that_is_copied_in_parts_out_of_order(tmp_path, seed):
    (path,) = event_files(write_run(tmp_path))
    data, index = path.read_bytes(), index_of(tmp_path)
    starts = list(range(0, len(data) - 1_400, 700))
    random.Random(seed).shuffle(starts)
    path.write_bytes(b"")
    for start, size in [*((start, 700) for start in starts), (max(starts), len(data))]:
        look(index)
        with path.open("r+b") as file:
            file.seek(start)
            file.write(data[start : start + size])
    assert (look(index).steps, index.view().problems) == ([0, 1, 2, 3, 4, 5], [])


def test_a_hole_that_is_filled_while_the_file_grows(tmp_path):
    (path,) = event_files(write_run(tmp_path))
    data, index = path.read_bytes(), index_of(tmp_path)
    path.write_bytes(data[:2_000] + bytes(2_000) + data[4_000:-1_000])
    assert look(index).problems
    path.write_bytes(data)
    assert (look(index).steps, index.view().problems) == ([0, 1, 2, 3, 4, 5], [])


@pytest.mark.parametrize("steps", [2, 6, 9])
def test_a_file_that_is_replaced(tmp_path, steps):
    index = index_of(write_run(tmp_path / "run"))
    look(index)
    (other,) = event_files(write_run(tmp_path / "other", range(steps), seed=1))
    other.replace(*event_files(tmp_path / "run"))
    assert look(index, seed=1).steps == list(range(steps))


def test_files_that_are_deleted(tmp_path):
    first = event_files(write_run(tmp_path, seed=0))
    index = index_of(write_run(tmp_path, range(2), seed=1))
    stale = look(index, seed=1)
    (set(event_files(tmp_path)) - set(first)).pop().unlink()
    assert stale.histograms("block/conv", "activation", [0]) == [None]
    assert look(index, seed=0).steps == [0, 1, 2, 3, 4, 5]
    shutil.rmtree(tmp_path)
    assert look(index).steps == []


def test_a_second_copy_of_a_file_counts_once(tmp_path):
    (path,) = event_files(write_run(tmp_path))
    shutil.copy(path, f"{path} (1)")
    data = look(index_of(tmp_path))
    assert (len(data.attempts), data.stats("head", "activation", 0).count) == (1, 8)


def test_eight_readers_while_a_run_is_written(tmp_path):
    index, done = index_of(tmp_path), threading.Event()

    def keep_looking():
        while not done.is_set():
            steps = look(index).steps
            assert steps == list(range(len(steps)))

    with ThreadPoolExecutor(8) as pool, ll.Writer(tmp_path, strict=True) as writer:
        readers = [pool.submit(keep_looking) for _ in range(8)]
        try:
            for step in range(15):
                add_step(writer, step)
                writer.flush()
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert look(index).steps == list(range(15))
