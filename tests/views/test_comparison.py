import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.reading.index import RunIndex
from tb_layerlens.views.comparison import compare_runs
from tb_layerlens.views.grid import heatmap
from tb_layerlens.views.matching import match
from tb_layerlens.views.timeline import Window
from tests.views.digits_runs import LAYERS, train


def view(path):
    return RunIndex(str(path / "layerlens")).view()


def outputs(path, widths, steps=(0,), scale=1.0):
    with ll.Writer(path) as writer:
        for step in steps:
            for name, width in widths.items():
                writer.add(name, "activation", scale * np.eye(2, width), step)
    return view(path)


@pytest.mark.parametrize(
    ("own", "other", "pairs"),
    [
        # The same name is another layer here.
        ({"dense": 4, "dense_1": 8}, {"dense_1": 4, "dense_2": 8}, ["dense_1", "dense_2"]),
        ({"dense": 4, "dense_1": 8}, {"dense_2": 4, "dense_3": 5}, ["dense_2", None]),
        ({"dense": 4, "dense_1": 8}, {"dense": 16, "dense_1": 32}, ["dense", "dense_1"]),
        ({"a_1/lstm#2:0": 4, "head": 4}, {"a_7/lstm_3#2:0": 4, "top": 4}, ["a_7/lstm_3#2:0", None]),
        ({"conv_1": 4, "conv_2": 4}, {"conv_2": 4}, [None, "conv_2"]),
    ],
)
def test_layers_match_by_name_or_by_position_and_shape(tmp_path, own, other, pairs):
    partners = match(outputs(tmp_path / "a", own), outputs(tmp_path / "b", other))
    assert [partners.get((name, "activation")) for name in own] == pairs


def test_the_ratio_is_there_only_where_both_runs_are(tmp_path):
    own = outputs(tmp_path / "a", {"both": 4, "here": 4}, steps=(0, 1, 2), scale=3)
    other = outputs(tmp_path / "b", {"there": 4, "both": 4}, steps=(0, 2, 4))
    answer = heatmap(own, "activation", "std", Window(8), 8, other)
    assert answer.head["names"] == ["both"]
    np.testing.assert_allclose(answer.arrays["low"].ravel(), [3, np.nan, 3])
    assert answer.arrays["marks"].ravel().tolist() == [1, 0, 1]
    summary = compare_runs(own, other)
    assert (summary["only_here"], summary["only_there"]) == (["here"], ["there"])


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({}, None),
        ({"rate": lambda step: 0.2 if step < 9 else 0.21}, (9, LAYERS[0], "update")),
        ({"nan_at": 6}, (6, LAYERS[1], "activation")),
    ],
)
def test_runs_part_where_the_difference_was_planted(tmp_path, change, place):
    train(tmp_path / "a", 12)
    train(tmp_path / "b", 12, layers=("encoder/dense_2", "encoder/dense_3", "head"), **change)
    parting = compare_runs(view(tmp_path / "a"), view(tmp_path / "b"))["parting"]
    assert (parting and (parting.step, parting.layer, parting.kind)) == place
