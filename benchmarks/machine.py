"""Tells how quiet the machine was during a benchmark."""

import contextlib
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def steal_reported() -> Iterator[None]:
    """Prints how long a virtual machine had to wait for its processors. Only Linux knows."""
    before = psutil.cpu_times()
    yield
    after = psutil.cpu_times()
    if hasattr(after, "steal"):
        wanted = sum(after) - sum(before) - (after.idle - before.idle)
        print(f"\nSteal: {(after.steal - before.steal) / wanted:.0%} of the processor time wanted")
