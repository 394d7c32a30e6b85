"""The device kernel gives the host kernel's results, in the framework that KERAS_BACKEND names."""

import functools
import importlib
import itertools
import math
import os
from unittest import mock

import keras
import ml_dtypes
import numpy as np
import pytest

from tb_layerlens.capture.device import sampling
from tb_layerlens.capture.device.transfer import Row, Transfer
from tb_layerlens.capture.protocols import Wanted
from tb_layerlens.records import binning, measuring, numpy_kernel
from tb_layerlens.records.device.unpacking import opened
from tb_layerlens.records.measurement import Flag, Task
from tb_layerlens.records.packed import unpack
from tests.records.arrays import assert_same_measurement

FRAMEWORK = os.environ["KERAS_BACKEND"]
kernel = importlib.import_module(f"tb_layerlens.backends.{FRAMEWORK}.kernel")
MODES = ["graph", "xla"] if FRAMEWORK == "tensorflow" else [FRAMEWORK]

# Just too large to cross whole. All share the shape, and so one compilation.
VALUES = np.random.default_rng(0).normal(size=(40, 300, 6))
ARRAYS = {
    "normal": VALUES,
    "relu": np.maximum(VALUES, 0) * [0, 1, 1, 1, 1, 1],
    "negative zeros": -np.maximum(VALUES, 0),
    "sigmoid": 1 / (1 + np.exp(-5 * VALUES)),
    "tanh": np.tanh(3 * VALUES),
    "tiny": VALUES * 1e-30,
    "huge": VALUES * 1e30,
    "all of float32": np.tanh(VALUES) * 3.4e38,
    **{f"2 ** {power}": VALUES * 2.0**power for power in (-30, -28, 54, 56)},
    "huge and narrow": (1 + VALUES * 1e-3) * -3e38,
    "nearly subnormal": (3 + np.tanh(VALUES)) * 1e-35,
    "narrow": 1000 + VALUES * 1e-3,
    "tiny and narrow": (1 + VALUES * 1e-3) * 1e-30,
    "outlier": np.where(VALUES.max() == VALUES, 1e30, VALUES),
    "one zero": np.where(VALUES.max() == VALUES, 0, 0.7),
    "decades": VALUES * 10.0 ** np.linspace(-20, 0, 6),
    "all NaN": VALUES * np.nan,
    "constant": np.full_like(VALUES, 0.1),
    "zeros": VALUES * 0,
}


@functools.cache
def summarizer(mode, unit_axis):
    def summarize(tensor, mask, minus):
        return kernel.summarize(tensor, unit_axis, mask, minus)

    if mode == "torch":
        import torch

        def tensor(array):
            if array.dtype == ml_dtypes.bfloat16:
                return torch.tensor(array.astype("float32")).bfloat16()
            return torch.from_numpy(array)

        return lambda *arrays: summarize(*(x if x is None else tensor(x) for x in arrays))
    if mode == "jax":
        return summarize
    import tensorflow as tf

    traced = tf.function(summarize, jit_compile=mode == "xla", autograph=False)

    def with_open_sizes(*arrays):
        """As in `fit`, whose trace seldom knows the batch size or a sequence's length."""
        arrays = [x if x is None else tf.constant(x) for x in arrays]
        specs = [x if x is None else tf.TensorSpec([None] * x.ndim, x.dtype) for x in arrays]
        return traced.get_concrete_function(*specs)(*arrays)

    return with_open_sizes


def both(mode, array, unit_axis=None, mask=None, minus=None, more_zeros=0):
    before = array.tobytes()
    summary = np.asarray(summarizer(mode, unit_axis)(array, mask, minus))
    assert array.tobytes() == before  # PyTorch shares its memory, and works in place.
    assert summary.dtype == np.float32 or array.dtype == np.float64
    task = Task(array, unit_axis, mask, more_zeros, minus=minus)
    return finished(summary, more_zeros), numpy_kernel.measure(task)


