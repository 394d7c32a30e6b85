from pathlib import Path

import pytest

MODEL_FILES = Path(__file__).parents[3] / "shared" / "model-files"


@pytest.fixture
def model_files():
    if not MODEL_FILES.is_dir():
        pytest.skip("../shared/model-files is absent")
    return MODEL_FILES


@pytest.fixture
def find():
    """`find(box, "forward", "net")` follows labels down from a group."""

    def follow(box, *labels):
        for label in labels:
            known = [child.label for child in box.children]
            assert label in known
            box = box.children[known.index(label)]
        return box

    return follow
