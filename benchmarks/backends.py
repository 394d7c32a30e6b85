"""The cost of Keras' steps on JAX and on PyTorch, and of several steps in one execution."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.machine import steal_reported
from benchmarks.pairs import with_range

BACKENDS, MODELS = ("jax", "torch"), ("CNN", "Transformer")
ROUNDS, STEPS = 11, 12
SIDES = {"plain": None, "logged": 1, "unlogged": 10**6}
AT_ONCE = 64


def measure(workload: Callable[[], Any], at_once: int) -> dict[str, list[float]]:
    """Seconds a step. The sides take turns at whole fits, since JAX runs ahead of Python."""
    import keras
    import numpy as np

    import tb_layerlens as ll

    def compiled() -> Any:
        model, x = workload()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(1e-6), loss, steps_per_execution=at_once)
        return model, np.concatenate([x] * steps), len(x)

    steps = STEPS * at_once
    sides = {side: every for side, every in SIDES.items() if at_once == 1 or side != "logged"}
    models, seconds = {side: compiled() for side in sides}, {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as logs:
        for _ in range(1 + ROUNDS):
            for side, every in sides.items():
                (model, x, batch), clock = models[side], []

                def note(*_: Any, clock: list[float] = clock, **__: Any) -> None:
                    clock.append(time.perf_counter())

                callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)]
                if every:
                    options = {"every": every, "max_snapshot_bytes": 0, "strict": True}
                    callbacks.append(ll.LayerLens(f"{logs}/{side}", **options))
                y = np.arange(len(x)) % 10
                model.fit(x, y, batch, shuffle=False, verbose=0, callbacks=callbacks)
                seconds[side].append((clock[1] - clock[0]) / steps)
    return {side: own[1:] for side, own in seconds.items()}


def cells(seconds: dict[str, list[float]]) -> list[str]:
    """The plain step's time, and the others' ratios to it with their range."""
    plain, *others = seconds.values()
    ratios = ([a / b for a, b in zip(own, plain, strict=True)] for own in others)
    return [f"{statistics.median(plain) * 1e3:.3g} ms", *map(with_range, ratios)]


def print_row(backend: str, name: str, at_once: int = 1) -> None:
    command = [sys.executable, "-m", "benchmarks.backends", name, str(at_once)]
    environment = os.environ | {"KERAS_BACKEND": backend}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    seconds = json.loads(output.stdout.splitlines()[-1])
    print(f"| {backend} | {name} | {' | '.join(cells(seconds))} |", flush=True)


def main() -> None:
    print("| Back end | Model | Plain step | Logged step | Unlogged step |\n" + "|---" * 5 + "|")
    for backend in BACKENDS:
        for name in MODELS:
            print_row(backend, name)
    print(f"\n| Back end | Model, {AT_ONCE} steps at once | Plain step | Unlogged step |")
    print("|---" * 4 + "|")
    for backend in ("jax", "tensorflow"):
        print_row(backend, "MLP", AT_ONCE)


if __name__ == "__main__":
    if sys.argv[1:]:
        from benchmarks import training_models

        print(json.dumps(measure(training_models.MODELS[sys.argv[1]], int(sys.argv[2]))))
    else:
        with steal_reported():
            main()
