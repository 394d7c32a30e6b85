"""The weights as they were before a step, kept within a budget of device memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tb_layerlens.capture.device.placement import bytes_of, is_small, size_of
from tb_layerlens.capture.device.reducing import LEAST_BUDGET
from tb_layerlens.capture.device.shortage import MeasuredOnHostError
from tb_layerlens.capture.protocols import Arrays, Wanted
from tb_layerlens.records.device.unpacking import digest_in
from tb_layerlens.records.measurement import Array, Flag, Measurement, Summary
from tb_layerlens.records.measuring import measure

_SHARE_OF_PEAK = 0.08


class Summarized(NamedTuple):
    """A weight of which there was no room for a copy."""

    summary: Any


class WeightKeeper:
    """For one step. `snapshot_bytes` is the most that its snapshot may take, or 0 without one.

    If the weights fit into that, those without room on the device are kept on the host.
    """

    def __init__(self, arrays: Arrays, snapshot_bytes: float) -> None:
        self._arrays, self._host_room = arrays, snapshot_bytes
        self._room: float | None = None
        self.fallback: MeasuredOnHostError | None = None
        """Why the host kept a weight that the budget had room for."""

    def keep(self, variables: Sequence[Any]) -> list[Any]:
        """For each, its value or `Summarized`. The smallest get the room."""
        arrays = self._arrays
        if not arrays.has_devices:
            return arrays.read(variables)
        if self._room is None:
            peak, limit = arrays.memory()
            self._room = max(LEAST_BUDGET, min(_SHARE_OF_PEAK * peak, (limit - peak) / 2))
        values = arrays.read(variables, copy=False)
        types, with_room = list(map(arrays.describe, values)), []
        sizes = [size_of(one.shape) for one in types]
        for at in sorted(range(len(values)), key=sizes.__getitem__):
            shape, dtype, is_real = types[at]
            is_costly = is_real and bool(arrays.device_of(values[at]))
            size = bytes_of(shape, dtype) if is_costly else 0
            self._room, self._host_room = self._room - size, self._host_room - size
            if not is_costly or is_small(shape) or self._room >= 0:
                with_room.append(at)
        kept: dict[int, Any] = {}
        try:
            kept |= zip(with_room, arrays.copies([values[at] for at in with_room]), strict=True)
            left = [at for at in range(len(values)) if at not in kept and self._host_room < 0]
            summaries = arrays.summarize_all([Wanted(values[at]) for at in left])
            kept |= zip(left, map(Summarized, summaries), strict=True)
        except Exception as error:
            self.fallback = MeasuredOnHostError(error, arrays)
        return [
            kept[at] if at in kept else np.array(arrays.to_numpy(value))
            for at, value in enumerate(values)
        ]

    def shrunk(self, kept: Iterable[Any]) -> list[Any]:
        """Moves what `keep` gave to the host, when the device has run out of memory."""
        device_of, to_numpy = self._arrays.device_of, self._arrays.to_numpy
        return [x if isinstance(x, Summarized) or not device_of(x) else to_numpy(x) for x in kept]


def estimated_update(before: Array, after: Array) -> Measurement:
    """From the summaries of a large weight, whose samples are of the same places."""
    old, new = digest_in(Summary(before)), digest_in(Summary(after))
    found = measure(new.array, minus=old.array)
    (_, old_nan, old_inf, _), (count, new_nan, new_inf, _) = old.counts, new.counts
    # The counts of all values show a NaN that the sample has missed.
    nan = min(max(old_nan, new_nan) + min(old_inf, new_inf), count)
    inf = min(abs(new_inf - old_inf), count - nan)
    zero = min(found.stats.zero * count // found.stats.count, count - nan - inf)
    flags = Flag.SAMPLED | Flag.ESTIMATED
    stats = replace(found.stats, count=count, nan=nan, inf=inf, zero=zero, flags=flags)
    return Measurement(stats, found.histograms)
