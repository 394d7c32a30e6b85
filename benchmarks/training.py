"""What LayerLens costs a training, beside the other ways of getting the same numbers.

python -m benchmarks.training [MLP] [CNN] [Transformer] [ResNet50]
"""

import statistics
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks.machine import steal_reported
from benchmarks.pairs import in_fresh_process, print_columns, spread, steady_state

NAMES = ("MLP", "CNN", "Transformer", "ResNet50")


def side(which: str, name: str, **environment: str) -> Any:
    return in_fresh_process("-m", "benchmarks.training_sides", which, name, **environment)


def outside_graph(pairs: Mapping[str, Any]) -> str:
    return f"{pairs['outside_graph'] * 1e6:.0f} µs"


def column(name: str) -> dict[str, str]:
    plain, ours = side("without", name), side("with_layerlens", name)
    logged, unlogged, checked = (
        ours[key]["quartiles"][1] for key in ("logged", "unlogged", "checked")
    )
    checks = (checked - unlogged) / ours["check_every"]
    steady = steady_state(unlogged, logged) + checks
    watched, unwatched = (
        side(which, name) / plain["peak"] for which in ("peak_on_defaults", "peak_unwatched")
    )
    slower = side("logged_alone", name, TF_ENABLE_ONEDNN_OPTS="0")
    return {
        "plain step": f"{ours['logged']['theirs'] * 1e3:,.1f} ms",
        "logged step": spread(ours["logged"]),
        "the same, installed without a C compiler": spread(ours["numpy"]),
        "with oneDNN off: plain step, and logged": (
            f"{slower['theirs'] * 1e3:,.0f} ms, {spread(slower)}"
        ),
        "unlogged step, NaN watch on": spread(ours["unlogged"], 3),
        "what that adds outside the graph": outside_graph(ours["unlogged"]),
        "step that also keeps and checks the variables": spread(ours["checked"]),
        "steady state on defaults": f"{steady:.3f}× ± {ours['unlogged']['margin']:.3f}",
        "NaN watch on over off": spread(ours["watch"], 3, checks),
        "what the watch adds outside the graph": outside_graph(ours["watch"]),
        "first step: plain, and what we add": f"{ours['first']:.1f} s + {ours['tracing']:.1f} s",
        "peak memory on defaults, less the NaN watch's store": f"{watched:.2f}×",
        "that store": f"{ours['store']:,.0f} MB",
        "peak memory with `trace_nan=False`": f"{unwatched:.2f}×",
        "bytes a tensor a logged step": f"{ours['bytes']:.0f}",
        "Keras' weight histograms, once": f"{plain['keras']:.1f} steps",
        "our weight histograms alone": f"{plain['keras'] / plain['weights']:.0f}× faster",
        "step with a second pass and `tf.summary.histogram`": f"{plain['hand']:.1f}×",
        "step with Debugger V2 (`FULL_HEALTH`)": f"{plain['debugger']:.1f}×",
        "floor: step and one read of the tensors": f"{plain['floor']:.2f}×",
    }


def main() -> None:
    names = sys.argv[1:] or NAMES
    print_columns({name: column(name) for name in names})
    if "MLP" in names:
        megabytes = ", ".join(f"{one:.0f}" for one in side("long_run", "MLP")["megabytes"])
        print(f"\nMLP on defaults, resident MB after each 1,000 steps: {megabytes}")
    script = (
        "import time; t = time.perf_counter(); import tb_layerlens; print(time.perf_counter() - t)"
    )
    seconds = statistics.median(in_fresh_process("-c", script) for _ in range(5))
    print(f"\n`import tb_layerlens`: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    with steal_reported():
        main()
