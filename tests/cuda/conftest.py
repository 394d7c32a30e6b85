"""PyTorch on CUDA, in a process of its own: `KERAS_BACKEND=torch pytest tests/cuda`.

Without a GPU, Triton's interpreter runs the kernel on the CPU, and what needs a GPU is skipped.
"""

import importlib.util
import os
import sys

import pytest

from benchmarks import h100
from tb_layerlens.capture.device import placement

CAN_RUN = os.environ["KERAS_BACKEND"] == "torch" and sys.platform == "linux"
collect_ignore_glob = [] if CAN_RUN else ["*.py"]
TRITON = "3.7.1"
"""What the CUDA build of the tested PyTorch comes with."""

if CAN_RUN:
    import torch

    if not torch.cuda.is_available():  # Collecting the tests imports Triton, if it is there.
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def with_triton():
    from tb_layerlens.backends.torch import tiling

    with pytest.MonkeyPatch.context() as patch:
        if not importlib.util.find_spec("triton"):
            patch.syspath_prepend(h100.installed_apart(f"triton-{TRITON}", f"triton=={TRITON}"))
        if not torch.cuda.is_available():
            patch.setenv(placement.FORCE, "1")
            patch.setattr(tiling, "_is_interpreted", True)
        yield


@pytest.fixture(autouse=True)
def tiled(monkeypatch):
    """The shapes of the tensors that took the short way. No error may end that unseen."""
    from tb_layerlens.backends.torch import tiling

    def noted(tensor, *arguments):
        try:
            summary = launch(tensor, *arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            errors.append(error)
            raise
        shapes.append(tuple(tensor.shape))
        return summary

    shapes, errors, launch = [], [], tiling._launch
    monkeypatch.setattr(tiling, "_launch", noted)
    monkeypatch.setattr(tiling, "_has_failed", False)
    torch.manual_seed(0)
    yield shapes
    if errors:
        raise errors[0]
