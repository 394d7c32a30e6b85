"""Has Triton compile the kernel for a T4 and an H100, which takes no GPU."""

import functools
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tb_layerlens.backends.torch import tiling


def compile_for(capability):
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    tiling._plan.cache_clear()
    x = torch.empty(16, 32, 20, 20)
    cases = (x, None, None), (x.half(), None, x.half()), (x.half(), 1, None), (x, -1, None)
    for tensor, unit_axis, minus in cases:
        plan = tiling._plan(x.shape, x.stride(), unit_axis, None, x.device)
        tiling._launch(tensor, minus, None, plan)
    tiling._launch(x, None, x[..., 0] > 0, tiling._plan(x.shape, x.stride(), -1, 3, x.device))


if __name__ == "__main__":
    triton.JITFunction.__getitem__ = lambda own, grid: functools.partial(own.warmup, grid=grid)
    triton.compiler.CompiledKernel.__getitem__ = lambda *_: None
    for capability in (75, 90):
        compile_for(capability)