def finished(summary, more_zeros=0):
    """By NumPy, whose spread rounds as the host's does. The C kernel must give the same."""
    work = [opened(summary, more_zeros=more_zeros)]
    with mock.patch.object(measuring, "compiled", None):
        found = unpack(*measuring.measure_all(work))
    assert_same_measurement(unpack(*measuring.measure_all(work)), found)
    return found


def assert_same(found, wanted):
    ours, theirs = found.stats, wanted.stats
    for name in ("count", "nan", "inf", "zero", "min", "max", "flags", "example_spread"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), name)
    np.testing.assert_allclose(ours.std, theirs.std, rtol=1e-5)
    np.testing.assert_allclose(ours.mean, theirs.mean, 0, 1e-5 * np.nan_to_num(theirs.std))
    np.testing.assert_equal(found.units and vars(found.units), wanted.units and vars(wanted.units))
    np.testing.assert_equal(found.histograms.by_value(), wanted.histograms.by_value())
    np.testing.assert_equal(found.histograms.by_magnitude(), wanted.histograms.by_magnitude())


@pytest.mark.parametrize("mode", MODES)
class TestEqualToTheHost:
    @pytest.mark.parametrize("name", ARRAYS)
    def test_values(self, mode, name):
        assert_same(*both(mode, ARRAYS[name].astype("float32"), -1))

    def test_zeros_that_are_not_stored(self, mode):
        assert_same(*both(mode, VALUES.astype("float32") + 9, -1, more_zeros=500_000))

    @pytest.mark.parametrize("finite", [0.7, 1e-3, 4e-5])
    def test_non_finite_values_thin_out_the_sample(self, mode, finite):
        draw = np.random.default_rng(1).random(VALUES.shape)
        array = np.where(draw < finite, VALUES, np.where(VALUES > 0, np.nan, -np.inf)).astype("f")
        found, wanted = both(mode, array, -1)
        assert_same(found, wanted)
        assert_same(*both(mode, array, -1, VALUES[..., 0] < 2))
        sample = array.take(binning.sample_indices(array.size, 16_384))
        sample = sample[np.isfinite(sample)]
        binned = sample if len(sample) else [wanted.stats.min, wanted.stats.max]
        counts, edges = found.histograms.by_value()
        np.testing.assert_equal(counts, np.histogram(binned, edges)[0])
        assert found.stats.flags & Flag.SAMPLED

    @pytest.mark.parametrize("kept", [0, 0.3, 0.95, 1])
    def test_masks(self, mode, kept):
        mask = np.random.default_rng(1).random(VALUES.shape[:2]) < kept
        array = np.where(mask[..., None], ARRAYS["sigmoid"], np.nan).astype("float32")
        assert_same(*both(mode, array, -1, mask))

    def test_small_tensors(self, mode):
        array = np.where(VALUES > 2, np.inf, VALUES)[:8, :5].astype("float32")
        assert_same(*both(mode, array, -1, VALUES[:8, :5, 0] > -0.5))
        assert_same(*both(mode, array[:, :0], -1))

    def test_channels_first_in_several_pieces(self, mode):
        array = np.random.default_rng(2).normal(size=(2, 3, 700_001)).clip(0, 1)
        assert_same(*both(mode, array.astype(ml_dtypes.bfloat16), 1))

    @pytest.mark.slow
    def test_a_mask_and_pieces_of_very_different_sizes(self, mode):
        random = np.random.default_rng(2)
        array = random.normal(size=(3, 30_001, 64)) * np.array([1e-30, 1, 1e30])[:, None, None]
        mask = random.random(array.shape[:2]) < 0.8
        assert_same(*both(mode, array.astype("float32"), -1, mask))

    @pytest.mark.slow
    @pytest.mark.parametrize("kept", [0, 0.01, 0.6, 1])
    def test_a_mask_of_several_pieces(self, mode, kept):
        random = np.random.default_rng(2)
        array = random.normal(size=(5, 330_001, 2)).astype("float32")
        mask = random.random(array.shape[:2]) < kept
        mask[1:4] &= kept == 1  # The second piece is empty.
        assert_same(*both(mode, array, -1, mask))

    @pytest.mark.slow
    def test_few_rows_of_many_units(self, mode):
        """XLA is given blank rows besides."""
        random = np.random.default_rng(2)
        array = random.normal(size=(7, 100, 2_000)).clip(0, 1).astype("float32")
        assert_same(*both(mode, array, -1, random.random(array.shape[:2]) < 0.8))
        assert_same(*both(mode, array.transpose(0, 2, 1).copy(), 1))

    def test_a_change(self, mode):
        old = VALUES.astype("float32")
        assert_same(*both(mode, old + old[::-1] * np.float32(1e-4), minus=old))

    @pytest.mark.slow
    def test_more_values_than_float32_can_count(self, mode):
        array = np.full((2**24 + 3, 1), 0.1, "float32")
        array[::3] = 0
        assert_same(*both(mode, array, -1))

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8", "bool"])
    def test_other_types(self, mode, dtype):
        if dtype != "float64" or mode != "jax":  # JAX has none.
            scale = 1e150 if dtype == "float64" else 20
            assert_same(*both(mode, (ARRAYS["relu"] * scale).astype(dtype)))

    @pytest.mark.slow
    def test_too_many_units_and_a_mask_of_single_values(self, mode):
        array = VALUES.reshape(2, -1).astype("float32")
        assert_same(*both(mode, array, -1))
        assert_same(*both(mode, array, -1, array > -2))


