"""PyTorch on a device other than the CPU: `KERAS_BACKEND=torch pytest tests/second_device`.

They need a process of their own, since the device cannot be taken out of PyTorch again.
"""

import os

import pytest

collect_ignore_glob = [] if os.environ["KERAS_BACKEND"] == "torch" else ["*.py"]


@pytest.fixture
def crossings():
    import torch

    from tests.second_device import device

    torch.set_num_threads(1)
    device.crossings.clear()
    return device.crossings
