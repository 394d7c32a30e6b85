"""Measures arrays on the host: on several cores, with the fastest kernel there is."""

import functools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

import numpy as np

from tb_layerlens.errors import LayerLensWarning
from tb_layerlens.records import numpy_kernel
from tb_layerlens.records.device.unpacking import digest_in
from tb_layerlens.records.measurement import Array, Measurement, Summary, Task, Work
from tb_layerlens.records.packed import Packed, pack, unpack
from tb_layerlens.records.thread_pool import ThreadPool

compiled: Any = None
try:
    from tb_layerlens.records import compiled_kernel

    compiled = compiled_kernel
except ImportError as error:
    if find_spec("tb_layerlens.records._kernel"):  # Else it was installed without a C compiler.
        message = f"LayerLens could not load its compiled kernel: {error}. Logging will be slower."
        warnings.warn(message, LayerLensWarning, stacklevel=1)

_MOST_THREADS = 4
_VALUES_PER_THREAD = 400_000  # Fewer are measured before another thread wakes.


def is_real(dtype: np.dtype[np.generic]) -> bool:
    """Whether the type holds real numbers; bfloat16 and the other types of ml_dtypes do."""
    return dtype.kind in "biuf" or (dtype.names is None and np.can_cast(dtype, np.float64))


def measure(array: Array, **how: Any) -> Measurement:
    """Statistics and histograms of one array. `how` holds further fields of `Task`."""
    return unpack(measure_all([Task(array, **how)])[0])


def helper_threads() -> Executor:
    """They start when first needed. Keep them between steps, and shut them down at the end."""
    return ThreadPool(_MOST_THREADS - 1)


def measure_all(tasks: Sequence[Work], helpers: Executor | None = None) -> list[Packed]:
    found: list[Any] = [None] * len(tasks)
    if compiled:
        found = compiled.measure_plain(tasks, functools.partial(_share, helpers, tasks))
    left = [at for at, packed in enumerate(found) if packed is None]
    waiting = deque(sorted(left, key=lambda at: tasks[at].array.size))

    def work() -> None:
        while True:
            try:
                at = waiting.pop()
            except IndexError:
                return
            found[at] = _measure_other(tasks[at])

    if left:
        _share(helpers, [tasks[at] for at in left], work)
    return found


def _measure_other(task: Work) -> Packed:
    if isinstance(task, Summary):
        return pack(numpy_kernel.finish(digest_in(task)))
    return compiled.measure_other(task) if compiled else pack(numpy_kernel.measure(task))


def _share(helpers: Executor | None, tasks: Sequence[Work], work: Callable[[], None]) -> None:
    """Runs `work` here, and on as many helpers as `tasks` are worth."""
    offers: list[_Offer] = []
    if helpers:
        worth = sum(task.array.size for task in tasks) // _VALUES_PER_THREAD
        threads = min(_cores(), _MOST_THREADS, len(tasks), worth)
        offers = [_Offer(work) for _ in range(threads - 1)]
        for offer in offers:
            helpers.submit(offer.take)
    work()
    for offer in offers:
        offer.withdraw_or_wait()


class _Offer:
    """Work for a helper. Unlike waiting for a `Future`, waiting for this is safe to interrupt."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._taken = threading.Lock()
        self._outcome = SimpleQueue[BaseException | None]()

    def take(self) -> None:
        if self._taken.acquire(blocking=False):
            try:
                self._work()
            except BaseException as error:
                self._outcome.put(error)
            else:
                self._outcome.put(None)

    def withdraw_or_wait(self) -> None:
        if not self._taken.acquire(blocking=False) and (error := self._outcome.get()):
            raise error


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
