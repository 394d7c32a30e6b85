import pytest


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
