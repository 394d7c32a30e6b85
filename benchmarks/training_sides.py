"""The measurements of the training benchmark. Each side runs in a fresh process and prints JSON."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

import tb_layerlens as ll
from benchmarks.training_models import MODELS
from tb_layerlens.capture import nan_watch

PAIRS = {"MLP": 200, "CNN": 30, "Transformer": 12, "ResNet50": 6}


class Clock(keras.callbacks.Callback):
    """Times each step. With `alternates`, the lens sees only every other one."""

    def __init__(self, lens: Any = None, alternates: bool = False) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.megabytes: list[float] = []
        self._lens, self._alternates = lens, alternates

    def on_train_begin(self, logs: Any = None) -> None:
        if self._lens:
            self._lens.set_model(self.model)
            self._lens.on_train_begin()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._is_seen = self._lens and not (self._alternates and batch % 2)
        self._began = time.perf_counter()
        if self._is_seen:
            self._lens.on_train_batch_begin(batch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_seen and self._alternates:
            self._lens._fitting.flush()  # So that the writing thread's work is counted too.
        self.seconds.append(time.perf_counter() - self._began)
        if batch % 1_000 == 999:
            self.megabytes.append(psutil.Process().memory_info().rss / 1e6)

    def on_train_end(self, logs: Any = None) -> None:
        if self._lens:
            self._lens._fitting.end(has_failed=True)  # Without the summary of findings.


class Bench:
    def __init__(self, name: str, folder: Path) -> None:
        keras.utils.set_random_seed(0)
        self.name, self.folder = name, folder
        self.model, self.x = MODELS[name]()
        self.y = np.arange(len(self.x)) % 10
        self.loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # A rate so small that the one batch is not learnt, and gradients keep their size.
        self.model.compile(keras.optimizers.Adam(1e-6), self.loss, jit_compile=False)

    def fit(self, steps: int, clock: Clock) -> Clock:
        data = tf.data.Dataset.from_tensors((self.x, self.y)).repeat(steps)
        self.model.fit(data, shuffle=False, verbose=0, callbacks=[clock])
        return clock

    def lens(self, run: str, **options: Any) -> Any:
        return ll.LayerLens(self.folder / run, strict=True, **options)

    def ratios(self, run: str, **options: Any) -> list[float]:
        lens = self.lens(run, max_snapshot_bytes=0, initial_step=0, **options)
        seconds = self.fit(2 * PAIRS[self.name] + 4, Clock(lens, alternates=True)).seconds[4:]
        return [ours / plain for ours, plain in zip(seconds[::2], seconds[1::2], strict=True)]


def peak_megabytes() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1e-6 if sys.platform == "darwin" else 1.024e-3
    )


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def quartiles(values: Sequence[float]) -> list[float]:
    return statistics.quantiles(values, n=4)


def with_layerlens(bench: Bench) -> dict[str, Any]:
    first = bench.fit(6, Clock(bench.lens("first", trace_nan=False))).seconds[0]
    found = {"first": first, "peak": peak_megabytes()}
    found["logged"] = quartiles(bench.ratios("logged", every=1))
    found["unlogged"] = quartiles(bench.ratios("unlogged", every=10**6))
    usual, nan_watch.CHECK_EVERY = nan_watch.CHECK_EVERY, 1
    found["checked"] = quartiles(bench.ratios("checked", every=10**6))
    nan_watch.CHECK_EVERY = found["check_every"] = usual

    run = ll.read(bench.folder / "logged")
    kinds = ("activation", "activation_gradient", "weight", "weight_gradient", "update")
    entries = sum(len(run.names(kind)) for kind in kinds) * len(run.steps)
    size = sum(
        len(event.SerializeToString()) + 16
        for file in (bench.folder / "logged").rglob("events.*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        if any(v.tag.endswith(("scalars", "histograms", "units")) for v in event.summary.value)
    )
    return found | {"bytes": size / entries}


def long_run(bench: Bench) -> dict[str, Any]:
    return {"megabytes": bench.fit(10_000, Clock(bench.lens("long"))).megabytes}


def without(bench: Bench) -> dict[str, Any]:
    seconds = bench.fit(6 if bench.name == "ResNet50" else 20, Clock()).seconds
    found = {"first": seconds[0], "peak": peak_megabytes()}
    found["step"] = step = statistics.median(seconds[2:])
    model = bench.model

    board = keras.callbacks.TensorBoard(bench.folder / "keras", histogram_freq=1)
    board.set_model(model)
    board.on_train_begin()
    found["keras"] = timed(lambda: board.on_epoch_end(0, {})) / step

    def weights_alone() -> None:
        with ll.Writer(bench.folder / "weights", max_snapshot_bytes=0) as writer:
            for weight in model.weights:
                writer.add(weight.path, "weight", weight.value.numpy(), 0)

    found["weights"] = statistics.median(timed(weights_alone) for _ in range(3)) / step

    inner = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    every_output = keras.Model(model.inputs[0], [layer.output for layer in inner])

    @tf.function
    def second_pass() -> list[Any]:
        with tf.GradientTape() as tape:
            outputs = every_output(bench.x, training=True)
            loss = bench.loss(bench.y, outputs[-1])
        gradients = tape.gradient(loss, [*outputs, *model.trainable_weights])
        return [*outputs, *map(tf.convert_to_tensor, gradients), *(w.value for w in model.weights)]

    def by_hand() -> None:
        with tf.summary.create_file_writer(str(bench.folder / "hand")).as_default(0):
            for index, tensor in enumerate(second_pass()):
                tf.summary.histogram(str(index), tensor)
            tf.summary.flush()

    arrays = [*map(np.asarray, second_pass()), *model.get_weights()]  # Weights again, for updates.
    found["hand"] = 1 + timed(by_hand) / step
    found["floor"] = 1 + min(timed(lambda: [one.max() for one in arrays]) for _ in range(3)) / step

    if bench.name != "ResNet50":  # Instrumenting its graph takes many minutes.
        tf.debugging.experimental.enable_dump_debug_info(str(bench.folder / "debug"), "FULL_HEALTH")
        model.make_train_function(force=True)
        found["debugger"] = statistics.median(bench.fit(6, Clock()).seconds[2:]) / step
        tf.debugging.experimental.disable_dump_debug_info()
    return found


if __name__ == "__main__":
    side = {"with": with_layerlens, "without": without, "long": long_run}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(side(Bench(sys.argv[2], Path(scratch)))))
