"""A logged step on the device's path beside a plain one, in the framework of KERAS_BACKEND."""

import contextlib
import functools
import importlib
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers

import tb_layerlens as ll
from benchmarks.accelerator_device import (
    Peak,
    TensorFlowOperations,
    torch_operations,
    use_gpu_or_stand_in,
)
from benchmarks.accelerator_turns import Turns
from tb_layerlens.backends.keras.fitting import Fitting
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session

FRAMEWORK = keras.backend.backend()
STEPS = 4
_BACKEND = f"tb_layerlens.backends.{FRAMEWORK}"
CLASSES = {"tensorflow": "TensorFlowArrays", "jax": "JaxArrays", "torch": "TorchArrays"}


def mlp() -> Any:
    stack = [layers.Dense(512, "relu") for _ in range(10)]
    return keras.Sequential([keras.Input((512,)), *stack, layers.Dense(10)])


def transformer() -> Any:
    tokens = keras.Input((128,), dtype="int32")
    h = layers.Embedding(1_000, 256)(tokens)
    for _ in range(12):
        h = layers.LayerNormalization()(layers.Add()([h, layers.MultiHeadAttention(4, 64)(h, h)]))
        wide = layers.Dense(256)(layers.Dense(1_024, "relu")(h))
        h = layers.LayerNormalization()(layers.Add()([h, wide]))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(h)))


def resnet50() -> Any:
    return keras.applications.ResNet50(weights=None, classes=10, classifier_activation=None)


MODELS = {"MLP": mlp, "Transformer": transformer, "ResNet50": resnet50}


class Meter(keras.callbacks.Callback):
    """For each step its processor time, and the sizes of what LayerLens brought to the host."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = Peak(FRAMEWORK)
        """Of the last step."""
        counters = {"torch": torch_operations, "tensorflow": TensorFlowOperations}
        self.operations = counters[FRAMEWORK]() if FRAMEWORK in counters else None
        """Of the step before it."""
        self.processor: list[float] = []
        self.transfers: list[list[int]] = [[]]
        self.finishing: list[float] = []
        """The seconds from each step's last transfer to its end, in which a device is idle."""
        self._arrived = math.nan

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == STEPS - 1:
            self.peak.reset()
        if batch == STEPS - 2 and self.operations:
            self.operations.__enter__()
        self.transfers.append([])
        self._began = time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])
        if batch == STEPS - 2 and self.operations:
            self.operations.__exit__(None, None, None)
        self.processor.append(time.process_time() - self._began)
        self.last = list(self.transfers[-1])

    @property
    def compiling(self) -> float:
        """What the first two steps took beyond a later one: tracing and compiling."""
        return sum(self.processor[:2]) - 2 * self.processor[-1]

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        module = importlib.import_module(f"{_BACKEND}.arrays")
        arrays = getattr(module, CLASSES[FRAMEWORK])
        to_numpy, end_step = arrays.to_numpy, Session.end_step

        def counted(own: Any, tensor: Any) -> Any:
            array = to_numpy(own, tensor)
            if not isinstance(tensor, np.ndarray):
                self.transfers[-1].append(array.nbytes)
                self._arrived = time.perf_counter()
            return array

        def timed(session: Session, *arguments: Any) -> None:
            end_step(session, *arguments)
            self.finishing.append(time.perf_counter() - self._arrived)
            session.flush()  # On a CPU, a snapshot that is still to be written would count.

        with (
            mock.patch.object(arrays, "to_numpy", counted),
            mock.patch.object(Session, "end_step", timed),
            mock.patch.object(Recorder, "weights_now", lambda _: {}),  # The final ones would too.
        ):
            yield


def workload(name: str, batch: int) -> tuple[Any, np.ndarray]:
    model, random = MODELS[name](), np.random.default_rng(0)
    shape = (batch, *model.input_shape[1:])
    x = random.integers(0, 1_000, shape) if name == "Transformer" else random.random(shape, "f")
    return model, x


