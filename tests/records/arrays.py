"""Arrays that are hard to measure, and exact answers for them."""

import dataclasses
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6)
SCALES = [1e-300, 1e-160, 1e-30, 1e-3, 1.0, 1e30, 1e160, 1e300]


@st.composite
def bell_shaped(draw):
    """A normal sample of any scale, perhaps far from zero, sparse, or with non-finite values."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    size, scale = draw(st.sampled_from([2, 9, 100, 700])), draw(st.sampled_from(SCALES))
    array = (generator.normal(size=size) + draw(st.sampled_from([0, 1, -30, 1e6]))) * scale
    for special in draw(
        st.lists(st.sampled_from([0.0, -0.0, np.nan, np.inf, -np.inf]), max_size=2)
    ):
        array[generator.random(size) < draw(st.sampled_from([0.01, 0.5]))] = special
    return array.astype(np.float32) if 1e-30 <= scale <= 1e30 and draw(st.booleans()) else array


def _of_any_bits(dtype):
    return hnp.arrays(f"u{np.dtype(dtype).itemsize}", SHAPES).map(lambda bits: bits.view(dtype))


@st.composite
def hard_arrays(draw):
    plain = st.sampled_from(["f2", "f4", "f8", ">f4", "i1", "u1", "i4", "u4", "?"])
    array = draw(
        hnp.arrays(plain, SHAPES)
        | bell_shaped()
        | _of_any_bits(ml_dtypes.bfloat16)
        | _of_any_bits(ml_dtypes.float8_e4m3fn)
        | hnp.arrays("i8", SHAPES, elements=st.integers(-(2**53), 2**53))
    )
    views = [array, array.T, array[::-2]] if array.ndim else [array]
    return draw(st.sampled_from(views))


def wide(array):
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.asarray(array).astype(np.float64).reshape(-1)


def finite(array):
    return wide(array)[np.isfinite(wide(array))]


def assert_exact(stats, array):
    """Compares with rational arithmetic, which neither overflows nor cancels."""
    values, kept = wide(array), finite(array)
    counts = (values.size, np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum())
    assert (stats.count, stats.nan, stats.inf, stats.zero) == counts
    if not kept.size:
        assert all(map(math.isnan, (stats.min, stats.max, stats.mean, stats.std)))
        assert stats.norm == 0
        return
    assert (stats.min, stats.max) == (kept.min(), kept.max())
    exact = [Fraction(value) for value in kept.tolist()]
    mean = sum(exact) / len(exact)
    squares = sum(value * value for value in exact)
    std, norm = _root(squares / len(exact) - mean * mean), _root(squares)
    # A sum is exact to the rounding of its terms, and no float is finer than the smallest.
    rounding, smallest = Fraction(np.abs(kept).max()) / 10**14, Fraction(5e-324) * len(exact)
    assert abs(Fraction(stats.mean) - mean) <= rounding + smallest
    assert abs(Fraction(stats.std) - std) <= std / 10**10 + rounding / 10 + smallest
    if norm < 1.797e308:
        assert abs(Fraction(stats.norm) - norm) <= norm / 10**11 + smallest
    if kept.min() == kept.max():
        assert (stats.mean, stats.std) == (kept[0], 0)


def assert_counts(histogram, values):
    """Each bin holds the values from its left edge on, and the last its right edge too."""
    counts, edges = histogram
    assert len(edges) == len(counts) + 1
    assert counts.sum() == len(values)
    assert np.isfinite(edges).all()
    assert (edges[1:] >= edges[:-1]).all()
    if len(values):
        assert edges[0] <= values.min()
        assert edges[-1] == values.max()
        bins = np.searchsorted(edges[1:-1], values, "right")
        assert counts.tolist() == np.bincount(bins, minlength=len(counts)).tolist()


def assert_same_measurement(one, other):
    """Counts, bins and units are equal, and sums equal to rounding."""
    rounding = 1e-15 * np.nan_to_num(max(abs(other.stats.min), abs(other.stats.max)))
    numbers = (dataclasses.astuple(found.stats) for found in (one, other))
    np.testing.assert_allclose(*numbers, rtol=1e-9, atol=rounding)
    np.testing.assert_equal(one.histograms.by_value(), other.histograms.by_value())
    np.testing.assert_equal(one.histograms.by_magnitude(), other.histograms.by_magnitude())
    np.testing.assert_equal(one.units and vars(one.units), other.units and vars(other.units))


def _root(value):
    return Fraction(math.isqrt(int(value * 4**1_200)), 2**1_200)
