"""Seeded fuzzing: damage loses only the records that it touched, and no value is ever wrong."""

import random
import shutil

import pytest

import tb_layerlens as ll
from tests.reading.forging import flip, records_in
from tests.sample_runs import (
    TENSORS,
    add_step,
    event_files,
    everything,
    served,
    snapshot_files,
    write_run,
)

STEPS = range(6)
WHOLE = everything(STEPS, [0, 4])
QUERIES = {"scalars": "stats", "histograms": "histogram", "snapshot": "tensor"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("original")
    with ll.Writer(log_dir, strict=True) as writer:
        for step in STEPS:
            add_step(writer, step)
            writer.flush()
    return log_dir


@pytest.fixture
def log_dir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def check(log_dir):
    """`check(start, stop, new)` puts `new` in place of those bytes, and reads the run."""
    (path,) = event_files(log_dir)
    data = path.read_bytes()
    records = records_in(data)

    def damage(start, stop, new, reported=True):
        path.write_bytes(data[:start] + new + data[stop:])
        changed = [
            i for i in range(start, stop) if len(new) != stop - start or new[i - start] != data[i]
        ]
        start, stop = (changed[0], changed[-1] + 1) if changed else (start, start)
        touched = [(topic, step) for topic, step, a, b in records if a < stop and start < b]
        lost = {(QUERIES.get(topic), step) for topic, step in touched}
        run = ll.read(log_dir)
        problems, answered = run.problems, served(run, STEPS)
        assert answered >= WHOLE - lost, (start, stop)
        assert run.steps == [step for step in STEPS if ("stats", step) in answered]
        if reported:
            assert bool(problems) == bool(touched), (start, stop, problems)

    damage.data, damage.records = data, records
    return damage


def test_a_flipped_bit_anywhere(check):
    generator = random.Random(0)
    _, _, start, _ = next(record for record in check.records if record[:2] == ("scalars", 2))
    # Each byte of one frame's length and of one header, then anywhere.
    offsets = [*range(start - 70, start + 50), *generator.sample(range(len(check.data)), 200)]
    for offset in offsets:
        check(offset, offset + 1, bytes([check.data[offset] ^ 1 << generator.randrange(8)]))


@pytest.mark.parametrize("kind", ["zeros", "noise"])
def test_an_overwritten_block(check, kind):
    generator = random.Random(1)
    for size in [7, 64, 512, 4_096] * 12:
        start = generator.randrange(len(check.data) - size)
        check(start, start + size, bytes(size) if kind == "zeros" else generator.randbytes(size))


def test_bytes_that_went_missing(check):
    generator = random.Random(2)
    for size in [1, 30, 300, 2_000] * 10:
        start = generator.randrange(len(check.data) - size - 1_000)
        check(start, start + size, b"", reported=False)


def test_a_cut_tail(check):
    first_step_ends = next(end for topic, _, _, end in check.records if topic == "scalars")
    for size in random.Random(3).sample(range(first_step_ends, len(check.data)), 60):
        within = any(start < size < end for _, _, start, end in check.records)
        check(size, len(check.data), b"", reported=within)


@pytest.mark.parametrize("size", [0, 5, 40, 150])
def test_a_file_that_has_barely_begun(log_dir, size):
    (path,) = event_files(log_dir)
    path.write_bytes(path.read_bytes()[:size])
    run = ll.read(log_dir)
    assert (run.steps, run.names("weight"), served(run, STEPS)) == ([], [], set())


def test_a_flipped_bit_in_a_snapshot_loses_at_most_that_tensor(log_dir):
    path = snapshot_files(log_dir)[0]
    data, generator = path.read_bytes(), random.Random(4)
    header_ends = 8 + int.from_bytes(data[:8], "little")
    for offset in [*range(8), *generator.sample(range(len(data)), 40)]:
        flip(path, offset, generator.randrange(8))
        run = ll.read(log_dir)
        in_a_tensor = offset >= header_ends
        assert served(run, [0]) == everything([0], [] if in_a_tensor else [0])
        assert bool(run.problems) == in_a_tensor
        assert _readable_tensors(run) == len(TENSORS) - in_a_tensor
        path.write_bytes(data)


def test_a_cut_snapshot_is_not_served(log_dir):
    path = snapshot_files(log_dir)[0]
    path.write_bytes(path.read_bytes()[:-1])
    run = ll.read(log_dir)
    assert served(run, STEPS) == WHOLE - {("tensor", 0)}
    assert run.problems == ["Tensors in the snapshots of steps 0 are damaged or cut."]


def test_damage_far_into_a_large_file_shows_when_it_is_met(log_dir, monkeypatch):
    monkeypatch.setattr("tb_layerlens.reading.event_file._CHECKED_BYTES", 0)
    (path,) = event_files(log_dir)
    flip(path, next(r[3] for r in records_in(path.read_bytes()) if r[:2] == ("histograms", 3)) - 5)
    run = ll.read(log_dir)
    assert served(run, STEPS) == WHOLE - {("histogram", 3)}
    assert run.problems == [f"1 damaged record was skipped in {path.name}."]


def test_an_open_run_serves_nothing_from_a_file_that_took_its_place(log_dir, tmp_path):
    run = ll.read(log_dir)
    other = write_run(tmp_path / "other", STEPS, seed=1)
    for find in (event_files, snapshot_files):
        shutil.copy(find(other)[0], find(log_dir)[0])
    assert ("histogram", 0) not in served(run, STEPS)


def test_a_lost_first_step_is_not_replaced_by_an_earlier_attempts(log_dir):
    earlier = event_files(log_dir)
    (path,) = set(event_files(write_run(log_dir, seed=1, max_snapshot_bytes=0))) - set(earlier)
    data = path.read_bytes()
    end = next(end for topic, _, _, end in records_in(data) if topic == "scalars")
    path.write_bytes(bytes(end) + data[end:])
    assert served(ll.read(log_dir), STEPS, seed=1) == everything(range(1, 6), [])


def _readable_tensors(run):
    readable = 0
    for name, kind in TENSORS:
        try:
            readable += run.tensor(name, kind, 0) is not None
        except ll.NotLoggedError as error:
            assert "damaged" in str(error)
    return readable
