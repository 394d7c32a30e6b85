"""`keras.distribution` on JAX gives the whole batch's numbers, as one device does."""

import contextlib
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.records.measurement import Task
from tb_layerlens.records.numpy_kernel import measure
from tests.conformance import oracle, own_loops
from tests.conformance.oracle import Case, assert_same_weights, assert_stats, fresh, normal
from tests.conformance.test_device_kernel import assert_same, finished, kernel

ROWS, UNITS, NAN_STEP = 256, 2_048, 6  # Several times as large as its summary.
X, Y = normal(8 * ROWS, 4), normal(8 * ROWS, 2, seed=1)


def largest_exchange(hlo):
    """The most floats of one array that travels between devices."""
    collective = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?[(]"
    shapes = re.findall(r"f32\[([\d,]+)]", " ".join(re.findall(collective, hlo)))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@contextlib.contextmanager
def programs():
    """What XLA made of each step that was run."""
    import jax

    from tb_layerlens.backends.jax.executions import Execution
    from tb_layerlens.backends.jax.twins import Twin

    def noting(kind):
        def noted(step, *arguments):
            # An execution calls its twin while it is traced.
            if step not in found and not isinstance(arguments[0][0][0], jax.core.Tracer):
                found[step] = step._function.lower(*arguments).compile().as_text()
            return run(step, *arguments)

        run = kind.__call__
        return mock.patch.object(kind, "__call__", noted)

    found = {}
    with noting(Twin), noting(Execution):
        yield found


def check_kernel():
    """With a mask, and on a change of weights, only the sample and the totals travel too."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "model"))

    def shard(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

    values = normal(8, 256, 512).clip(0)
    mask, old = values[..., 0] > 0, values[::-1]
    masked = shard(values, "batch", None, "model"), shard(mask, "batch"), None
    change = shard(values, None, "model"), None, shard(old, None, "model")
    for task, arguments in ((Task(values, -1, mask), masked), (Task(values, minus=old), change)):
        step = jax.jit(lambda x, *more, axis=task.unit_axis: kernel.summarize(x, axis, *more))
        compiled = step.lower(*arguments).compile()
        summary = np.asarray(compiled(*arguments))
        assert_same(finished(summary), measure(task))
        padded = summary.size + len(jax.devices())
        assert largest_exchange(compiled.as_text()) < padded < values.size // 4


def check(folder, make_distribution):
    def make():
        keras.distribution.set_distribution(make_distribution())
        hidden = keras.layers.Dense(UNITS, "tanh", name="hidden")
        return keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(2, name="out")])

    def trained(x, steps, *callbacks, at_once=1):
        model, rows = fresh(make), slice(steps * ROWS)
        assert model.weights[0].value.is_fully_replicated == (make_distribution != model_parallel)
        model.compile("sgd", "mse", steps_per_execution=at_once)
        model.fit(x[rows], Y[rows], ROWS, shuffle=False, verbose=0, callbacks=[*callbacks])
        return model.get_weights()

    spoilt = X.copy()
    spoilt[NAN_STEP * ROWS + 3, 0] = np.nan
    for at_once, every, steps in ((1, 4, [0, 4, NAN_STEP]), (4, 8, [0, NAN_STEP])):
        own = folder / f"nan_{at_once}"
        trained(spoilt, 8, ll.LayerLens(own, every=every, strict=True), at_once=at_once)
        assert (ll.diagnose(own)[0].step, ll.read(own).steps) == (NAN_STEP, steps)
    lens = ll.LayerLens(folder / "well", every=4, strict=True)
    with programs() as run_programs:
        assert_same_weights(trained(X, 5, lens), trained(X, 5), 1e-6)
    assert 0 < max(map(largest_exchange, run_programs.values())) < ROWS * UNITS // 4

    run, rows = ll.read(folder / "well"), slice(4 * ROWS, 5 * ROWS)
    w1, b1, w2, b2 = (run.tensor(name, "weight", 4).astype(float) for name in run.names("weight"))
    hidden = np.tanh(X[rows] @ w1 + b1)
    error = hidden @ w2 + b2 - Y[rows]
    assert_stats(run, "hidden", "activation", 4, hidden)
    assert_stats(run, "hidden", "activation_gradient", 4, error / ROWS @ w2.T)
    assert_stats(run, "out/kernel", "weight_gradient", 4, hidden.T @ error / ROWS)
    assert run.metrics(4)["loss"] == pytest.approx(np.mean(error**2), 1e-5)


def check_own_loop(folder):
    """The step shards its batch and donates its state."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()), ("batch",))
    whole, rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
    jit = {"in_shardings": (whole, rows, rows), "out_shardings": whole, "donate_argnums": 0}
    with mock.patch.object(own_loops, "BATCH", 8), mock.patch.object(oracle, "BATCH", 8):
        own_loops.check(Case(x=X[:24], y=Y[:24]), folder, jit=jit)


def model_parallel():
    mesh = keras.distribution.DeviceMesh(
        (2, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*hidden/kernel"], layouts[".*out/kernel"] = (None, "model"), ("model", None)
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.slow
@pytest.mark.skipif(os.environ["KERAS_BACKEND"] != "jax", reason="It is about JAX.")
def test_data_and_model_parallelism(tmp_path):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    flags["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "compiled")
    flags["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    code = "from tests.conformance import conftest, test_distribution; test_distribution.main()"
    command = [sys.executable, "-c", code, tmp_path]
    subprocess.run(command, env=os.environ | flags, cwd=Path(__file__).parents[2], check=True)


def main():
    """In a process of its own, since the number of devices can only be set before JAX starts."""
    check_kernel()
    check_own_loop(Path(sys.argv[1], "own"))
    check(Path(sys.argv[1], "data"), keras.distribution.DataParallel)
    check(Path(sys.argv[1], "model"), model_parallel)
