"""One of two processes that train one model. Its arguments: its number, a folder and a port."""

import contextlib
import os
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.capture.device import placement
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.writing.attempt import AttemptFiles
from tests.conformance.oracle import BACKEND, Raising, fresh, normal

ROWS, UNITS, STEPS, RATE = 128, 1_024, 8, 0.01  # The whole batch is too large to be sent whole.
X, Y = normal(STEPS * ROWS, 4), normal(STEPS * ROWS, 2, seed=1)
BAD_ROW = ROWS // 2 + 3  # In the second process's half.


def first_weights():
    shapes = (4, UNITS), (UNITS,), (UNITS, 2), (2,)
    return [normal(*shape, seed=at + 2) / 16 for at, shape in enumerate(shapes)]


def distribution(how):
    if how == "data":
        return keras.distribution.DataParallel(auto_shard_dataset=False)
    if how == "model":
        devices = keras.distribution.list_devices()
        mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*hidden/kernel"], layouts[".*out/kernel"] = (None, "model"), ("model", None)
        return keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    return None  # On PyTorch, Keras then uses DDP too.


def compiled(how, optimizer=lambda: keras.optimizers.SGD(RATE), **options):
    def make():
        keras.distribution.set_distribution(distribution(how))
        hidden = keras.layers.Dense(UNITS, "tanh", name="hidden")
        return keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(2, name="out")])

    model = fresh(make)
    model.set_weights(first_weights())
    kernel = model.weights[0].value
    is_whole = kernel.is_fully_replicated if BACKEND == "jax" else not hasattr(kernel, "placements")
    assert is_whole == (how != "model")
    model.compile(optimizer(), "mse", **options)
    return model


def fit(model, how, *callbacks, x=X, y=Y):
    """Gives the last epoch's numbers. Under model parallelism each process has the whole batch."""
    parts = 1 if how == "model" else 2
    x, y = (
        one.reshape(STEPS, parts, -1, one.shape[1])[:, PROCESS % parts].reshape(-1, one.shape[1])
        for one in (x, y)
    )
    rows, options = ROWS // parts, {"shuffle": False, "verbose": 0, "callbacks": [*callbacks]}
    history = model.fit(x, y, rows, validation_data=(x[:rows], y[:rows]), **options).history
    return [history["loss"][-1], history["val_loss"][-1]]


def lens(name, **options):
    return ll.LayerLens(FOLDER / name, **{"every": 4, "strict": True, **options})


def spoilt(step):
    x = X.copy()
    x[step * ROWS + BAD_ROW, 0] = np.nan
    return x


def collectives_of(train):
    import torch

    with torch.profiler.profile() as profile:
        result = train()
    found = Counter(one.name for one in profile.events() if one.name.startswith("gloo"))
    assert found, "No collective was seen."
    return result, found


def train_well(how):
    plain, logged = compiled(how), compiled(how)
    if BACKEND == "torch":
        wanted = collectives_of(lambda: fit(plain, how))
        assert collectives_of(lambda: fit(logged, how, lens(how))) == wanted
    else:
        np.testing.assert_allclose(fit(logged, how, lens(how)), fit(plain, how), 1e-5)
    if (BACKEND, how) == ("torch", "model"):
        with pytest.raises(ll.LayerLensError, match="ModelParallel cannot be probed"):
            ll.probe(logged, X[:4])
    else:
        seen = ll.probe(compiled(how), X[:4]).activations["hidden"]
        kernel, bias = first_weights()[:2]
        np.testing.assert_allclose(seen, np.tanh(X[:4] @ kernel + bias), atol=1e-6)
    for step in (4, 6):
        fit(compiled(how), how, lens(f"{how}_nan_{step}"), x=spoilt(step))


def train_on_with_a_spike():
    """Each process has a folder of its own, as on machines that share no disk."""
    model, callback, y = compiled("data"), lens(f"spike_{PROCESS}", every=100), Y.copy()
    y[5 * ROWS + BAD_ROW] = 300
    for targets in (Y, Y, Y, y):
        fit(model, "data", callback, y=targets)


def train_with_the_callback_in_the_first_alone():
    wanted = fit(compiled("data"), "data")
    if BACKEND == "torch":
        callbacks = [] if PROCESS else [lens("alone_nan")]
        fit(compiled("data"), "data", *callbacks, x=spoilt(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        callbacks = [] if PROCESS else [lens("alone", strict=False)]
        assert fit(compiled("data"), "data", *callbacks) == wanted
    said = [str(one.message) for one in caught if one.category is ll.LayerLensWarning]
    (FOLDER / f"warnings_{PROCESS}").write_text("\n".join(said))


def train_with_one_too_late():
    """It must not take the first one's wait for a promise."""
    model = compiled("data")
    time.sleep(3 * PROCESS)
    with pytest.warns(ll.LayerLensWarning, match="not all came within 1 seconds"):
        fit(model, "data", lens("late", strict=False))


def fail_in_the_first_alone():
    """The other does nothing more, so it would not join in gathering the weights."""
    model, stop = compiled("model"), Raising("on_train_batch_end", KeyError("planted"), 2)
    with pytest.raises(KeyError, match="planted"), contextlib.ExitStack() as scope:
        if PROCESS:
            scope.enter_context(mock.patch.object(Session, "close"))
        fit(model, "model", lens("failed"), stop)


def fail_to_log_in_the_first_alone():
    """It must still run the same steps as the other, which knows nothing of that."""

    def failing(recorder, observed, step, *args):
        found = record(recorder, observed, step, *args)  # With its collectives.
        if (PROCESS, step) == (0, 2):
            raise MemoryError("planted")
        return found

    record, wanted = Recorder.record, fit(compiled("data"), "data")
    for name, fault in {
        "one_failed": mock.patch.object(Recorder, "record", failing),
        "full_disk": mock.patch.object(AttemptFiles, "write", side_effect=OSError("planted")),
    }.items():
        with fault, warnings.catch_warnings():
            warnings.simplefilter("ignore", ll.LayerLensWarning)
            found = fit(compiled("data"), "data", lens(name, every=2, strict=False))
        np.testing.assert_allclose(found, wanted, 1e-5)


def scaled():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 64)


def main():
    for how in ("data", "model", *(["ddp"] if BACKEND == "torch" else [])):
        train_well(how)
    fit(compiled("data", scaled), "data", lens("scaled"))
    train_on_with_a_spike()
    if BACKEND == "jax":
        from tb_layerlens.backends.jax import processes

        model = compiled("data", steps_per_execution=4)
        fit(model, "data", lens("executions", every=8), x=spoilt(6))
        fail_to_log_in_the_first_alone()
        fail_in_the_first_alone()
        processes.PATIENCE_SECONDS = 1
        train_with_one_too_late()
    else:
        os.environ[placement.FORCE] = "1"
        fit(compiled("data"), "data", lens("on_device"))
    train_with_the_callback_in_the_first_alone()


def start():
    global PROCESS, FOLDER
    PROCESS, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        address = f"127.0.0.1:{sys.argv[3]}"
        jax.distributed.initialize(address, 2, PROCESS, coordinator_bind_address=address)
        main()
    else:
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{FOLDER}/meeting", rank=PROCESS, world_size=2)
        main()
        dist.destroy_process_group()
