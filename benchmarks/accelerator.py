"""What the device's path costs: memory, compile time, operations and transfers.

    python -m benchmarks.accelerator [--frameworks jax torch] [--models MLP ResNet50] [--batch N]

It uses a GPU if there is one, and else forces the path on the CPU. Each framework runs in a process
of its own, and one that is not installed is left out. `--models` alone leaves only the kernel.
Steps are timed only on a GPU, since a CPU's times say nothing about one. There it also times
PyTorch loops under `ll.attach`.

With `--h100`, JAX's kernel and steps are compiled for that GPU, and not run.
"""

import argparse
import importlib.util
import os
import subprocess
import sys

from benchmarks import h100

FRAMEWORKS = ("jax", "torch", "tensorflow")
MODELS = ("MLP", "Transformer", "ResNet50")
LOOPS = (("ResNet50", "64"), ("ResNet50", "256"), ("GPT-2", "8"))
"""Models and batches for `ll.attach`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--no-kernel", action="store_true")
    parser.add_argument("--no-steps", action="store_true", help="compile the models, and run none")
    parser.add_argument("--times", action="store_true", help="time the steps even on a CPU")
    parser.add_argument("--h100", action="store_true", help="only compile, which takes no GPU")
    given = parser.parse_args()
    frameworks = list(filter(importlib.util.find_spec, given.frameworks))
    if given.h100:
        kernel = [] if given.no_kernel else [["benchmarks.accelerator_kernel", "--h100"]]
        steps = [
            ["benchmarks.accelerator_xla", x, str(given.batch), "--h100"] for x in given.models
        ]
        if "jax" in frameworks:
            run_each([*kernel, *steps], h100.environment())
        return
    for framework in frameworks:
        env = os.environ | {"KERAS_BACKEND": framework, "TF_CPP_MIN_LOG_LEVEL": "2"}
        runs = [] if given.no_kernel else [["benchmarks.accelerator_kernel"]]
        for name in given.models:
            size = [name, str(given.batch)]
            runs += [["benchmarks.accelerator_xla", *size]] * (framework == "jax")
            step = ["benchmarks.accelerator_step", *size, *["--times"] * given.times]
            runs += [] if given.no_steps else [step]
        if framework == "torch" and given.models and not given.no_steps:
            runs += [["benchmarks.accelerator_loop", *loop] for loop in LOOPS]
        run_each(runs, env)


def run_each(runs: list[list[str]], env: dict[str, str]) -> None:
    for arguments in runs:
        subprocess.run([sys.executable, "-m", *arguments], env=env, check=True)


if __name__ == "__main__":
    main()
