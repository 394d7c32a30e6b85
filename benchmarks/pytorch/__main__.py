"""What `ll.attach` costs a PyTorch loop, beside hand-written hooks and trainscope.

python -m benchmarks.pytorch [CNN] [GPT] [ResNet50]
"""

import sys
from typing import Any

from benchmarks.machine import steal_reported
from benchmarks.pairs import in_fresh_process, print_columns, spread, steady_state

NAMES = ("CNN", "GPT", "ResNet50")


def column(name: str) -> dict[str, str]:
    def side(which: str) -> Any:
        return in_fresh_process("-m", "benchmarks.pytorch.sides", which, name)

    ours, trainscope, peak = side("with_layerlens"), side("with_trainscope"), side("peak_without")
    logged, unlogged = (ours[key]["quartiles"][1] for key in ("logged", "unlogged"))
    steady = steady_state(unlogged, logged)
    return {
        "plain step": f"{ours['logged']['theirs'] * 1e3:,.1f} ms",
        "logged step": spread(ours["logged"]),
        "unlogged step": spread(ours["unlogged"], 3),
        "steady state on defaults": f"{steady:.3f}× ± {ours['unlogged']['margin']:.3f}",
        "peak memory on defaults": f"{side('peak_on_defaults') / peak:.2f}× of {peak:,.0f} MB",
        "step with hooks and `add_histogram`": f"{side('by_hand'):.1f}×",
        "steady state of trainscope": f"{trainscope:.2f}×" if trainscope else "not installed",
    }


with steal_reported():
    print_columns({name: column(name) for name in sys.argv[1:] or NAMES})
