"""Write the logged statistics as CSV: a row for each run, step and tensor."""

import argparse
import contextlib
import csv
import functools
import io
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from tb_layerlens.errors import LayerLensError
from tb_layerlens.records.names import KINDS, printable
from tb_layerlens.views.cells import inert

if TYPE_CHECKING:
    from tb_layerlens.reading.data import RunData

_COUNTS = ("count", "nan", "inf", "zero")
_VALUES = ("min", "max", "mean", "std", "norm")
_HEADER = ("run", "step", "name", "kind", *_COUNTS, *_VALUES, "flags")
_METRICS_HEADER = ("run", "step", "metric", "value")
_CELLS_AT_ONCE = 50_000
_UNREADABLE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help="a run's folder, or a folder of runs")
    parser.add_argument("-o", "--output", metavar="FILE", help="in place of the standard output")
    parser.add_argument(
        "--kind", action="append", choices=KINDS, help="only this kind; may be repeated"
    )
    parser.add_argument(
        "--layers", type=_pattern, default="", metavar="REGEX", help="only names that match"
    )
    parser.add_argument("--attempt", type=int, metavar="N", help="in place of the newest attempt")
    parser.add_argument(
        "--metrics", action="store_true", help="write the loss, the metrics and validation instead"
    )


def run(args: argparse.Namespace) -> int:
    from tb_layerlens.reading.run import data_of, some_runs

    found, status = some_runs(args.logdir, args.attempt), 0
    kinds = [kind for kind in KINDS if kind in (args.kind or KINDS)]
    with _opened(args.output) as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(_METRICS_HEADER if args.metrics else _HEADER)
        for name, logged in found.items():
            try:
                data = data_of(logged)
                own = _metrics(data) if args.metrics else _statistics(data, kinds, args.layers)
                label = inert(name)
                rows.writerows((label, *row) for row in own)
                notes = data.problems
            except LayerLensError as error:  # One bad run does not hold back the others.
                notes, status = [str(error)], _UNREADABLE
            for note in notes:
                print(printable(f"layerlens: {name}: {note}"), file=sys.stderr)
    return status


def _statistics(
    data: "RunData", kinds: Sequence[str], pattern: re.Pattern[str]
) -> Iterator[Sequence[object]]:
    names = {kind: [*filter(pattern.search, data.names(kind))] for kind in kinds}
    labels = {kind: [*map(inert, names[kind])] for kind in kinds}
    at_once = max(1, _CELLS_AT_ONCE // max(1, sum(map(len, names.values()))))
    columns = (*_COUNTS, *_VALUES, "flags")
    for start in range(0, len(data.steps), at_once):
        steps = data.steps[start : start + at_once]
        tables = {kind: data.table(kind, columns, names[kind], steps) for kind in kinds}
        for at, step in enumerate(steps):
            for kind, table in tables.items():
                cells = (table[column][:, at].tolist() for column in columns)
                for label, present, *row in zip(
                    labels[kind], table.present[:, at], *cells, strict=True
                ):
                    if present:
                        counts, values = map(int, row[: len(_COUNTS)]), row[len(_COUNTS) : -1]
                        yield step, label, kind, *counts, *values, _flag_names(int(row[-1]))


def _metrics(data: "RunData") -> list[tuple[int, str, float]]:
    rows = [
        (step, inert(name), value)
        for name, (steps, values) in data.curves.items()
        for step, value in zip(steps.tolist(), values.tolist(), strict=True)
    ]
    return sorted(rows, key=lambda row: row[0])


@functools.lru_cache
def _flag_names(bits: int) -> str:
    from tb_layerlens.records.measurement import Flag

    return " ".join(str(flag.name).lower() for flag in Flag if bits & flag)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a pattern ({error})") from None


def _opened(output: str | None) -> contextlib.AbstractContextManager[TextIO]:
    if output and output != "-":
        return open(output, "w", encoding="utf-8", newline="")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the console's, names must fit.
    return contextlib.nullcontext(sys.stdout)
