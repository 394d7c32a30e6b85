"""Write the tab as one self-contained HTML page."""

import argparse
import math
import sys
from pathlib import Path

from tb_layerlens.records.names import printable

_MEGABYTE = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help="a run, or a folder of runs")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), help="default: %(default)s"
    )
    parser.add_argument(
        "--run", action="append", default=[], help="take only this run; may be repeated"
    )
    parser.add_argument(
        "--max-mb",
        type=_megabytes,
        default=9.5,
        help="show fewer steps until the page is this small (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from tb_layerlens.plugin.report import build_report

    report = build_report(args.logdir, int(args.max_mb * _MEGABYTE), args.run)
    args.output.write_bytes(report.page)
    notes = [f"{name} could not be read: {why}" for name, why in report.failures.items()]
    size = len(report.page) / _MEGABYTE
    if size > args.max_mb:
        notes.append(f"Even at its coarsest the page is over {args.max_mb:g} MB. Try --run.")
    elif report.is_reduced:
        notes.append(f"Steps were merged to stay under {args.max_mb:g} MB; see --max-mb.")
    for note in notes:
        print(f"layerlens: {printable(note)}", file=sys.stderr)
    runs = "1 run" if len(report.runs) == 1 else f"{len(report.runs)} runs"
    print(f"Wrote {printable(str(args.output))}: {runs}, {size:.1f} MB.")
    return 0


def _megabytes(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
    return size
