"""Tells whether a step's data changed, without reading it."""

from weakref import WeakKeyDictionary

import numpy as np

from tb_layerlens.reading.data import RunData
from tb_layerlens.records import format
from tb_layerlens.records.measurement import Array

_KNOWN: WeakKeyDictionary[RunData, Array] = WeakKeyDictionary()


def fingerprints(data: RunData) -> Array:
    """For each of `data.steps`, a number that changes when any of its records does."""
    found = _KNOWN.get(data)
    if found is None:
        sums = {step: step for step in data.steps}
        for streams, stop in data.spans:
            for stream in streams:
                for topic in (format.SCALARS, format.HISTOGRAMS, format.UNITS):
                    for place in stream.places[topic]:
                        if place.record.step < stop and place.record.step in sums:
                            sums[place.record.step] += place.record.crc
        found = _KNOWN[data] = np.array(list(sums.values()), np.int64)
    return found
