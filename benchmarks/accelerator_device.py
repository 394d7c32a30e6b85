"""The device of each framework: whether there is a GPU, and the peak of its memory."""

import gc
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

from tb_layerlens.capture.device import placement

_MARK = "a new stretch"


def use_gpu_or_stand_in(framework: str) -> bool:
    """Whether there is a GPU. If not, the CPU takes the device's path from here on."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default one keeps no statistics.
    module = importlib.import_module(framework)
    if framework == "tensorflow":
        has_gpu = bool(module.config.list_logical_devices("GPU"))
    elif framework == "jax":
        has_gpu = module.default_backend() != "cpu"
    else:
        has_gpu = module.cuda.is_available()
    if not has_gpu:
        os.environ[placement.FORCE] = "1"
    return has_gpu


class Peak:
    """A scope, after which `bytes` is the most that its tensors took since the last `reset`.

    JAX tells nothing on a CPU, and on a GPU it cannot reset.
    """

    def __init__(self, framework: str) -> None:
        self._framework, self._module = framework, importlib.import_module(framework)
        self._profile: Any = None
        self.bytes = 0

    def __enter__(self) -> "Peak":
        gc.collect()
        self._before = self._used_and_peak()[0]
        if self._framework == "torch" and not self._module.cuda.is_available():
            self._profile = self._module.profiler.profile(profile_memory=True)
            self._profile.__enter__()
        return self

    def reset(self) -> None:
        if self._profile:
            with self._module.profiler.record_function(_MARK):
                pass
        elif self._framework == "torch":
            self._module.cuda.reset_peak_memory_stats()
        elif self._framework == "tensorflow":
            self._module.config.experimental.reset_memory_stats(self._tensorflow_device())

    def __exit__(self, *error: Any) -> None:
        if self._profile:
            self._profile.__exit__(*error)
            self.bytes = _peak_of(self._profile.profiler.kineto_results.events())
        else:
            self.bytes = self._used_and_peak()[1] - self._before

    def _used_and_peak(self) -> tuple[int, int]:
        module = self._module
        if self._framework == "torch":
            return module.cuda.memory_allocated(), module.cuda.max_memory_allocated()
        if self._framework == "tensorflow":
            info = module.config.experimental.get_memory_info(self._tensorflow_device())
            return info["current"], info["peak"]
        stats = module.devices()[0].memory_stats() or {}
        return stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0)

    def _tensorflow_device(self) -> str:
        return "GPU:0" if self._module.config.list_logical_devices("GPU") else "CPU:0"


def torch_operations() -> Any:
    """A scope whose `count` is of PyTorch's operations but for views. A GPU launches each."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.count += not op.is_view
            return op(*args, **(kwargs or {}))

    return Counting()


class TensorFlowOperations:
    """A scope whose `count` is of the ops that TensorFlow profiles, and XLA's kernels on a CPU."""

    def __enter__(self) -> None:
        import tensorflow as tf

        self._folder, self._profiler = tempfile.TemporaryDirectory(), tf.profiler.experimental
        self._profiler.start(self._folder.name, self._profiler.ProfilerOptions(host_tracer_level=3))

    def __exit__(self, *_: object) -> None:
        from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

        self._profiler.stop()
        with self._folder as folder:
            (path,) = Path(folder).rglob("*.xplane.pb")
            planes = XSpace.FromString(path.read_bytes()).planes
        (host,) = (one for one in planes if one.name == "/host:CPU")
        events = (host.event_metadata[x.metadata_id] for line in host.lines for x in line.events)
        self.count = sum(bool(one.display_name) or one.name.startswith("end: ") for one in events)


def _peak_of(events: Any) -> int:
    """PyTorch keeps no statistics on a CPU. These count the tensors made while it profiled."""
    used = peak = 0
    for event in sorted(events, key=lambda one: one.start_ns()):
        used += event.nbytes() if event.name() == "[memory]" else 0
        peak = used if event.name() == _MARK else max(peak, used)
    return peak
