"""A run's findings, worked out once for each revision however many clients ask."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from tb_layerlens.findings.diagnose import CHECKED, find
from tb_layerlens.findings.finding import Finding
from tb_layerlens.reading.data import RunData

_FOUND: WeakKeyDictionary[RunData, list[Finding]] = WeakKeyDictionary()
_finding = threading.Lock()


def findings(data: RunData) -> dict[str, Any]:
    if data not in _FOUND:
        with _finding:
            if data not in _FOUND:
                _FOUND[data] = find(data)
    return {"findings": _FOUND[data], "checked": CHECKED}
