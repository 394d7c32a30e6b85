"""An extra brings all that a training needs. The development environment would hide a gap."""

import os
import sys

import pytest

from tests.e2e.test_install import REPOSITORY, call, python_of, python_with_dependencies

TRAIN = """
import importlib.util, sys, keras, numpy, tb_layerlens as ll
assert bool(importlib.util.find_spec("tensorflow")) == (keras.backend.backend() == "tensorflow")
layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="sum")
model = keras.Sequential([keras.Input((2,)), layer])
model.compile("sgd", "mse")
lens = ll.LayerLens(sys.argv[1], strict=True)
model.fit(numpy.float32([[1, 2]]), numpy.zeros(1), verbose=0, callbacks=[lens])
run = ll.read(sys.argv[1])
assert run.stats("sum", "activation", 0).mean == 3
assert run.stats("sum", "activation_gradient", 0).mean == 6
"""


# Not PyTorch's, whose default build takes gigabytes.
@pytest.mark.parametrize("extra", ["tensorflow", "jax"])
def test_an_extra_with_its_newest_releases(tmp_path, extra):
    python = python_of("3.13") or (sys.version_info >= (3, 11) and sys.executable)
    if not python:
        pytest.skip("JAX needs Python 3.11.")
    python = python_with_dependencies(python, tmp_path / "venv", "--extra", extra)
    env = os.environ | {"KERAS_BACKEND": extra}
    call(python, "-c", TRAIN, tmp_path / "logs", cwd=REPOSITORY, env=env)
