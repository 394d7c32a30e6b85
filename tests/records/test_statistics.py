import math

import numpy as np
import pytest
from hypothesis import example, given

from tb_layerlens.records.measurement import Flag
from tb_layerlens.records.measuring import measure
from tests.records.arrays import assert_exact, hard_arrays

pytestmark = pytest.mark.usefixtures("each_kernel")

LARGEST = np.finfo(np.float64).max


@given(hard_arrays())
@example(np.array([LARGEST, -LARGEST]))
@example(np.array([LARGEST, LARGEST, LARGEST / 2]))
@example(np.array([5e-324, 0, -5e-324]))
@example(np.float32([1e-30, 2e-30, 4e-30]))
@example(np.float32([1e30, 3e38, -3e38]))
@example(np.full(1_000, 0.1, np.float32))
@example(np.array([1.0, np.nextafter(1.0, 2)]))
@example(np.zeros((0, 3)))
@example(np.array(3.5))
@example(np.array([np.nan, np.inf, -np.inf]))
def test_statistics_are_exact(array):
    assert_exact(measure(array, unit_axis=-1).stats, array)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_a_tensor_of_many_blocks_agrees_with_float64(scale, offset):
    array = ((np.random.default_rng(0).normal(size=300_001) + offset) * scale).astype(np.float32)
    array[[5, 70_000, 200_000, 300_000]] = np.nan, np.inf, 0, -np.inf
    array[131_072:196_608] = array[0]  # A whole block of one value.
    kept = array[np.isfinite(array)].astype(np.float64)
    stats = measure(array).stats
    assert (stats.count, stats.nan, stats.inf, stats.zero) == (300_001, 1, 2, 1)
    assert (stats.min, stats.max) == (kept.min(), kept.max())
    expected = (kept.mean(), kept.std(), np.linalg.norm(kept))
    assert (stats.mean, stats.std, stats.norm) == pytest.approx(expected, rel=1e-10, abs=0)


def test_measuring_changes_neither_the_array_nor_the_global_generator():
    array = np.random.default_rng(0).normal(size=(70, 1_000))
    before, state = array.copy(), np.random.get_state()[1].copy()
    measure(array, unit_axis=-1)
    assert np.array_equal(array, before)
    assert np.array_equal(np.random.get_state()[1], state)


def test_masked_positions_are_left_out():
    array = np.random.default_rng(0).normal(size=(4, 6, 3))
    mask = np.arange(6) < np.array([6, 3, 1, 4])[:, None]
    array[~mask] = np.nan
    stats = measure(array, unit_axis=-1, mask=mask).stats
    assert_exact(stats, array[mask])
    assert stats.flags == Flag.MASKED
    shared = array[:, :4]  # The positions that at least two examples reach.
    deviations = shared - np.nanmean(shared, axis=0)
    assert stats.example_spread == pytest.approx(math.sqrt(np.nanmean(deviations**2)))


def test_zeros_that_are_not_stored_count():
    stored = np.array([1.0, -2.0, 0.0])
    assert_exact(measure(stored, more_zeros=97).stats, np.append(stored, np.zeros(97)))


@pytest.mark.parametrize("rows", [3, 255, 1_000])
def test_units_tell_none_and_all_from_almost(rows):
    array = np.full((rows, 5), 0.5)
    array[:, 0] = 0
    array[1:, 1] = 0
    array[:, 2] = 0.99
    array[0, 3] = 0
    units = measure(array, unit_axis=-1).units
    one = max(round(255 / rows), 1)
    assert units.active.tolist() == [0, one, 255, 255 - one, 255]
    assert units.high.tolist() == [0, 0, 255, 0, 0]
    assert units.low.tolist() == [255, 255 - one, 0, one, 0]


def test_units_follow_the_channel_axis():
    array = np.ones((2, 3, 4, 4))
    array[:, 1] = 0
    assert measure(array, unit_axis=1).units.active.tolist() == [255, 0, 255]


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_example_spread_sees_past_the_differences_between_units(scale):
    generator = np.random.default_rng(0)
    array = (generator.normal(size=40) + 1e-5 * generator.normal(size=(16, 40))) * scale
    spread = measure(array, unit_axis=-1).stats.example_spread
    assert spread == pytest.approx(math.sqrt(array.var(axis=0).mean()), rel=1e-6, abs=0)


def test_one_example_has_no_spread():
    assert math.isnan(measure(np.ones((1, 8)), unit_axis=-1).stats.example_spread)


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_change_of_a_large_weight(spoilt):
    old, step = np.random.default_rng(0).normal(size=(2, 200_001)).astype(np.float32)
    new = old + step * 1e-3
    new[5] = np.nan if spoilt else old[5]
    found = measure(new, minus=old)
    assert_exact(found.stats, new - old)
    assert found.stats.flags == Flag.SAMPLED
    np.testing.assert_equal(found.histograms.by_value(), measure(new - old).histograms.by_value())
