"""The constants of the log format, which docs/contributing/format.md describes."""

import re

from tb_layerlens.errors import LayerLensError

VERSION = 1
PLUGIN_NAME = "layerlens"

FOLDER = "layerlens"
WORKER_PREFIX = "worker-"
EVENT_FILE_PREFIX = "events.out.tfevents."
SNAPSHOT_FOLDER = "plugins/layerlens"
SNAPSHOT_SUFFIX = ".safetensors"

# Topics of packed records, written for each logged step.
SCALARS = "scalars"
HISTOGRAMS = "histograms"
UNITS = "units"

# Topics of documents that hold a state. The last good one counts, and each is repeated at widening
# gaps, so that damage to one copy loses nothing.
MANIFEST = "manifest"
CATALOG = "catalog"
STRUCTURE = "structure"
ABSENCES = "absences"
UNWRITTEN = "unwritten"

# Topics of documents that tell of something that happened.
SNAPSHOT = "snapshot"
SUPERSEDED = "superseded"
TRACE = "trace"
NOTE = "note"
SKIP = "skip"
ORIGIN = "origin"
BAD_BATCH = "bad_batch"
START = "start"
CURVE = "curve"
DATA = "data"
VALIDATION = "validation"
INTERNALS = "internals"
LOOP = "loop"

MAX_RECORD_BYTES = 256 * 2**20
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_DOCUMENT_VALUES = 4_000_000
MAX_QUERY_BYTES = 2**30
MAX_SERIES = 200_000
MAX_CURVE_POINTS = 2**20
MAX_NAME_LENGTH = 1_024
MAX_STEP = 2**53  # What a browser can count exactly.


class DamagedError(LayerLensError):
    """Bytes that are not what a writer wrote."""


def event_file_name(started: float, attempt: int, token: str) -> str:
    return f"{EVENT_FILE_PREFIX}{int(started)}.{PLUGIN_NAME}.{attempt}.{token}"


def snapshot_file_name(step: int, token: str, number: int, is_final: bool) -> str:
    return f"{snapshot_file_stem(step, token)}.{number}{'.final' * is_final}{SNAPSHOT_SUFFIX}"


def snapshot_file_stem(step: int, token: str) -> str:
    """What the names of one writer's snapshots of one step share: all before the second dot."""
    return f"step-{step:08d}.{token}"


FINAL_WEIGHTS_FILE = re.compile(rf"step-\d+\.[0-9a-f]+\.\d+\.final{re.escape(SNAPSHOT_SUFFIX)}")

# In a bucket a segment number follows.
EVENT_FILE = re.compile(
    rf"(?P<stem>{re.escape(EVENT_FILE_PREFIX)}(?P<started>\d{{1,15}})\.{PLUGIN_NAME}"
    r"\.(?P<attempt>\d+)\.(?P<token>[0-9a-f]+))(\.\d+)?"
)
