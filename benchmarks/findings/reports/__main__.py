"""Trains the reported failures, their fixed twins and odd healthy runs, and scores the findings."""

import argparse
import contextlib
import inspect
import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import tb_layerlens as ll
from benchmarks.findings.backend import LeftOutError
from benchmarks.findings.reports.report import Report
from tb_layerlens.findings.finding import NOTE, Finding

_PACKAGE = "benchmarks.findings.reports"
_SETS = sorted((p.parent.name for p in Path(__file__).parent.glob("*/reported.py")), reverse=True)
_LEARNED = 0.5
"""The skill that a twin or a healthy run must reach: 0 is a constant guess and 1 is perfect."""
_LEAST_LOSS_OF_SKILL = 0.2
"""How far a broken run must fall short of its twin, besides leaving twice its error."""


@dataclass(frozen=True)
class Run:
    """One training: `broken`, its `fixed` twin, or `healthy`, which has no report."""

    set: str
    name: str
    kind: str
    seed: int
    report: Report | None = None

    def __str__(self) -> str:
        return f"{self.name}-{self.kind}-{self.seed}"

    def train(self, watchers: Sequence[Any]) -> float:
        """Returns the skill. Only this imports Keras."""
        from benchmarks.findings.reports.training import Trainer

        module = import_module(f"{_PACKAGE}.{self.set}.{'reported' if self.report else 'healthy'}")
        arguments = [self.kind == "fixed"] if self.report else []
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return float(getattr(module, self.name)(Trainer(self.seed, watchers), *arguments))
        except RuntimeError as error:
            if "input should be between 0 and 1" not in str(error):  # PyTorch's loss, at a NaN.
                raise
            return math.nan


@dataclass(frozen=True)
class Result:
    run: Run
    skill: float
    findings: Sequence[Finding]
    announced: Sequence[str]
    """The rules that warned while it trained, as they were when the logs were written."""

    @property
    def verdict(self) -> str:
        alarmed = any(finding.severity != NOTE for finding in self.findings)
        if self.run.kind != "broken":
            return "ALARM" if alarmed or self.announced else "quiet"
        if self.run.report and self.run.report.is_first_of(self.findings):
            return "right"
        return "WRONG" if alarmed else "GREEN"

    def __str__(self) -> str:
        lines = [f"{self.verdict} {self.run}, skill {self.skill:.2f}"]
        if self.run.kind == "broken" and (report := self.run.report):
            lines.append(f"cause: {report.cause} ({' or '.join(report.rules)})")
        for found in self.findings[:1]:
            lines.append(f"first: {found.severity} {found.rule} {found.layer} @{found.step}")
            lines += [found.message, found.advice]
        if later := [f"{found.severity} {found.rule}" for found in self.findings[1:]]:
            lines.append(f"then: {', '.join(later)}")
        if self.announced:
            lines.append(f"while training: {', '.join(self.announced)}")
        return "\n    ".join(lines)


def runs(name: str, only: str, seeds: Sequence[int]) -> Iterator[Run]:
    cases = import_module(f"{_PACKAGE}.{name}")
    for seed in seeds:
        for report in cases.REPORTS:
            if re.search(only, report.name):
                yield from (Run(name, report.name, k, seed, report) for k in ("broken", "fixed"))
        yield from (Run(name, n, "healthy", seed) for n in cases.HEALTHY if re.search(only, n))


def diagnosed(run: Run, root: Path) -> Result:
    """Logs that an earlier call left in `root` are diagnosed again, not trained again."""
    folder = root / str(run)
    done = folder / "outcome.json"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        announced: list[Finding] = []
        listens = "on_finding" in inspect.signature(ll.LayerLens).parameters
        options = {"on_finding": announced.append} if listens else {}
        skill = run.train([ll.LayerLens(folder, **options)])
        done.write_text(json.dumps({"skill": skill, "announced": [f.rule for f in announced]}))
    return Result(run, findings=ll.diagnose(folder), **json.loads(done.read_text()))


def totals(results: Sequence[Result]) -> list[str]:
    def share(kind: str, verdict: str) -> str:
        own = [result.verdict for result in results if result.run.kind == kind]
        return f"{own.count(verdict)} of {len(own)}"

    broken = [share("broken", verdict) for verdict in ("right", "GREEN", "WRONG")]
    return [*broken, share("fixed", "ALARM"), share("healthy", "ALARM")]


def verify(chosen: Sequence[Run]) -> bool:
    """Trains without LayerLens, and tells whether the broken runs fail and the others learn."""
    sound, broken = True, math.nan
    for run in chosen:
        try:
            skill = run.train([])
        except LeftOutError:
            continue
        if run.kind == "broken":
            broken = skill
            continue
        holds, scores = skill >= _LEARNED, f"skill {skill:.2f}"
        if run.report:
            bar = skill - max(_LEAST_LOSS_OF_SKILL, 1 - skill)
            holds &= math.isnan(broken) or broken <= bar
            scores += f", broken {broken:.2f}"
        print("ok  " if holds else "FAIL", f"{run}: {scores}", flush=True)
        sound &= holds
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {_PACKAGE}", description=__doc__)
    parser.add_argument("--set", choices=_SETS, action="append", help="default: all")
    parser.add_argument("--only", default="", help="a regular expression over the cases' names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--logs", type=Path, help="keep the logs here, and reuse those found here")
    parser.add_argument("--verify", action="store_true", help=verify.__doc__)
    args = parser.parse_args()
    names = args.set or _SETS
    chosen = [run for name in names for run in runs(name, args.only, args.seeds)]
    if not chosen:
        parser.error(f"no case's name matches {args.only!r}")
    if args.verify:
        sys.exit(0 if verify(chosen) else 1)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for run in chosen:
            with contextlib.suppress(LeftOutError):
                results.append(diagnosed(run, args.logs or Path(scratch)))
                print(results[-1], flush=True)
    print("\n| Set | Right cause first | Broken, shown green | Wrong cause first ", end="")
    print("| False alarms on twins | False alarms on healthy runs |\n" + "|---" * 6 + "|")
    for name in names:
        print("|", " | ".join([name, *totals([r for r in results if r.run.set == name])]), "|")


if __name__ == "__main__":
    main()
