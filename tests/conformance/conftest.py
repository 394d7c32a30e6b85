"""What is true of Keras on every back end: `KERAS_BACKEND=jax pytest tests/conformance`.

On JAX and PyTorch the tests run as if TensorFlow were not installed.
"""

import os
import sys
import traceback
from importlib.machinery import ModuleSpec

import pytest

from tb_layerlens.capture.device import placement


class WithoutTensorFlow:
    """An import hook. Keras may try the import and do without; we must not even try."""

    def __init__(self):
        self.our_tries = []

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self) if name in ("tensorflow", "tf_keras") else None

    def create_module(self, spec):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        importer = next((one for one in modules if one.startswith(("keras", "tb_layerlens"))), "")
        if importer.startswith("tb_layerlens"):
            self.our_tries.append(importer)
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)

    exec_module = create_module


FINDER = WithoutTensorFlow()
if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.meta_path.insert(0, FINDER)
    # PyTorch's threads spin while they wait, which takes minutes beside a second test process.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once(tmp_path_factory):
    """Most of JAX's time goes to compiling, and many tests train the same model."""
    if os.environ["KERAS_BACKEND"] == "jax":
        from jax import config
        from jax.experimental.compilation_cache import compilation_cache

        config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("compiled")))
        compilation_cache.reset_cache()


@pytest.fixture
def force(monkeypatch):
    """Once it is called, the CPU stands in for a device."""
    return lambda: monkeypatch.setenv(placement.FORCE, "1")


@pytest.fixture(autouse=True)
def we_import_no_other_framework():
    yield
    tries, FINDER.our_tries = FINDER.our_tries, []
    assert not tries
