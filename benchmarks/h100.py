"""XLA's compiler for an NVIDIA H100, on Linux with or without a GPU. It compiles, and runs nothing.

It fuses, schedules and fails in other ways than the CPU's, which a CPU standing in cannot show.
"""

import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

IS_AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"
_DESCRIPTION = """
platform_name: "CUDA"  device_description_str: "H100"
runtime_version { major: 13 minor: 0 }  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_block_limit: 65536  threads_per_block_limit: 1024  threads_per_warp: 32
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}"""
OPTIONS = {"xla_gpu_autotune_level": 0}
"""Tuning would time kernels on the GPU."""


def installed_apart(name: str, *packages: str) -> Path:
    """A folder within the environment, from which nothing is imported unless it is asked for."""
    folder = Path(sys.prefix, name)
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*install, folder, *packages], check=True)
    return folder


def environment() -> dict[str, str]:
    """For a process that is to use this module. The first call installs the compiler, 650 MB.

    It gets a folder of its own, or every use of JAX would look for a GPU.
    """
    version = importlib.metadata.version("jaxlib")
    wanted = [f"jax-cuda13-{part}=={version}" for part in ("pjrt", "plugin")]
    wanted += ["nvidia-cuda-nvcc==13.0.*", "nvidia-nvvm==13.0.*"]
    folder = installed_apart(f"xla-for-cuda13-{version}", *wanted)
    return os.environ | {
        "PYTHONPATH": str(folder),
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={folder}/nvidia/cu13",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }


@functools.cache
def devices(count: int = 1) -> list[Any]:
    from jax.experimental.topologies import get_topology_desc

    return get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology=f"1x1x{count}"
    ).devices


def compiled(jitted: Any, *arguments: Any, sharding: Any = None) -> Any:
    """Of the arguments only the shapes and types count."""
    import jax

    sharding = sharding or jax.sharding.SingleDeviceSharding(devices()[0])
    shapes = jax.tree.map(
        lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=sharding), arguments
    )
    return jitted.lower(*shapes).compile(OPTIONS)
