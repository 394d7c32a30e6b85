"""The ways of spreading a training over devices under which our numbers would be wrong."""

import traceback
from typing import Any

from tb_layerlens.backends.torch import private

_CALLERS = {
    "deepspeed.runtime": "DeepSpeed takes over the gradients and the updates",
    "torch.distributed.pipelining": "in a pipeline only the last stage has the loss",
}
_TENSOR_PARALLEL = "with tensor parallelism each worker has only a part of each example"


def why_unfollowed(module: Any) -> str | None:
    """Call it within a call of the module."""
    callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    names = type(module).__module__, *callers
    why = next((why for x, why in _CALLERS.items() if any(n.startswith(x) for n in names)), None)
    if not why and private.workers() > 1 and private.is_tensor_parallel(module):
        why = _TENSOR_PARALLEL
    return why and f"{why}, so nothing is logged. DDP and FSDP2 are followed"
