"""Wraps payloads as custom summaries and puts them into an event file of their own."""

import time

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from tb_layerlens import storage
from tb_layerlens.records.format import PLUGIN_NAME, VERSION
from tb_layerlens.records.framing import frame
from tb_layerlens.records.header import with_header


class EventFile:
    """One growing file on a disk; in a bucket, a numbered segment for each `commit`."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._frames: list[bytes] = []
        self._records = 0
        self._commits = 0

    def add(self, topic: str, step: int, payload: bytes) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step)
        value = event.summary.value.add(tag=f"{PLUGIN_NAME}/{topic}")
        # As blob sequences, TensorBoard's own loaders keep only a few of them in memory.
        value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
        value.metadata.plugin_data.plugin_name = PLUGIN_NAME
        value.metadata.plugin_data.content = b'{"version":%d}' % VERSION
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(with_header(topic, self._records, step, payload))
        self._frames.append(frame(event.SerializeToString()))
        self._records += 1

    def commit(self) -> None:
        frames, self._frames = self._frames, []
        if not frames:
            return
        remote = storage.is_remote(self._location)
        if remote or not self._commits:
            opening = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
            frames.insert(0, frame(opening.SerializeToString()))
        if remote:
            storage.write_whole(f"{self._location}.{self._commits:08d}", b"".join(frames))
        else:
            storage.append(self._location, b"".join(frames))
        self._commits += 1
