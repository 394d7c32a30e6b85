"""Trains every case with three seeds, diagnoses the logs and prints the scores as Markdown."""

import argparse
import contextlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

import tb_layerlens as ll
from benchmarks.findings import held_out, tuning
from benchmarks.findings.case import LEAST_SKILL, Case
from benchmarks.findings.training import Trainer
from tb_layerlens.findings.finding import NOTE, Finding

_SETS = {"tuning": tuning.CASES, "held_out": held_out.CASES}


@dataclass(frozen=True)
class Result:
    case: Case
    seed: int
    skill: float
    findings: Sequence[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != NOTE]

    @property
    def is_right(self) -> bool:
        if planted := self.case.planted:
            timed = planted.nan_step is None or planted.step_is_right(self.findings)
            return timed and planted.is_first_of(self.findings)
        return not self.faults and self.skill >= LEAST_SKILL

    def __str__(self) -> str:
        found = "; ".join(f"{f.severity} {f.rule} {f.layer} @{f.step}" for f in self.findings)
        return f"{self.case.name}, seed {self.seed}, skill {self.skill:.2f}: {found or 'nothing'}"


def run(case: Case, seeds: Sequence[int], root: Path) -> Iterator[Result]:
    """Logs that an earlier call left in `root` are diagnosed again, not trained again."""
    compiled: dict[bool, Any] = {}
    for seed in seeds:
        folder = root / f"{case.name}-{seed}"
        done = folder / "skill.json"
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.redirect_stdout(sys.stderr):
                done.write_text(json.dumps(case.train(Trainer(str(folder), seed, compiled))))
        yield Result(case, seed, json.loads(done.read_text()), ll.diagnose(folder))


def scores(results: Sequence[Result]) -> list[str]:
    sick = [(result, result.case.planted) for result in results if result.case.planted]
    healthy = [result for result in results if not result.case.planted]
    counted = [
        [planted.is_first_of(result.findings) for result, planted in sick],
        [len(result.faults) == 1 for result, _ in sick],
        [p.step_is_right(result.findings) for result, p in sick if p.nan_step is not None],
        [result.skill >= LEAST_SKILL for result in healthy],
        [bool(result.faults) for result in healthy],
    ]
    return [f"{sum(hits)} of {len(hits)}" for hits in counted]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("--set", choices=list(_SETS), action="append", help="default: all")
    parser.add_argument("--only", default="", help="a regular expression over the cases' names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--logs", type=Path, help="keep the logs here, and reuse those found here")
    args = parser.parse_args()
    # Networks this small gain nothing from threads or from optimising their graphs.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    results: dict[str, list[Result]] = {name: [] for name in args.set or _SETS}
    with tempfile.TemporaryDirectory() as scratch:
        for name, own in results.items():
            for case in (case for case in _SETS[name] if re.search(args.only, case.name)):
                for result in run(case, args.seeds, args.logs or Path(scratch)):
                    own.append(result)
                    print("ok  " if result.is_right else "MISS", result, file=sys.stderr)
    print("| Set | Right rule and layer first | One finding only | NaN's step right ", end="")
    print("| Healthy runs that learned | False alarms |\n" + "|---" * 6 + "|")
    for name, own in results.items():
        print("|", " | ".join([name, *scores(own)]), "|")
    for name, own in results.items():
        for result in (result for result in own if not result.is_right):
            print(f"\n- Missed in {name}: {result}", end="")
    print()


if __name__ == "__main__":
    main()
