import numpy as np
import pytest
from hypothesis import example, given

from tb_layerlens.records.measurement import Flag
from tb_layerlens.records.measuring import measure
from tests.records.arrays import assert_counts, finite, hard_arrays

pytestmark = pytest.mark.usefixtures("each_kernel")

LARGEST = np.finfo(np.float64).max


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


@given(hard_arrays())
@example(np.array([LARGEST, -LARGEST, 0]))
@example(np.array([5e-324, 1e-323, -5e-324]))
@example(np.array([1.0, np.nextafter(1.0, 2)]))
@example(np.array([0.0, 1.0, 2.0, 4.0]))
@example(normal(65_536))
def test_every_finite_value_is_in_its_bin(array):
    histograms, values = measure(array).histograms, finite(array)
    assert_counts(histograms.by_value(), values)
    assert_counts(histograms.by_magnitude(), np.abs(values))
    if len(values):
        assert histograms.by_value()[1][0] == values.min()


@pytest.mark.parametrize("size", [200, 10_000, 500_000])
@pytest.mark.parametrize("case", ["outlier", "narrow", "narrow with an outlier", "relu"])
def test_the_bulk_stays_readable(case, size):
    array = 1 + 0.001 * normal(size) if "narrow" in case else normal(size)
    if "outlier" in case:
        array[size // 3] = 1e6
    if case == "relu":
        array = np.maximum(array, 0)
    array = array.astype(np.float32)
    counts, edges = measure(array).histograms.by_value()
    assert (edges[0], edges[-1]) == (array.min(), array.max())
    assert np.count_nonzero(counts) >= 15
    assert counts.max() / counts.sum() < (0.65 if case == "relu" else 0.15)


def test_twenty_decades_are_all_seen_by_magnitude():
    generator = np.random.default_rng(0)
    array = 10 ** generator.uniform(-22, -2, 40_000) * generator.choice([-1, 1], 40_000)
    counts, edges = measure(array.astype(np.float32)).histograms.by_magnitude()
    assert len(counts) >= 60
    assert counts[1:-1].min() > 0
    assert counts.max() < 0.025 * counts.sum()
    assert (np.frexp(edges[:-1])[0] == 0.5).all()


def test_bins_of_different_tensors_line_up():
    cuts = [
        measure(normal(5_000) * s + m).histograms.by_value()[1][1:-1] for s, m in [(1, 0), (3, 1)]
    ]
    fine, coarse = sorted(cuts, key=lambda own: own[1] - own[0])
    assert np.isin(coarse[(coarse >= fine[0]) & (coarse <= fine[-1])], fine).all()


@pytest.mark.parametrize("channels", [2, 3, 16, 61, 64])
def test_a_sample_is_labelled_and_does_not_lock_onto_a_channel(channels):
    """With 16,384 rows, a fixed stride would be exactly one row."""
    for rows in (16_384 * 3, 65_536, 40_001):
        array = np.broadcast_to(2.0 ** np.arange(channels) * 1.5, (rows, channels))
        found = measure(array)
        counts, _ = found.histograms.by_magnitude()
        assert found.stats.flags == Flag.SAMPLED
        assert found.stats.count == array.size
        expected = counts.sum() / channels
        assert len(counts) == channels
        assert np.abs(counts - expected).max() < 5 * np.sqrt(expected)


def test_a_sample_follows_the_whole():
    array = np.sort(normal(400_000))  # Order must not matter.
    counts, edges = measure(array).histograms.by_value()
    whole = np.histogram(array, edges)[0]
    assert np.abs(counts.cumsum() / counts.sum() - whole.cumsum() / whole.sum()).max() < 0.01


def test_nothing_is_sampled_up_to_65536_values():
    found = measure(normal(65_536))
    assert not found.stats.flags
    assert found.histograms.value_counts.sum() == 65_536
