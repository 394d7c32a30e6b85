"""Trains every case with three seeds, diagnoses the logs and prints the scores as Markdown."""

import argparse
import contextlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tb_layerlens as ll
from benchmarks.findings import held_out, tuning
from benchmarks.findings.backend import LeftOutError, set_up_for_small_networks
from benchmarks.findings.case import Case
from benchmarks.findings.scoring import Result, print_scores
from benchmarks.findings.training import Trainer

_SETS = {"tuning": tuning.CASES, "held_out": held_out.CASES}


def run(case: Case, seeds: Sequence[int], root: Path) -> Iterator[Result]:
    """Logs that an earlier call left in `root` are diagnosed again, not trained again."""
    compiled: dict[bool, Any] = {}
    for seed in seeds:
        folder = root / f"{case.name}-{seed}"
        done = folder / "skill.json"
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    done.write_text(json.dumps(case.train(Trainer(str(folder), seed, compiled))))
            except LeftOutError:
                return
        yield Result(
            case.name, case.planted, seed, json.loads(done.read_text()), ll.diagnose(folder)
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("--set", choices=list(_SETS), action="append", help="default: all")
    parser.add_argument("--only", default="", help="a regular expression over the cases' names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--logs", type=Path, help="keep the logs here, and reuse those found here")
    args = parser.parse_args()
    set_up_for_small_networks()
    results: dict[str, list[Result]] = {name: [] for name in args.set or _SETS}
    with tempfile.TemporaryDirectory() as scratch:
        for name, own in results.items():
            for case in (case for case in _SETS[name] if re.search(args.only, case.name)):
                for result in run(case, args.seeds, args.logs or Path(scratch)):
                    own.append(result)
                    print("ok  " if result.is_right else "MISS", result, file=sys.stderr)
    print_scores(results)


if __name__ == "__main__":
    main()
