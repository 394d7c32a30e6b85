"""The compiled kernel gives what NumPy's gives, alone and in batches on several threads."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tb_layerlens.records import binning, measuring, numpy_kernel
from tb_layerlens.records.device import layout
from tb_layerlens.records.device.unpacking import digest_in
from tb_layerlens.records.measurement import Flag, Summary, Task
from tb_layerlens.records.packed import unpack
from tests.records.arrays import assert_same_measurement, hard_arrays

# Around the sizes of a vector, a chunk, a block, and the largest tensor that is binned whole.
SHAPES = [(1, 1), (3, 11), (2, 3, 171), (4_097, 1), (16, 64, 64), (65_537, 1), (9, 3_001, 7)]
SHAPES += [(2, 16_384), (2, 16_385), (3, 5, 4_099), (2, 300, 2, 2)]
BENDS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "negative zeros": lambda x: -np.maximum(x, 0),
    "sparse": lambda x: x * (x > 3),
    "tanh": lambda x: np.tanh(3 * x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-5 * x)),
    "narrow": lambda x: 1 + x * 1e-7,
    "on the cuts": lambda x: np.round(x * 8) / 8,
    "powers of two": lambda x: np.sign(x) * 2 ** np.round(x),
    "decades": lambda x: x**21 * 1e-15,
    "outlier": lambda x: np.where(x == x.flat[0], 1e6, x),
    "constant": lambda x: x * 0 + 0.1,
}


@st.composite
def tasks(draw):
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, scale = draw(st.sampled_from(SHAPES)), draw(st.sampled_from([1, 1, -1, 1e-41, 1e30]))
    array = (
        BENDS[draw(st.sampled_from(list(BENDS)))](generator.normal(size=shape)) * scale
    ).astype(np.float32)
    how = [
        {},
        {"unit_axis": -1},
        {"unit_axis": 1, "flags": Flag.LOGITS},
        {"unit_axis": -1, "mask": generator.random(shape[:2]) < 0.7},
        {"minus": array[::-1]},
    ]
    return Task(array, **draw(st.sampled_from(how)))


ANY_FLOATS = hnp.arrays("f4", 40, elements=st.floats(width=32, allow_nan=False))


@settings(max_examples=1_000, deadline=None)
@given(tasks() | (hard_arrays() | ANY_FLOATS).map(lambda array: Task(array, unit_axis=-1)))
def test_equal_to_numpy(compiled_kernel, task):
    assert_same_measurement(measuring.measure(**task._asdict()), numpy_kernel.measure(task))


def summary_of(task):
    """As a device would give it, with all of a small tensor for its sample."""
    values, mask = task.array, task.mask
    kept = values if mask is None else values[mask]
    stats, rows = numpy_kernel.measure(Task(kept)).stats, kept.reshape(-1, values.shape[-1])
    sample = kept.ravel()
    if sample.size > binning.BIN_ALL_UP_TO:
        sample = sample[binning.sample_indices(sample.size, binning.SAMPLE_SIZE)]
    sample = np.append(sample, np.full(binning.BIN_ALL_UP_TO - sample.size, np.inf))
    examples = (
        [values] if mask is None else [values, np.broadcast_to(mask[..., None], values.shape)]
    )
    examples = [one.reshape(len(one), -1)[:32, :256] for one in examples]
    if task.unit_axis is None:
        examples = [np.zeros((0, 0))]
    scale = 1 / (max(-stats.min, stats.max) + 1e-30)
    offsets = (kept[np.isfinite(kept)].astype(float) - stats.max) / 2 * scale
    counts = np.array([stats.finite, stats.nan, stats.inf, stats.zero])
    by_unit = np.sum([rows != 0, abs(rows) > 0.98, rows < 0.02], axis=1)
    parts = [
        layout.Large(layout.LARGE, mask is not None, len(sample), *examples[0].shape),
        [2, stats.min, stats.max, stats.max / 2, scale, offsets.sum(), (offsets**2).sum()],
        np.transpose([counts % 64, counts - counts % 64]),
        layout.UnitCounts(2, rows.shape[1]),
        [by_unit - by_unit % 64, by_unit % 64],
        sample,
        *examples,
    ]
    return np.concatenate(parts, None).astype(np.float32)


@settings(max_examples=300, deadline=None)
@given(tasks(), st.sampled_from([1.0, 1.0, 1024.0, 0.3]))
def test_a_summary_is_finished_as_numpy_does(compiled_kernel, task, divisor):
    assume(task.mask is None or (task.array.ndim == 3 and task.mask.any()))
    assume(task.array.shape[-1] <= numpy_kernel.MOST_UNITS)
    summary = Summary(summary_of(task), flags=task.flags, divisor=divisor)
    digest = digest_in(summary)
    (packed,) = compiled_kernel.measure_plain([summary])
    is_unusual = any(digest.counts[1:3]) or (divisor != 1 and task.unit_axis is not None)
    assert (packed is None) == is_unusual
    assert_same_measurement(
        unpack(measuring.measure_all([summary])[0]), numpy_kernel.finish(digest)
    )


def test_a_summary_is_never_read_beyond_its_end(compiled_kernel):
    vector = summary_of(Task(np.ones((4, 3, 2), "f"), -1, np.ones((4, 3), bool)))
    assert compiled_kernel.measure_plain([Summary(vector)]) != [None]
    short = [Summary(vector[:stop]) for stop in (1, 11, 21, 40, -1)]
    assert compiled_kernel.measure_plain(short) == [None] * len(short)


def test_the_compiled_kernel_does_the_usual_work_itself(compiled_kernel, monkeypatch):
    monkeypatch.delattr(numpy_kernel, "measure")
    array = np.float32([[1, 2], [3, 6]])
    assert measuring.measure(array, unit_axis=-1).stats.mean == 3
    assert measuring.measure(np.float32([array - 1]), unit_axis=1).units.active[0] == 128
    assert measuring.measure(array.astype(np.float16), minus=array.T).stats.min == -1


@pytest.mark.parametrize("size", [5, 4_097, 70_000])
@pytest.mark.parametrize("broken", [None, 0, 2], ids=["finite", "before", "after"])
def test_a_weight_and_its_update_in_one_pass(compiled_kernel, size, broken):
    arrays = np.random.default_rng(size).standard_normal((3, size), np.float32)
    if broken is not None:
        arrays[broken, -1] = np.inf
    before, gradient, after = arrays
    batch = [
        Task(before, -1),
        Task(gradient),
        Task(after, minus=before),
        Task(gradient, minus=before),
    ]
    for found, task in zip(map(unpack, measuring.measure_all(batch)), batch, strict=True):
        assert_same_measurement(found, numpy_kernel.measure(task))


def test_an_unaligned_array(compiled_kernel):
    array = np.frombuffer(b"\0" + np.float32([1, 2, 6]).tobytes(), np.float32, offset=1)
    assert measuring.measure(array).stats.mean == 3


@pytest.mark.usefixtures("each_kernel")
def test_a_batch_keeps_its_order_across_threads_and_kernels():
    generator = np.random.default_rng(0)
    sizes = generator.choice([0, 1, 50, 70_000, 1_500_000], 40)
    batch = [Task(generator.standard_normal(size, np.float32)) for size in sizes]
    batch[3:3] = Task(np.float32([1, np.nan])), Task(np.arange(5)), Task(np.ones(2), more_zeros=3)
    with measuring.helper_threads() as helpers:
        measured = measuring.measure_all(batch, helpers)
    for found, task in zip(map(unpack, measured), batch, strict=True):
        assert_same_measurement(found, numpy_kernel.measure(task))
