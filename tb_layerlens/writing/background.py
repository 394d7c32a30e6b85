"""A bounded queue in front of a writing thread."""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours; see below.
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tb_layerlens.errors import LayerLensWarning

T = TypeVar("T")

MAX_QUEUED_BYTES = 64 * 2**20


class Background(Generic[T]):
    """Hands items to `sink` in batches, on another thread, at most `linger` seconds late.

    A full queue makes `put` wait, so nothing is dropped. The thread lives only while there is work
    and is no daemon, so a script that just ends still gets everything written.
    """

    def __init__(self, sink: Callable[[list[T]], None], linger: float) -> None:
        self._sink = sink
        self._linger = linger
        self._changed = threading.Condition()
        self._items: list[T] = []
        self._bytes = 0
        self._running = False
        self._waiting = 0
        self._error: Exception | None = None
        _PROCESS_OF[self] = os.getpid()

    def put(self, item: T, size: int) -> None:
        with self._changed:
            self._hurry_until(lambda: not self._bytes or self._bytes + size <= MAX_QUEUED_BYTES)
            self._items.append(item)
            self._bytes += size
            if self._running:
                return
            self._running = True
        try:
            threading.Thread(target=self._work, name="layerlens-writer").start()
        except RuntimeError:  # The interpreter is shutting down, or out of threads.
            self._work()

    def flush(self) -> None:
        with self._changed:
            self._hurry_until(lambda: not self._running)

    def take_error(self) -> Exception | None:
        """The first failure of `sink` since the last call."""
        with self._changed:
            error, self._error = self._error, None
        return error

    def _hurry_until(self, done: Callable[[], bool]) -> None:
        if done():
            return
        self._waiting += 1
        try:
            self._changed.notify_all()
            self._changed.wait_for(done)
        finally:
            self._waiting -= 1

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, self._linger)
                batch, size, self._items = self._items, self._bytes, []
            failure = None
            try:
                self._sink(batch)
            except Exception as error:
                failure = error
            del batch
            with self._changed:
                self._error = self._error or failure
                self._bytes -= size
                self._running = bool(self._items)
                self._changed.notify_all()
                if not self._running:
                    return


_PROCESS_OF = weakref.WeakKeyDictionary[Background[Any], int]()


def _flush_at_exit() -> None:
    for queue, process in list(_PROCESS_OF.items()):
        if process == os.getpid() and queue._running:  # A fork has the queue but not its thread.
            queue.flush()
            if error := queue.take_error():
                message = f"LayerLens could not write its last steps: {error}"
                warnings.warn(message, LayerLensWarning, stacklevel=1)


# The drivers of buckets need thread pools, which Python closes before it waits for threads or runs
# `atexit`. Only this hook comes earlier. Without it a crash would lose the steps before it.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_flush_at_exit)  # type: ignore[attr-defined]
