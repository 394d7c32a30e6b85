"""Measures arrays on the host: in batches, on several cores, with the fastest kernel there is."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from tb_layerlens.records.binning import BIN_ALL_UP_TO, SAMPLE_SIZE
from tb_layerlens.records.measurement import Array, Measurement, Task

try:
    from tb_layerlens.records import compiled_kernel as kernel
except ImportError:  # Installed without a C compiler.
    from tb_layerlens.records import numpy_kernel as kernel  # type: ignore[no-redef]

_MOST_THREADS = 4
_BATCHES_PER_THREAD = 8
# Work is counted in values read; the least is about what it costs to wake a thread.
_LEAST_BATCH = 1_200_000
_PER_BINNED_VALUE = 8
_PER_TENSOR = 40_000


def is_real(dtype: np.dtype[np.generic]) -> bool:
    """Whether the type holds real numbers; bfloat16 and the other types of ml_dtypes do."""
    return dtype.kind in "biuf" or (dtype.names is None and np.can_cast(dtype, np.float64))


def measure(array: Array, **how: Any) -> Measurement:
    """Statistics and histograms of one array. `how` holds further fields of `Task`."""
    return kernel.measure_all([Task(array, **how)])[0]


def helper_threads() -> Executor:
    """They start when first needed. Keep them between steps, and shut them down at the end."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "layerlens-measure")


def measure_all(tasks: Sequence[Task], helpers: Executor) -> list[Measurement]:
    threads = min(_cores(), _MOST_THREADS)
    waiting = deque(_batches(tasks, threads * _BATCHES_PER_THREAD))
    found: list[Any] = [None] * len(tasks)

    def work() -> None:
        while True:
            try:
                batch = waiting.popleft()
            except IndexError:
                return
            found[batch] = kernel.measure_all(tasks[batch])

    offers = [helpers.submit(work) for _ in range(min(threads, len(waiting)) - 1)]
    work()
    for offer in offers:
        if not offer.cancel():
            offer.result()
    return found


def _batches(tasks: Sequence[Task], wanted: int) -> list[slice]:
    """Neighbours stay together, so that a weight is still in the cache for its update."""
    sizes = (task.array.size for task in tasks)
    work = [
        _PER_TENSOR + size + _PER_BINNED_VALUE * (size if size <= BIN_ALL_UP_TO else SAMPLE_SIZE)
        for size in sizes
    ]
    enough = max(sum(work) // wanted, _LEAST_BATCH)
    batches, start, held = [], 0, 0
    for stop, more in enumerate(work, 1):
        held += more
        if held >= enough or stop == len(work):
            batches.append((held, slice(start, stop)))
            start, held = stop, 0
    return [batch for _, batch in sorted(batches, key=lambda pair: -pair[0])]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
