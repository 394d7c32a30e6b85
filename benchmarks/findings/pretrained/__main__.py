"""Fine-tunes public pretrained models, and scores the findings. It downloads about 5 GB."""

import argparse
import contextlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import tb_layerlens as ll
from benchmarks.findings.pretrained.cases import HELD_OUT, TUNING
from benchmarks.findings.pretrained.training import Answer, Case
from benchmarks.findings.scoring import LEAST_SKILL
from tb_layerlens.findings.finding import NOTE, Finding

_SETS = {"tuning": TUNING, "held_out": HELD_OUT}


@dataclass(frozen=True)
class Result:
    name: str
    answer: Answer | None
    findings: Sequence[Finding]
    skill: float
    announced: Sequence[str]
    """The rules that warned while it trained, as they were when the logs were written."""

    @property
    def verdict(self) -> str:
        is_alarmed = any(one.severity != NOTE for one in self.findings)
        if (self.skill >= LEAST_SKILL) != (self.answer is None):
            return "void"  # It did not learn or fail as it was meant to.
        if self.answer is None:
            return "ALARM" if is_alarmed or self.announced else "quiet"
        if self.answer.is_first_of(self.findings):
            return "right"
        return "WRONG" if is_alarmed else "GREEN"

    def __str__(self) -> str:
        lines = [f"{self.verdict} {self.name}, skill {self.skill:.2f}"]
        lines += (f"{one} {one.advice}" for one in self.findings)
        lines += [f"while training: {', '.join(self.announced)}"] * bool(self.announced)
        return "\n    ".join(lines)


def diagnosed(name: str, case: Case, root: Path) -> Result:
    """Logs that an earlier call left in `root` are diagnosed again, not trained again."""
    folder, announced = root / name, list[Finding]()
    done = folder / "outcome.json"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.redirect_stdout(sys.stderr):
            skill = case.train(
                lambda model: ll.attach(
                    model, folder, max_snapshot_bytes=0, strict=True, on_finding=announced.append
                )
            )
        done.write_text(json.dumps({"skill": skill, "announced": [one.rule for one in announced]}))
    return Result(name, case.answer, ll.diagnose(folder), **json.loads(done.read_text()))


def totals(results: Sequence[Result]) -> list[str]:
    count = [one.verdict for one in results].count
    broken = count("right") + count("GREEN") + count("WRONG")
    shares = [f"{count(verdict)} of {broken}" for verdict in ("right", "GREEN")]
    return [*shares, f"{count('ALARM')} of {count('ALARM') + count('quiet')}", str(count("void"))]


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--set", choices=_SETS, action="append", help="default: both")
    parser.add_argument("--only", default="", help="a regular expression over the cases' names")
    parser.add_argument("--logs", type=Path, help="keep the logs here, and reuse those found here")
    args = parser.parse_args()
    results: dict[str, list[Result]] = {name: [] for name in args.set or _SETS}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for of_set, own in results.items():
            for name in filter(re.compile(args.only).search, _SETS[of_set]):
                own.append(diagnosed(name, _SETS[of_set][name], args.logs or Path(scratch)))
                print(own[-1], flush=True)
    print("\n| Set | Right cause and cure first | Broken, shown green | False alarms | Void |")
    print("|---" * 5 + "|")
    for of_set, own in results.items():
        print("|", " | ".join([of_set, *totals(own)]), "|")


if __name__ == "__main__":
    main()
