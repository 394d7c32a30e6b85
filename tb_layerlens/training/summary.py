"""What a training prints: where a NaN began, and the findings at its end."""

import os
import shlex
import subprocess

from tb_layerlens import storage
from tb_layerlens.findings.diagnose import find
from tb_layerlens.reading.index import RunIndex
from tb_layerlens.records import format
from tb_layerlens.records.names import printable

_MOST_FINDINGS = 3


def say(sentence: str) -> None:
    print(f"\nLayerLens: {printable(sentence)}", flush=True)  # A progress bar ends no line.


def print_findings(location: str) -> None:
    data = RunIndex(storage.join(location, format.FOLDER)).view()
    findings = [finding for finding in find(data) if finding.severity != "note"]
    if not findings:
        return
    lines = [f"\nLayerLens found {len(findings)} problem{'s' * (len(findings) > 1)}:"]
    for finding in findings[:_MOST_FINDINGS]:
        lines.append(f"  {finding.severity}: {printable(finding.message)}")
        lines.append(f"    {printable(finding.advice)}")
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    command = quote(["tensorboard", "--logdir", printable(location)])
    lines.append(f"See the LayerLens tab: {command}")
    print("\n".join(lines), flush=True)
