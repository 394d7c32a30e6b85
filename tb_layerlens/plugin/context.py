"""What all routes share: the served directories and the runs in them."""

import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tb_layerlens.errors import NotLoggedError, listing
from tb_layerlens.plugin.routing import Query

if TYPE_CHECKING:
    from tb_layerlens.reading.index import RunData, RunIndex

MAX_OPEN_RUNS = 4
_RESCAN_SECONDS = 2.0
_URL = re.compile(r"[a-zA-Z][0-9a-zA-Z.+-]*://")


class Context:
    def __init__(self, roots: Mapping[str, str], checkpoints: Sequence[str] = ()) -> None:
        self.roots = dict(roots)
        """The served directories or URLs, by the prefix of the names in them ("" for --logdir)."""
        self.checkpoints = tuple(checkpoints)
        """The paths given with --layerlens_checkpoints."""
        self._scanning = threading.Lock()
        self._runs: dict[str, Any] = {}
        self._scanned_at = -_RESCAN_SECONDS
        self._opening = threading.Lock()
        self._open: OrderedDict[str, RunIndex] = OrderedDict()

    @staticmethod
    def from_tensorboard(context: Any) -> "Context":
        flags = context.flags
        logdir = getattr(flags, "layerlens_logdir", "") or context.logdir
        roots = {"": logdir} if logdir else parse_logdir_spec(getattr(flags, "logdir_spec", ""))
        return Context(
            {prefix: os.path.expanduser(root) for prefix, root in roots.items()},
            [os.path.expanduser(path) for path in getattr(flags, "layerlens_checkpoints", ())],
        )

    def runs(self) -> Mapping[str, Any]:
        """Each run's location, by name."""
        from tb_layerlens.reading.discovery import find_runs

        with self._scanning:
            if time.monotonic() - self._scanned_at >= _RESCAN_SECONDS:
                self._runs = {
                    prefixed(prefix, name): location
                    for prefix, root in self.roots.items()
                    for name, location in find_runs(root).items()
                }
                self._scanned_at = time.monotonic()
            return self._runs

    def run_data(self, query: Query) -> "RunData":
        """The run that the query's `run` and optional `attempt` name, up to date."""
        from tb_layerlens.reading.index import RunIndex

        name, runs = query.text("run"), self.runs()
        if name not in runs:
            raise NotLoggedError(f"There is no run {name!r}. Runs: {listing([*runs])}.")
        with self._opening:
            index = self._open[name] = self._open.pop(name, None) or RunIndex(runs[name])
            while len(self._open) > MAX_OPEN_RUNS:
                self._open.popitem(last=False)
        index.refresh()
        return index.view(query.integer("attempt") if "attempt" in query else None)


def prefixed(prefix: str, name: str) -> str:
    """The name in the tab of `name` under the root with that prefix, as TensorBoard spells it."""
    if not prefix:
        return name
    return prefix if name == "." else f"{prefix}/{name}"


def parse_logdir_spec(spec: str) -> dict[str, str]:
    """The roots of `name:path,name:path`. One without a name goes by its path, if not alone."""
    parts = [part for part in (spec or "").split(",") if part]
    roots = {}
    for part in parts:
        unnamed = _URL.match(part) or part.startswith("/") or os.path.splitdrive(part)[0]
        if ":" in part and not unnamed:
            name, _, path = part.partition(":")
            roots[name] = path
        else:
            roots[part if len(parts) > 1 else ""] = part
    return roots