def train(name: str, batch: int, *callbacks: Any, steps: int = STEPS, **compile: Any) -> Meter:
    keras.backend.clear_session()
    meter = Meter()
    with meter.counting(), meter.peak:
        model, x = workload(name, batch)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, **compile)
        x, y = np.concatenate([x] * steps), np.arange(batch * steps) % 10
        model.fit(x, y, batch, verbose=0, callbacks=[*callbacks, meter])
    return meter


def timed(name: str, batch: int, **compile: Any) -> Turns:
    """The batch is on the device already, so that no copying hides our cost."""
    keras.backend.clear_session()
    model, x = workload(name, batch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-7), loss, **compile)
    x, y = map(keras.ops.convert_to_tensor, (x, np.arange(batch, dtype=np.int32) % 10))
    turns, stand_in = Turns(lambda: keras.ops.convert_to_numpy(y + 1)), Fitting._stand_in
    sides = iter(turns)

    def take_turn(batch: int, logs: Any) -> None:
        model.stop_training = not next(sides, None)

    with (
        tempfile.TemporaryDirectory() as logs,
        turns.scheduling(),
        contextlib.redirect_stdout(None),  # The findings, which tell of the tiny rate.
        mock.patch.object(Fitting, "_stand_in", lambda own: turns.side == "plain" or stand_in(own)),
    ):
        taking = keras.callbacks.LambdaCallback(on_train_batch_begin=take_turn)
        callbacks = [taking, ll.LayerLens(logs, strict=True)]
        model.fit(
            ((x, y) for _ in itertools.count()), shuffle=False, verbose=0, callbacks=callbacks
        )
    return turns


def warm_up() -> None:
    """So that no import counts as compiling."""
    model, x = keras.Sequential([keras.Input((1,)), layers.Dense(1)]), np.ones((2, 1))
    model.compile("sgd", "mse")
    with tempfile.TemporaryDirectory() as logs:
        model.fit(x, x, 1, verbose=0, callbacks=[ll.LayerLens(logs, strict=True)])


@functools.cache  # Its peak varies, so all that is compared with it shares one.
def train_plainly(name: str, batch: int, **compile: Any) -> Meter:
    return train(name, batch, **compile)


def compare(name: str, batch: int, how: str, is_timed: bool, **compile: Any) -> None:
    plain = train_plainly(name, batch, **compile)  # First, since JAX cannot reset its peak.
    with tempfile.TemporaryDirectory() as logs:
        # The watch's copies lie on the host, which a CPU would count too.
        lens = ll.LayerLens(logs, every=1, trace_nan=False, strict=True)
        logged = train(name, batch, lens, **compile)
    found = [f"{len(logged.last)} transfer of {sum(logged.last) / 1e6:.1f} MB"]
    # The shortest, since collecting the compiler's garbage or a busy stand-in can hold one up.
    found.append(f"then {min(logged.finishing[1:]) * 1e3:.0f} ms on the host")
    if peak := plain.peak.bytes:
        found.append(f"peak memory {logged.peak.bytes / peak:.2f} times {peak / 1e6:.0f} MB")
    if logged.operations and plain.operations:
        found.append(f"{logged.operations.count:,} operations, plain {plain.operations.count:,}")
    if FRAMEWORK != "torch":
        found.append(
            f"tracing and compiling {logged.compiling:.1f} s of processor time, "
            f"plain {plain.compiling:.1f} s"
        )
    if is_timed:
        found.append(str(timed(name, batch, **compile)))
    print(f"{how}, {name}, batch {batch}: {'; '.join(found)}", flush=True)


def main(name: str, batch: int, is_timed: bool) -> None:
    is_timed |= use_gpu_or_stand_in(FRAMEWORK)
    warm_up()
    if FRAMEWORK == "tensorflow":
        for how, runs in ("graph", math.inf), ("graph, kernel compiled", 1):
            with (
                mock.patch(f"{_BACKEND}.tracing.running._RUNS_BEFORE_COMPILING", runs),
                mock.patch(f"{_BACKEND}.fusing._CALLS_BEFORE_COMPILING", runs - 1),
            ):
                compare(name, batch, f"tensorflow ({how})", is_timed, jit_compile=False)
        compare(name, batch, "tensorflow (XLA)", is_timed, jit_compile=True)
    else:
        compare(name, batch, FRAMEWORK, is_timed)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "--times" in sys.argv)
