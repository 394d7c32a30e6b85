import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tb_layerlens.records.measurement import Flag, Stats
from tb_layerlens.records.measuring import measure
from tb_layerlens.records.merging import merge, merge_columns
from tb_layerlens.records.scalars import COLUMNS
from tests.records.arrays import assert_counts, assert_exact, finite, hard_arrays, wide

PARTS = st.lists(hard_arrays(), min_size=2, max_size=4)
LARGEST = np.finfo(np.float64).max


@given(PARTS)
@example([np.array([LARGEST]), np.array([-LARGEST, -LARGEST])])
@example([np.full(3, 0.1), np.full(7, 0.1)])
@example([np.zeros(0), np.array([np.nan])])
def test_merged_parts_are_the_whole(parts):
    merged, whole = merge([measure(part) for part in parts]), np.concatenate([*map(wide, parts)])
    assert_exact(merged.stats, whole)
    assert_counts(merged.histograms.by_value(), finite(whole))
    assert_counts(merged.histograms.by_magnitude(), np.abs(finite(whole)))


@given(PARTS)
@example([np.array([LARGEST]), np.array([-LARGEST, -LARGEST])])
@example([np.full(3, 0.1), np.full(7, 0.1)])
def test_merged_columns_are_the_whole(parts):
    stats = [measure(part).stats for part in parts]
    # The second tensor is absent from every part, and the last part has neither.
    columns = {
        name: np.array([[getattr(one, name), np.nan] for one in stats] + [[np.nan, np.nan]])
        for name in COLUMNS
    }
    merged = merge_columns(columns)
    found = Stats(**{name: float(merged[name][0]) for name in COLUMNS})
    assert_exact(found, np.concatenate([*map(wide, parts)]))
    assert all(np.isnan(column[1]) for column in merged.values())


def test_replicas_of_one_batch_keep_a_fine_histogram():
    parts = np.random.default_rng(0).normal(size=(8, 500))
    counts, _ = merge([measure(part) for part in parts]).histograms.by_value()
    assert len(counts) >= 20
    assert counts.max() < 0.15 * counts.sum()


def test_a_small_part_weighs_no_more_beside_a_sampled_one():
    generator = np.random.default_rng(0)
    large, small = generator.uniform(1, 2, 900_000), generator.uniform(4, 8, 50_000)
    merged = merge([measure(large), measure(small)])
    assert merged.stats.flags == Flag.SAMPLED
    for counts, edges in (merged.histograms.by_value(), merged.histograms.by_magnitude()):
        assert counts[edges[:-1] >= 3].sum() / counts.sum() == pytest.approx(50 / 950, abs=1e-3)


def test_a_unit_is_dead_only_if_it_is_in_every_part():
    first, second = np.array([[0, 0, 1.0]] * 1_000), np.array([[0, 1, 1.0]])
    merged = merge([measure(part, unit_axis=-1) for part in (first, second)])
    assert merged.units.active.tolist() == [0, 1, 255]
