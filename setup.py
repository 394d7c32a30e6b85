"""The compiled statistics kernel. All other metadata is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# No fused multiply-add, so that every processor rounds alike; no traps, so that loops vectorise.
GCC_FLAGS = ["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]

kernel = Extension(
    "tb_layerlens.records._kernel",
    sorted(glob("tb_layerlens/records/kernel/*.c")),
    depends=["tb_layerlens/records/kernel/kernel.h"],
    extra_compile_args=[] if sys.platform == "win32" else GCC_FLAGS,
    optional=True,  # Without a compiler, NumPy does the same work more slowly.
)
setup(ext_modules=[kernel])
