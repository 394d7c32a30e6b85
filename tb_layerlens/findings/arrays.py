"""Summaries of rows of measurements, in which NaN stands for "not logged"."""

import numpy as np

from tb_layerlens.records.measurement import Array, Flag


def median(values: Array) -> Array:
    """Along the last axis, of the values that are there. Much faster than `np.nanmedian`."""
    if not values.shape[-1]:
        return np.full(values.shape[:-1], np.nan)
    ordered = np.sort(values, axis=-1)
    middle = (np.maximum(np.sum(~np.isnan(values), axis=-1), 1) - 1) // 2
    return np.take_along_axis(ordered, np.expand_dims(middle, -1), axis=-1)[..., 0]


def largest(values: Array, axis: int = -1) -> Array:
    found: Array = np.fmax.reduce(values, axis=axis, initial=np.nan)
    return found


def smallest(values: Array, axis: int = -1) -> Array:
    found: Array = np.fmin.reduce(values, axis=axis, initial=np.nan)
    return found


def first(values: Array) -> Array:
    """Each row's first value that is there."""
    at = np.argmax(~np.isnan(values), axis=-1)
    return np.take_along_axis(values, np.expand_dims(at, -1), axis=-1)[..., 0]


def flagged(flags: Array, wanted: Flag) -> Array:
    """The steps at which any tensor has one of the flags `wanted`."""
    found: Array = np.bitwise_or.reduce(np.nan_to_num(flags).astype(np.int64)) & int(wanted) > 0
    return found


def where(holds: Array) -> list[int]:
    found: list[int] = np.flatnonzero(holds).tolist()
    return found


def onset(holds: Array, known: Array) -> int:
    """Where the stretch begins in which `holds` is true up to the end, stray steps aside."""
    # The start of the tail that gains most, at +1 for each true step and −2 for each false one.
    gains = np.cumsum(np.where(holds, 1, np.where(known, -2, 0))[::-1])
    return len(holds) - 1 - int(np.argmax(gains))