@pytest.mark.skipif(FRAMEWORK != "jax", reason="Only it measures in stacks.")
@pytest.mark.parametrize(
    ("dtype", "unit_axis", "kept"),
    [
        ("float32", -1, None),
        ("float32", -1, 0.7),
        (ml_dtypes.bfloat16, 1, None),
        (bool, None, None),
    ],
)
def test_tensors_in_a_stack_leave_each_other_alone(dtype, unit_axis, kept):
    arrays = [one.astype(dtype) for one in ARRAYS.values()]
    mask = kept and np.random.default_rng(1).random(VALUES.shape[:2]) < kept
    summaries = kernel.summarize_stacked(arrays, unit_axis, mask)
    for array, summary in zip(arrays, summaries, strict=True):
        wanted = numpy_kernel.measure(Task(array, unit_axis, mask))
        assert_same(finished(np.asarray(summary)), wanted)


@pytest.mark.skipif(FRAMEWORK == "tensorflow", reason="It takes one after the other.")
def test_weights_that_are_summarized_together_leave_each_other_alone(force):
    from tests.conformance.test_device_path import ARRAYS as Arrays

    force()
    large = [VALUES.astype("float32") * at + at for at in range(1, 7)]
    small = [one[0].astype(dtype) for one in large for dtype in ("float32", "float16")]
    tasks = [Task(one) for one in (*large[:3], *small, large[0].astype("float16"))]
    tasks[1:1] = [Task(after, minus=before) for before, after in itertools.pairwise(large[::2])]
    tensor, arrays = keras.ops.convert_to_tensor, Arrays(None)
    summaries = arrays.summarize_all(
        [
            Wanted(tensor(x.array), minus=x.minus if x.minus is None else tensor(x.minus))
            for x in tasks
        ]
    )
    transfer = Transfer(arrays)
    transfer.fetch(summaries)
    for task, summary in zip(tasks, summaries, strict=True):
        assert_same(finished(transfer.array(summary)), numpy_kernel.measure(task))
    assert sum(isinstance(one, Row) for one in summaries) == (17 if FRAMEWORK == "jax" else 0)


@pytest.mark.parametrize("count", [65_537, 12_345_678, 2**30 + 1, 2**31 - 1])
def test_places_are_worked_out_in_32_bits(count):
    class Int32:
        integers = staticmethod(np.int32)

    found = sampling._scaled_points(Int32, np.int32(count), 16_384)
    assert found.dtype == np.int32
    assert found.tolist() == [math.floor(x * count) for x in binning.sample_points(16_384).tolist()]
