"""Python's garbage collector rests while a step is measured, and is left as the user had it."""

import gc

import pytest

import tb_layerlens as ll
from tb_layerlens.capture.measuring import StepValues
from tests.core.trainings import network, train


@pytest.mark.parametrize("is_enabled", [True, False])
def test_it_is_left_as_it_was_even_after_a_failure(tmp_path, monkeypatch, is_enabled):
    def record(*arguments):
        seen.append(gc.isenabled())
        if len(seen) == 3:
            raise OSError("planted")
        return original(*arguments)

    seen, original = [], StepValues.record
    monkeypatch.setattr(StepValues, "record", record)
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.warns(ll.LayerLensWarning, match="planted"):
            train(network(), tmp_path, 3)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
    assert seen == [False] * 3
