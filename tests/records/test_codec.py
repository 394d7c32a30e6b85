"""Whatever is packed comes back the same, and whatever else is refused."""

import contextlib
import math
import struct
from dataclasses import astuple, dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from tb_layerlens.records.blocks import pack_histograms, pack_units, read_histograms, read_units
from tb_layerlens.records.catalog import weave
from tb_layerlens.records.columns import Columns, pack_columns
from tb_layerlens.records.documents import pack_document, unpack_document
from tb_layerlens.records.format import MAX_SERIES, MAX_STEP, DamagedError
from tb_layerlens.records.framing import checksum, frame
from tb_layerlens.records.header import find_record, with_header
from tb_layerlens.records.measurement import Measurement
from tb_layerlens.records.measuring import measure
from tb_layerlens.records.packed import pack, rows_of
from tb_layerlens.records.scalars import pack_scalars, unpack_scalars
from tests.records.arrays import hard_arrays

IDS = st.integers(0, 70) | st.integers(0, MAX_SERIES - 1)
MEASURED = st.dictionaries(IDS, hard_arrays().map(lambda a: measure(a, unit_axis=-1)), max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@dataclass
class Bytes:
    data: bytes

    def read_at(self, offset, size):
        return self.data[offset : offset + size]


def stored(payload):
    source = Bytes(with_header("topic", 0, 0, payload))
    return source, find_record(source, 0, len(source.data))


def ascending(measured):
    return np.array(sorted(measured), np.int64), [pack(measured[i]) for i in sorted(measured)]


def scalars_of(measured, metrics):
    ids, packed = ascending(measured)
    return pack_scalars(ids, rows_of(packed), metrics)


@given(st.binary(max_size=200))
def test_a_frame_is_a_tfrecord(data):
    length = struct.pack("<Q", len(data))
    checksums = [struct.pack("<I", masked_crc32c(part)) for part in (length, data)]
    assert frame(data) == length + checksums[0] + data + checksums[1]


@given(st.integers(0, 5_000), st.binary(max_size=60), st.integers(0, MAX_STEP), st.binary())
def test_a_record_is_found_behind_anything(gap, noise, step, payload):
    data = bytes(gap) + noise + with_header("scalars", 7, step, payload)
    record = find_record(Bytes(data), 0, len(data))
    assert (record.topic, record.number, record.step) == ("scalars", 7, step)
    assert record.read(Bytes(data)) == payload


@given(
    st.dictionaries(
        st.text("abc_", min_size=1, max_size=20),
        hnp.arrays(st.sampled_from(["u1", "i2", "i8", "f4", "f8"]), st.integers(0, 20)),
    )
)
def test_columns_come_back_exactly(columns):
    found = Columns(pack_columns(columns))
    assert list(found) == list(columns)
    for name, column in columns.items():
        np.testing.assert_equal(found[name].tolist(), column.tolist())


@given(MEASURED, st.dictionaries(st.text(), st.floats()))
def test_scalars_come_back_exactly(measured, metrics):
    record = unpack_scalars(scalars_of(measured, metrics))
    np.testing.assert_equal(dict(record.metrics), metrics)
    for number, one in measured.items():
        with np.errstate(over="ignore"):
            spread = float(np.float32(one.stats.example_spread))
        expected = replace(one.stats, example_spread=spread)
        np.testing.assert_equal(astuple(record.stats(number)), astuple(expected))
    assert record.stats(next(i for i in range(9) if i not in measured)) is None


@given(MEASURED)
def test_histograms_and_units_come_back_exactly(measured):
    histograms = {number: one.histograms for number, one in measured.items()}
    units = {number: one.units for number, one in measured.items() if one.units}
    cases = [(histograms, pack_histograms, read_histograms), (units, pack_units, read_units)]
    assert (pack_units(*ascending(measured)) is None) == (not units)
    for items, encode, read in (case for case in cases if case[0]):
        source, record = stored(encode(*ascending(measured)))
        for number, item in items.items():
            np.testing.assert_equal(astuple(read(source, record, number)), astuple(item))
        assert read(source, record, next(i for i in range(9) if i not in items)) is None


@given(st.dictionaries(st.text(), JSON), st.binary())
def test_documents_come_back_exactly(body, attachment):
    assert unpack_document(pack_document(body, attachment))[:2] == (body, attachment)


def test_a_config_may_hold_what_json_cannot():
    body = {"max_value": math.inf, "masks": [math.nan, 1.5]}
    expected = {"max_value": "Infinity", "masks": ["NaN", 1.5]}
    assert unpack_document(pack_document(body)).body == expected


def test_unknown_columns_are_ignored():
    columns = Columns(scalars_of({3: measure(np.arange(4.0))}, {"loss": 2.0}))
    record = unpack_scalars(pack_columns({"kurtosis": np.ones(5), **columns}))
    assert (record.stats(3).mean, record.metrics) == (1.5, {"loss": 2.0})


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_payload_with_any_bytes_changed_decodes_or_is_refused(changes):
    scalars = scalars_of({0: measure(np.arange(4.0))}, {"loss": 2.0})
    for payload, unpack in [(scalars, unpack_scalars), (pack_document({"a": 1}), unpack_document)]:
        changed = bytearray(payload)
        for at, byte in changes:
            changed[at % len(changed)] = byte
        with contextlib.suppress(DamagedError):
            assert unpack(bytes(changed))


@pytest.mark.parametrize(
    "change",
    [
        {"value_counts": np.ones(5_000, np.int64)},
        {"value_counts": np.array([-1, 5])},
        {"zeros": -1},
        {"exponent": 5_000},
        {"first_octave": 1_024},
        {"min": math.nan},
        {"min": 9.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_impossible_histogram_is_refused(change):
    found = measure(np.arange(4.0))
    histograms = replace(found.histograms, **change)
    forged = Measurement(replace(found.stats, min=histograms.min), histograms)
    with pytest.raises(DamagedError):
        read_histograms(*stored(pack_histograms(*ascending({0: forged}))), 0)


@pytest.mark.parametrize(
    ("block", "why"),
    [
        (b"\xff\xff\xff\xff\x07", "expands past the limit"),  # Snappy begins with the size: 2 GiB.
        (b"\x09\x00a", "does not decompress"),
        (b"\xff" * 9, "does not decompress"),
    ],
)
def test_a_forged_block_is_refused(block, why):
    entry = struct.pack("<III", 0, len(block), checksum(block))
    payload = struct.pack("<II", 1, checksum(entry)) + entry + block
    with pytest.raises(DamagedError, match=why):
        read_histograms(*stored(payload), 0)


@given(st.lists(st.booleans(), max_size=12))
def test_late_tensors_take_their_place_in_execution_order(known):
    executed = list(range(len(known)))
    assert weave([item for item in executed if known[item]], executed) == executed
