"""Measures float32 arrays with the C code in `kernel/`, and leaves all else to `numpy_kernel`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tb_layerlens.records import _kernel, binning, numpy_kernel
from tb_layerlens.records.measurement import Array, Flag, Task, Work
from tb_layerlens.records.packed import Packed, pack, unpack


def measure_plain(
    tasks: Sequence[Work], run: Callable[[Callable[[], None]], None] = lambda work: work()
) -> list[Packed | None]:
    """Takes finite float32 that can be read as it lies, and gives None for the rest.

    `run` calls the work, on as many threads as it likes.
    """
    points = map(binning.sample_points, (binning.SAMPLE_SIZE, numpy_kernel.SPREAD_POSITIONS))
    batch = _kernel.prepare(tuple(tasks), *points)
    run(functools.partial(_kernel.work, batch))
    return _kernel.results(batch)


def measure_other(task: Task) -> Packed:
    """Makes the task plain first, if it can."""
    if task.minus is None and _are_small_integers(task.array):  # Such as labels, at every step.
        task = task._replace(array=task.array.astype(np.float32))
    if task.more_zeros or not numpy_kernel.is_single(task.array):
        return pack(numpy_kernel.measure(task))
    values = numpy_kernel.as_float(task.array)
    values = values if task.mask is None else values[task.mask]
    minus = None if task.minus is None else _plain(task.minus)
    flags = task.flags if task.mask is None else task.flags | Flag.MASKED
    axis = task.unit_axis if task.mask is None or task.unit_axis == -1 else None
    (packed,) = measure_plain([Task(_plain(values), axis, None, 0, flags, minus)])
    if packed is None:
        return pack(numpy_kernel.measure(task))
    if task.unit_axis is None or task.array.ndim < 2 or task.mask is None:
        return packed
    found = unpack(packed)
    stats = replace(found.stats, example_spread=numpy_kernel.example_spread(task))
    units = found.units if axis else numpy_kernel.units(task, values, stats)
    return pack(replace(found, stats=stats, units=units))


def _are_small_integers(array: Array) -> bool:
    """Whether float32 holds them exactly."""
    is_whole = array.dtype.kind in "iu" and array.size > 0
    return is_whole and max(int(array.max()), -int(array.min())) <= 2**24


def _plain(array: Array) -> Array:
    return np.require(numpy_kernel.as_float(array), requirements=["C", "A"])
