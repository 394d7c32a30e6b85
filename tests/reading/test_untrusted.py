"""Logs with good checksums and bad intentions."""

import contextlib
import os
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tb_layerlens.records.documents import pack_document, unpack_document
from tests.reading.forging import HEADER, append, record, records_in
from tests.sample_runs import TENSORS, event_files, everything, served, snapshot_files, write_run

WHOLE = everything(range(6), [0, 4])


@pytest.fixture
def log_dir(tmp_path):
    return write_run(tmp_path / "logs" / "run")


def last_document(log_dir, topic):
    data = event_files(log_dir)[0].read_bytes()
    _, step, start, end = [found for found in records_in(data) if found[0] == topic][-1]
    return step, unpack_document(data[start + HEADER.size : end]).body


def compressed(text):
    packed = zlib.compress(text, 1)
    return struct.pack("<I", len(packed)) + packed


@contextlib.contextmanager
def allocating_under(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("way", ["{path}", "../../../../../{name}", "..\\{name}", "..", "C:{name}"])
def test_a_record_cannot_name_a_file_outside(log_dir, tmp_path, way):
    step, body = last_document(log_dir, "snapshot")
    outside = log_dir / "layerlens/plugins/layerlens" / body["file"]
    outside = outside.rename(tmp_path / outside.name)
    body["file"] = way.format(path=outside, name=outside.name)
    append(log_dir, "snapshot", pack_document(body), step=9)
    run = ll.read(log_dir)
    assert 9 not in data_of(run).snapshots
    assert ("tensor", step) not in served(run, [step])
    assert "1 damaged record" in run.problems[0]


@pytest.mark.parametrize("linked", ["file", "folder"])
def test_a_snapshot_that_links_out_of_the_run_is_not_read(log_dir, tmp_path, linked):
    path = snapshot_files(log_dir)[0]
    path = path.parent if linked == "folder" else path
    path.symlink_to(path.rename(tmp_path / "private"))
    with pytest.raises(KeyError, match="a link out of the run"):
        ll.read(log_dir).tensor("block/conv", "activation", 0)


def test_links_that_lead_up_are_not_followed(log_dir, tmp_path):
    write_run(tmp_path / "private", [0])
    (log_dir / "up").symlink_to(tmp_path)
    (log_dir / "loop").symlink_to(log_dir)
    (log_dir / "self").symlink_to(log_dir / "self")
    assert list(ll.runs(tmp_path / "logs")) == ["run"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_never_opened(log_dir):
    os.mkfifo(f"{event_files(log_dir)[0]}.1")
    snapshot = snapshot_files(log_dir)[0]
    snapshot.unlink()
    os.mkfifo(snapshot)
    assert served(ll.read(log_dir), range(6)) == WHOLE - {("tensor", 0)}


@pytest.mark.parametrize("size", [2**28, 2**32 - 1])
def test_a_false_length_is_not_allocated(log_dir, size):
    append(log_dir, "scalars", bytes(100), step=7, size=size)
    with allocating_under(5):
        run = ll.read(log_dir)
        assert served(run, range(8)) == WHOLE
    assert "ends within a record" in run.problems[0]


def test_a_false_shape_is_not_allocated(log_dir):
    _, body = last_document(log_dir, "snapshot")
    body["tensors"][-1]["shape"] = [10**6, 10**6]
    append(log_dir, "snapshot", pack_document(body), step=9)
    with allocating_under(5), pytest.raises(KeyError, match="cut short"):
        ll.read(log_dir).tensor("head", "activation", 9)


@pytest.mark.parametrize(
    "text",
    [lambda: b" " * 2**27, lambda: b'{"series":[' + b"[]," * 10**7 + b"[]]}", lambda: b"[" * 10**5],
    ids=["long", "many values", "deep"],
)
def test_a_document_that_would_explode_is_skipped(log_dir, text):
    append(log_dir, "catalog", compressed(text()))
    with allocating_under(150):
        run = ll.read(log_dir)
        assert served(run, range(6)) == WHOLE
    assert "1 damaged record" in run.problems[0]


def test_many_large_documents_meet_the_limit(log_dir):
    note = compressed(b'{"message":"' + b"," * 3_000_000 + b'"}')
    for _ in range(6):
        append(log_dir, "note", note)
    with pytest.raises(ll.LayerLensError, match="limit of 1,073,741,824 bytes"):
        data_of(ll.read(log_dir)).documents("note")


def test_a_table_past_the_limit_is_refused_before_it_is_allocated(log_dir):
    data, names = data_of(ll.read(log_dir)), [str(number) for number in range(20_000)]
    with allocating_under(5), pytest.raises(ll.LayerLensError, match="20,000 tensors at 50,000"):
        data.table("weight", ["std"], names, range(50_000))


@pytest.mark.parametrize("step", [-1, 2**63 - 1])
def test_an_impossible_step_is_no_step(log_dir, step):
    data = event_files(log_dir)[0].read_bytes()
    _, _, start, end = next(found for found in records_in(data) if found[0] == "scalars")
    append(log_dir, "scalars", data[start + HEADER.size : end], step=step)
    assert ll.read(log_dir).steps == [0, 1, 2, 3, 4, 5]


def test_documents_with_any_value_in_any_place_raise_only_our_errors(log_dir):
    generator, (path,) = random.Random(0), event_files(log_dir)
    data = path.read_bytes()
    odd = [None, -1, 2**70, 1e308, "", "NaN", "\ud800", [], [[]], [-3], {}, {"a": 1}, True]
    for topic in ["manifest", "catalog", "snapshot"] * 60:
        path.write_bytes(data)
        step, body = last_document(log_dir, topic)
        holder = generator.choice([body, *body.get("series", []), *body.get("tensors", [])])
        holder[generator.choice(list(holder))] = generator.choice(odd)
        path.write_bytes(data + record(topic, pack_document(body), 99, step))
        run = ll.read(log_dir)
        assert run.steps == [0, 1, 2, 3, 4, 5]
        assert all(isinstance(problem, str) for problem in run.problems)
        for name, kind in TENSORS:
            for query in (run.stats, run.histogram, run.tensor):
                with contextlib.suppress(ll.NotLoggedError):
                    query(name, kind, 4)
            assert data_of(run).table(kind, ["norm"])["norm"].dtype == np.float64
