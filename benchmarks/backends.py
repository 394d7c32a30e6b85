"""The cost of a logged and an unlogged step of Keras on JAX and on PyTorch."""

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


def measure(workload: Callable[[], Any]) -> dict[str, list[float]]:
    """Seconds a step. The sides take turns at whole fits, since JAX runs ahead of Python."""
    import keras
    import numpy as np

    import tb_layerlens as ll

    def compiled() -> Any:
        model, x = workload()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(1e-6), loss)
        return model, np.concatenate([x] * STEPS), len(x)

    models, seconds = {side: compiled() for side in SIDES}, {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as logs:
        for _ in range(1 + ROUNDS):
            for side, every in SIDES.items():
                (model, x, batch), clock = models[side], []

                def note(*_: Any, clock: list[float] = clock, **__: Any) -> None:
                    clock.append(time.perf_counter())

                callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)]
                if every:
                    options = {"every": every, "max_snapshot_bytes": 0, "strict": True}
                    callbacks.append(ll.LayerLens(f"{logs}/{side}", **options))
                y = np.arange(len(x)) % 10
                model.fit(x, y, batch, shuffle=False, verbose=0, callbacks=callbacks)
                seconds[side].append((clock[1] - clock[0]) / STEPS)
    return {side: own[1:] for side, own in seconds.items()}


def cells(seconds: dict[str, list[float]]) -> list[str]:
    """The plain step's time, and the others' ratios to it with their range."""
    found = [f"{statistics.median(seconds['plain']) * 1e3:.0f} ms"]
    for side in ("logged", "unlogged"):
        ratios = [a / b for a, b in zip(seconds[side], seconds["plain"], strict=True)]
        found.append(with_range(ratios))
    return found


def main() -> None:
    print("| Back end | Model | Plain step | Logged step | Unlogged step |\n" + "|---" * 5 + "|")
    for backend in BACKENDS:
        for name in MODELS:
            command = [sys.executable, "-m", "benchmarks.backends", name]
            environment = os.environ | {"KERAS_BACKEND": backend}
            output = subprocess.run(
                command, env=environment, capture_output=True, text=True, check=True
            )
            seconds = json.loads(output.stdout.splitlines()[-1])
            print(f"| {backend} | {name} | {' | '.join(cells(seconds))} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        from benchmarks import training_models

        print(json.dumps(measure(training_models.MODELS[sys.argv[1]])))
    else:
        with steal_reported():
            main()
