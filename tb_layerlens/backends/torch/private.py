"""Every use of PyTorch's private parts."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from tb_layerlens.backends.hooks import Target

Loss: Any = torch.nn.modules.loss._Loss
BatchNorm: Any = torch.nn.modules.batchnorm._BatchNorm
InstanceNorm: Any = torch.nn.modules.instancenorm._InstanceNorm
Convolution: Any = torch.nn.modules.conv._ConvNd
Dropout: Any = torch.nn.modules.dropout._DropoutNd

without_modes: Any = torch._C.DisableTorchFunction
"""A scope in which no function mode hears of ops, ours or the user's."""
with_modes: Any = torch._C._EnableTorchFunction
compiler_callback: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Gives None, except within a call of a compiled function."""
CLIPPING_TARGET: Target = ("clip_norm", torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
ENGINE_TARGET: Target = ("run_backward", torch.autograd, "_engine_run_backward")

_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OffloadWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}


def children(module: Any) -> Mapping[str, Any]:
    """This and the next two are live: they show later changes, and hold None for an empty place."""
    return module._modules  # type: ignore[no-any-return]


def parameters(module: Any) -> Mapping[str, Any]:
    return module._parameters  # type: ignore[no-any-return]


def buffers(module: Any) -> Mapping[str, Any]:
    return module._buffers  # type: ignore[no-any-return]


def hooks_after_gradient(weight: Any) -> dict[int, Any] | None:
    return weight._post_accumulate_grad_hooks  # type: ignore[no-any-return]


def is_saved(module: Any, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def wrapped_by(module: Any) -> Any:
    """None unless it is one of PyTorch's wrappers, which add nothing to a name."""
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPED and base.__module__.startswith("torch."):
            return getattr(module, _WRAPPED[base.__name__])
    return None


def is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None or type(module).__name__ == "OptimizedModule"


def has_compiled() -> bool:
    """Whether this process has, at all."""
    from torch._dynamo.convert_frame import input_codes

    return bool(input_codes.seen)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Compiled code may still trace through it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def is_transformed() -> bool:
    """Within `vmap`, an export or the capture of a CUDA graph, where no value may be read."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or is_capturing()
    )


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def frame_of_step() -> Any:
    """Within an optimizer's hook, the frame that calls both hooks and the step between them."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame


def is_running(frame: Any) -> bool:
    """A step that raised calls no hook, so only this tells an inner step from the next one."""
    around: Any = sys._getframe(1) if frame else None
    while around and around is not frame:
        around = around.f_back
    return around is not None


def is_tensor_parallel(module: Any) -> bool:
    return any(vars(one).get("_distribute_module_applied") for one in module.modules())


def saved_target(node: Any) -> Any:
    """Of a loss function's node in autograd's graph. Unpacking it could run a checkpoint again."""
    saved: Any = getattr(node, "_raw_saved_target", None)
    is_plain = getattr(saved, "unpack_hook", True) is None  # PyTorch 2.8 does not tell.
    return saved.data if is_plain else None


def worker() -> int:
    return int(torch.distributed.get_rank()) if workers() > 1 else 0


def workers() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if is_distributed else 1


def is_in_autograd_function() -> bool:
    """As in a re-entrant checkpoint. Unlike `no_grad`, that turns off forward gradients too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_storage(tensor: Any) -> bool:
    """One within `vmap` has none."""
    return bool(torch._C._has_storage(tensor))


def with_memory(tensor: Any) -> Any:
    """Autograd has zeros without any, as from `sgn`, which not every op takes."""
    return tensor.new_zeros(()).expand(tensor.shape) if tensor._is_zerotensor() else tensor


def base_of(tensor: Any) -> Any:
    """None unless it is a view."""
    return tensor._base


def version_of(tensor: Any) -> int:
    """It counts the changes in place."""
    return int(tensor._version)


def is_sharded(tensor: Any) -> bool:
    placements = getattr(tensor, "placements", ())
    return is_flat_shard(tensor) or any(not one.is_replicate() for one in placements)


def is_flat_shard(tensor: Any) -> bool:
    """The first FSDP joins weights into one vector, and leaves each worker a stretch of that."""
    return getattr(tensor, "_fsdp_flattened", False) and workers() > 1


def local_part(tensor: Any) -> Any:
    """Of a distributed tensor, what this worker holds."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_first_copy(tensor: Any) -> bool:
    """Whether no lower worker holds the same values."""
    if not hasattr(tensor, "placements"):
        return bool(torch.distributed.get_rank() == 0)
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and place for placement, place in places)


def scale_of(scaler: Any) -> Any:
    """As a tensor, without waiting for the device."""
    return scaler._get_scale_async()


def initial_scale(scaler: Any) -> float:
    return float(scaler._init_scale)


def insert_mode(mode: TorchFunctionMode) -> None:
    """Below the user's modes, whose scopes then still end by taking off their own."""
    above = _pop_modes(lambda top: not isinstance(top, DeviceContext))
    for one in (mode, *above):
        torch.overrides._push_mode(one)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """False if it is not on this thread's stack, as while it handles an op."""
    above = _pop_modes(lambda _: True)
    for one in above:
        if one is not mode:
            torch.overrides._push_mode(one)
    return mode in above


def _pop_modes(is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The lowest first."""
    found: list[Any] = []
    while (top := torch.overrides._get_current_function_mode()) and is_wanted(top):
        found.insert(0, torch.overrides._pop_mode())
    return found


def is_forced_eager() -> bool:
    from torch._dynamo import eval_frame

    return bool(eval_frame._stance.stance == "force_eager")
