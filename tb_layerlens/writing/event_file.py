"""Wraps payloads as custom summaries and puts them into an event file of their own."""

import functools
import time

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from tb_layerlens import storage
from tb_layerlens.records.format import PLUGIN_NAME, VERSION
from tb_layerlens.records.framing import frame
from tb_layerlens.records.header import with_header

# So much waits for a full disk to have room again, or for a bucket to answer again.
_MAX_KEPT_BYTES = 16 * 2**20


class EventFile:
    """One growing file on a disk; in a bucket, a numbered segment for each `commit`."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._is_remote = storage.is_remote(location)
        self._frames: list[bytes] = []
        self._records = 0
        self._commits = 0

    def add(self, topic: str, step: int, payload: bytes) -> None:
        event = event_pb2.Event.FromString(_empty_summary(topic))
        event.wall_time, event.step = time.time(), step
        blobs = event.summary.value[0].tensor.string_val
        blobs.append(with_header(topic, self._records, step, payload))
        self._frames.append(frame(event.SerializeToString()))
        self._records += 1

    def was_removed(self) -> bool:
        """Whether somebody deleted or emptied the file while we were writing it."""
        return not self._is_remote and self._commits > 0 and self._is_empty()

    def commit(self) -> None:
        """What cannot be written is tried again with the next commit, up to a limit."""
        if not self._frames:
            return
        try:
            if self._is_remote:
                # A number is never used twice: a failed upload may have arrived all the same.
                segment, self._commits = f"{self._location}.{self._commits:08d}", self._commits + 1
                storage.write_whole(segment, [_opening(), *self._frames])
                self._frames.clear()
            else:
                if self._is_empty():
                    storage.append(self._location, [_opening()])
                self._commits += 1
                storage.append(self._location, self._frames)
        finally:
            if sum(map(len, self._frames)) > _MAX_KEPT_BYTES:
                self._frames.clear()

    def _is_empty(self) -> bool:
        entry = storage.stat(self._location)
        return entry is None or not entry.size


def _opening() -> bytes:
    event = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
    return frame(event.SerializeToString())


@functools.cache
def _empty_summary(topic: str) -> bytes:
    event = event_pb2.Event()
    value = event.summary.value.add(tag=f"{PLUGIN_NAME}/{topic}")
    # As blob sequences, TensorBoard's own loaders keep only a few of them in memory.
    value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    value.metadata.plugin_data.plugin_name = PLUGIN_NAME
    value.metadata.plugin_data.content = b'{"version":%d}' % VERSION
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    return bytes(event.SerializeToString())
