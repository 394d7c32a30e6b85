"""Measures float32 arrays with the C code in `kernel/`, and leaves all else to `numpy_kernel`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tb_layerlens.records import _kernel, binning, numpy_kernel
from tb_layerlens.records.measurement import (
    Array,
    Flag,
    Histograms,
    Measurement,
    Stats,
    Task,
    Units,
)

_Tensor = tuple[Array, Array | None, int, int]
"""The values, what to subtract from them, and the numbers of units and of examples."""


def measure_all(tasks: Sequence[Task]) -> list[Measurement]:
    tensors = [_tensor(task) for task in tasks]
    points = map(binning.sample_points, (binning.SAMPLE_SIZE, numpy_kernel.SPREAD_POSITIONS))
    answers = iter(_kernel.measure(tuple(filter(None, tensors)), *points))
    return [
        _measurement(task, tensor[0], answer)
        if tensor and (answer := next(answers))  # There is none for a NaN or an infinity.
        else numpy_kernel.measure(task)
        for task, tensor in zip(tasks, tensors, strict=True)
    ]


def _tensor(task: Task) -> _Tensor | None:
    if task.more_zeros or not numpy_kernel.is_single(task.array):
        return None
    values = numpy_kernel.as_float(task.array)
    minus = None if task.minus is None else numpy_kernel.as_float(task.minus)
    if task.mask is not None:
        values = values[task.mask]
    if not values.size:
        return None
    units = examples = 0
    if task.unit_axis == -1 and values.ndim >= 2:
        units = values.shape[-1] if values.shape[-1] <= numpy_kernel.MOST_UNITS else 0
        examples = len(values) if task.mask is None else 0
    return _contiguous(values), None if minus is None else _contiguous(minus), units, examples


def _contiguous(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _measurement(task: Task, values: Array, answer: tuple[Any, ...]) -> Measurement:
    zero, low, high, mean, std, spread, exponent, cut, zeros, octave, bins, packed, shares = answer
    flags = task.flags
    if low == high:
        histograms = binning.bin_constant(low, values.size)
    else:
        counts = np.frombuffer(packed, np.int64)
        histograms = Histograms(
            low, high, exponent, cut, counts[:bins], zeros, octave, counts[bins:]
        )
        if values.size > binning.BIN_ALL_UP_TO:
            flags |= Flag.SAMPLED
    if task.mask is not None:
        flags |= Flag.MASKED
    stats = Stats(values.size, 0, 0, zero, low, high, mean, std, flags, spread)

    units = Units(*np.frombuffer(shares, np.uint8).reshape(3, -1)) if shares else None
    if task.unit_axis is not None and task.array.ndim >= 2:
        if task.mask is not None or task.unit_axis != -1:
            stats = replace(stats, example_spread=numpy_kernel.example_spread(task))
        if task.unit_axis != -1:
            units = numpy_kernel.units(task, values, stats)
    return Measurement(stats, histograms, units)
