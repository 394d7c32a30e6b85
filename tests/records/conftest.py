import importlib
import shutil
from unittest.mock import patch

import pytest

from tb_layerlens.records import measuring


@pytest.fixture(scope="module")
def compiled_kernel():
    if not shutil.which("cc"):
        pytest.importorskip("tb_layerlens.records._kernel", reason="there is no C compiler")
    return importlib.import_module("tb_layerlens.records.compiled_kernel")


@pytest.fixture(scope="module", params=["numpy", "compiled"])
def each_kernel(request):
    is_numpy = request.param == "numpy"
    kernel = None if is_numpy else request.getfixturevalue("compiled_kernel")
    with patch.object(measuring, "compiled", kernel):
        yield
