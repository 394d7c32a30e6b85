"""The code that PyTorch's compiler writes for an NVIDIA H100, without a GPU. Nothing is run.

It stores and splits in other ways than for a CPU. Use it in a process of its own, since it leaves
PyTorch believing in that GPU.
"""

import functools
import math
import re
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, graph, scheduler
from torch.fx.experimental.proxy_tensor import make_fx

from tb_layerlens.backends.torch import fusing, kernel

_GPU = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="H100", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65_536, max_threads_per_multi_processor=2_048,
    max_threads_per_block=1_024, total_memory=80 * 10**9,
)  # fmt: skip


class Program(NamedTuple):
    source: str
    launches: int
    temporary_bytes: int
    """All its buffers together, as if none were freed."""


class _Written(BaseException):
    pass


def program_for(tensor: Any, unit_axis: int | None = None, minus: Any = None) -> Program:
    """What the device kernel's totals become, for a tensor on the CPU in place of one there."""
    _pretend()
    runs = fusing._as_runs(
        fusing.Source(tensor, None, minus), unit_axis and unit_axis % tensor.ndim
    )
    compile = functools.partial(torch.compile, backend=_backend)
    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.object(fusing, "_PIECES_BEFORE_COMPILING", 0),
    ):
        try:
            kernel.summarize(tensor, unit_axis, None, minus)
        except _Written as written:
            (source,) = written.args
    call = source[source.index("def call(") :]
    symbols = re.search(r"assert_size_stride.*?, \(+(s[^)]*)\)", call)[1].split(", ")
    sizes = dict(zip(symbols, runs.tensor.shape, strict=True))
    buffers = re.findall(r"empty_strided_cuda\((\([^)]*\)), .*torch\.(\w+)\)", call)
    size = sum(math.prod(eval(one, sizes)) * getattr(torch, of).itemsize for one, of in buffers)
    return Program(source, call.count(".run("), size)


@functools.cache
def _pretend() -> None:
    def write(lowering: Any) -> None:
        raise _Written(lowering.codegen()[0].value)

    for owner in torch.cuda, CudaInterface, CudaInterface.Worker:
        owner.get_device_properties, owner.current_device = lambda *_: _H100, lambda: 0
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    CudaInterface.get_compute_capability = lambda *_: 90
    CudaInterface.is_bf16_supported = scheduler.has_triton = lambda **_: True
    torch.utils._triton.triton_hash_with_backend = lambda: ""
    torch._subclasses.fake_tensor.init_gpu_context = lambda _: None
    torch._C._ensureCUDADeviceGuardSet()
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    graph.GraphLowering.compile_to_module = write


def _backend(module: Any, inputs: Any, options: Any) -> None:
    with torch._inductor.config.patch(options):
        compile_fx.compile_fx(module, inputs, inner_compile=_lower_for_the_gpu)


def _lower_for_the_gpu(module: Any, inputs: Any, **how: Any) -> None:
    for node in module.graph.nodes:
        node.kwargs = {key: _GPU if key == "device" else one for key, one in node.kwargs.items()}
    module.recompile()
    with torch._guards.detect_fake_mode(inputs):
        moved = [
            one.new_empty_strided(one.shape, one.stride(), device=_GPU)
            if isinstance(one, torch.Tensor)
            else one
            for one in inputs
        ]
        module = make_fx(module)(*moved)
    compile_fx.compile_fx_inner(module, moved, **how)
