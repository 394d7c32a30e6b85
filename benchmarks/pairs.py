"""Ratios of times that were taken side by side, and a process' peak memory."""

import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

WARM_UP = 2
_STEADY_GAP = 100  # Between logged steps on defaults, from step 1,000 on.


def steady_state(unlogged: float, logged: float) -> float:
    return unlogged + (logged - unlogged) / _STEADY_GAP


def turns(pairs: int, one: T, other: T) -> list[T]:
    """Chance decides who goes first in a pair."""
    order = random.Random(0)
    return [side for _ in range(WARM_UP + pairs) for side in order.sample([one, other], 2)]


def paired(times: Sequence[float], taken: Sequence[T], one: T) -> list[tuple[float, float]]:
    ours, theirs = (
        [seconds for seconds, side in zip(times, taken, strict=True) if (side is one) == wanted]
        for wanted in (True, False)
    )
    return list(zip(ours, theirs, strict=True))[WARM_UP:]


def summary(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    ratios = [ours / theirs for ours, theirs in pairs]
    return {
        "quartiles": statistics.quantiles(ratios, n=4),
        "theirs": statistics.median(theirs for _, theirs in pairs),
        "margin": _margin_of_median(ratios),
    }


def spread(found: Mapping[str, Any], digits: int = 2, plus: float = 0) -> str:
    low, median, high = (f"{value + plus:.{digits}f}" for value in found["quartiles"])
    return f"{median}× ± {found['margin']:.{digits}f} ({low}–{high})"


def with_range(ratios: Sequence[float], digits: int = 2) -> str:
    low, median, high = (f"{pick(ratios):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{median}× ({low}–{high})"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def peak_megabytes() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1e-6 if sys.platform == "darwin" else 1.024e-3
    )


def in_fresh_process(*arguments: str, **environment: str) -> Any:
    """Runs Python, and gives the JSON of the last line that it prints."""
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        sys.exit(result.stderr[-3_000:])
    return json.loads(result.stdout.splitlines()[-1])


def print_columns(columns: Mapping[str, Mapping[str, str]]) -> None:
    print("| | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns))
    for row in next(iter(columns.values())):
        print(f"| {row} | " + " | ".join(one[row] for one in columns.values()) + " |", flush=True)


def _margin_of_median(values: Sequence[float]) -> float:
    """Half the 95% interval, from the ranks alone."""
    ranked, left_out = sorted(values), max(int(len(values) / 2 - math.sqrt(len(values))), 0)
    return (ranked[-1 - left_out] - ranked[left_out]) / 2
