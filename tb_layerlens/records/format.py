"""The constants of the log format, which docs/format.md describes."""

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

# Topics of documents that tell of something that happened.
SNAPSHOT = "snapshot"
TRACE = "trace"
NOTE = "note"
ORIGIN = "origin"

MAX_RECORD_BYTES = 256 * 2**20
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_SERIES = 200_000
MAX_NAME_LENGTH = 1_024
MAX_STEP = 2**53  # What a browser can count exactly.


class DamagedError(LayerLensError):
    """Bytes that are not what a writer wrote."""
