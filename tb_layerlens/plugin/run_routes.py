"""The routes of the Overview and Layer views; docs/http.md describes them."""

import hashlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from tb_layerlens.errors import LayerLensError
from tb_layerlens.plugin.context import Context
from tb_layerlens.plugin.routing import BadRequestError, Query, Route
from tb_layerlens.reading.data import RunData
from tb_layerlens.records.format import MAX_SERIES, MAX_STEP
from tb_layerlens.records.names import ACTIVATION, KINDS, Key
from tb_layerlens.views import grid, histograms
from tb_layerlens.views.comparison import compare_runs
from tb_layerlens.views.findings import findings
from tb_layerlens.views.metrics import metrics_of
from tb_layerlens.views.outline import describe_layer, outline
from tb_layerlens.views.timeline import Window, timeline

GRID_COLUMNS = 512
GRID_ROWS = 512
HISTOGRAM_COLUMNS = 40
UNIT_COLUMNS = 96
MAX_COLUMNS = 4_096
MAX_CELLS = 2**22
MAX_BATCH = 32
_BATCHED = ("histograms", "statistics", "units")


class RunRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def handlers(self) -> Mapping[str, Route]:
        return {
            "run": self._run,
            "outline": lambda query: outline(self._context.run_data(query)),
            "findings": lambda query: findings(self._context.run_data(query)),
            "layer": self._layer,
            "heatmap": self._heatmap,
            "training": self._training,
            "statistics": self._statistics,
            "histograms": self._histograms,
            "units": self._units,
            "comparison": self._comparison,
            "batch": self._batch,
        }

    def has_content(self) -> bool:
        return bool(self._context.runs())

    def _run(self, query: Query) -> dict[str, Any]:
        data = self._context.run_data(query)
        every_step = Window(max(1, len(data.steps)), cursor=query.text("cursor", ""))
        described = repr((data.attempt, [*data.series], data.absences, [*data.snapshots]))
        return {
            "run": query.text("run"),
            "revision": data.revision,
            "outline_revision": hashlib.blake2b(
                ascii(described).encode(), digest_size=8
            ).hexdigest(),
            "attempt": data.attempt,
            "attempts": data.attempts,
            "problems": data.problems,
            "steps": timeline(data, every_step, {}, lambda steps, stride: {}),
        }

    def _layer(self, query: Query) -> object:
        return describe_layer(self._context.run_data(query), query.text("layer"))

    def _heatmap(self, query: Query) -> object:
        kind = query.choice("kind", KINDS)
        metric = query.choice("metric", metrics_of(kind))
        window = _window(query, GRID_COLUMNS)
        rows = query.integer("rows", GRID_ROWS, low=1, high=MAX_SERIES)
        if rows * window.columns > MAX_CELLS:
            raise BadRequestError(f"rows × columns is over the limit of {MAX_CELLS:,} cells.")
        other = self._other(query) if "compare" in query else None
        return grid.heatmap(self._context.run_data(query), kind, metric, window, rows, other)

    def _training(self, query: Query) -> object:
        return grid.training(self._context.run_data(query), _window(query, GRID_COLUMNS))

    def _statistics(self, query: Query) -> object:
        data, key = self._tensor(query, query.choice("kind", KINDS))
        return grid.statistics(data, key, _window(query, GRID_COLUMNS))

    def _histograms(self, query: Query) -> object:
        data, key = self._tensor(query, query.choice("kind", KINDS))
        return histograms.histograms(data, key, _window(query, HISTOGRAM_COLUMNS))

    def _units(self, query: Query) -> object:
        data, key = self._tensor(query, ACTIVATION)
        return histograms.units(data, key, _window(query, UNIT_COLUMNS))

    def _comparison(self, query: Query) -> object:
        return compare_runs(self._context.run_data(query), self._other(query))

    def _batch(self, query: Query) -> list[dict[str, object]]:
        """A layer's charts at once, since TensorBoard closes each connection after one answer."""
        requests = [text.partition("?") for text in query.texts("get")]
        if len(requests) > MAX_BATCH:
            raise BadRequestError(f"A batch may hold at most {MAX_BATCH} requests.")
        answers: list[dict[str, object]] = []
        for route, _, params in requests:
            handler = self.handlers()[Query({"route": route}).choice("route", _BATCHED)]
            try:
                answers.append({"answer": handler(Query(parse_qsl(params, True)))})
            except LayerLensError as error:
                answers.append({"error": str(error)})
        return answers

    def _other(self, query: Query) -> RunData:
        return self._context.run_data(Query({"run": query.text("compare")}))

    def _tensor(self, query: Query, kind: str) -> tuple[RunData, Key]:
        data, key = self._context.run_data(query), Key(query.text("name"), kind)
        if key not in data.series:
            raise data.not_logged(key, 0)
        return data, key


def _window(query: Query, columns: int) -> Window:
    first = query.integer("first", 0, high=MAX_STEP)
    return Window(
        query.integer("columns", columns, low=1, high=MAX_COLUMNS),
        first,
        query.integer("last", MAX_STEP, low=first, high=MAX_STEP),
        query.text("cursor", ""),
    )
