"""The routes of the Tensors view. A request names a source by its id, never by a path."""

from collections.abc import Mapping
from math import prod

from tb_layerlens.checkpoints.entries import Checkpoint, Region, is_numeric
from tb_layerlens.checkpoints.tensors import extent
from tb_layerlens.errors import NotLoggedError
from tb_layerlens.plugin.context import Context
from tb_layerlens.plugin.routing import BadRequestError, Download, Params, Route
from tb_layerlens.views.tensors import downloads, listing, tiles
from tb_layerlens.views.tensors.axes import in_layout_of
from tb_layerlens.views.tensors.sources import Checkpoints, Source, run_id, run_source

_REFERENCE = "reference_"
_CSV = "text/csv; charset=utf-8"


class TensorRoutes:
    """The routes under `tensors/`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._checkpoints = Checkpoints(context.roots, context.checkpoints)

    def handlers(self) -> Mapping[str, Route]:
        return {
            "tensors/sources": self._sources,
            "tensors/steps": self._steps,
            "tensors/list": self._list,
            "tensors/statistics": self._statistics,
            "tensors/changes": lambda params: {"changes": self._compared(params)},
            "tensors/summary": lambda params: {"summary": tiles.summary(self._shown(params))},
            "tensors/tile": self._tile,
            "tensors/download": self._download,
        }

    def has_content(self) -> bool:
        return self._checkpoints.exist()

    def _sources(self, params: Params) -> object:
        return {
            "runs": [{"id": run_id(run), "label": run} for run in self._context.runs()],
            "checkpoints": [
                {"id": source.id, "label": source.label}
                for source in self._checkpoints.sources().values()
            ],
        }

    def _steps(self, params: Params) -> object:
        stops = self._source(params, fresh=True).stops
        return {
            "stops": [
                {"step": step, "label": stop.label, "version": stop.version, "kinds": stop.kinds}
                for step, stop in stops.items()
            ]
        }

    def _list(self, params: Params) -> object:
        checkpoint = self._opened(params)
        rows = [listing.row(checkpoint, entry) for entry in checkpoint.entries]
        return {"format": checkpoint.format, "rows": rows}

    def _statistics(self, params: Params) -> object:
        return {"rows": listing.measure_from(self._opened(params), params.integer("start", 0))}

    def _tile(self, params: Params) -> object:
        shown = self._shown(params)
        region = _region(params, shown.shape)
        strides = tuple(params.integers("stride", low=1, high=2**56)) or (1,) * len(region)
        if len(strides) != len(region):
            raise BadRequestError(f"'stride' needs {len(region)} numbers, one for each axis.")
        shape = [-(-size // stride) for size, stride in zip(extent(region), strides, strict=True)]
        if prod(shape) > tiles.MOST_TILE_VALUES:
            raise BadRequestError(
                f"That is {prod(shape):,} values, and at most {tiles.MOST_TILE_VALUES:,} values "
                "can be taken at once. A download holds the whole tensor."
            )
        if set(strides) <= {1}:
            return {"shape": shape, **tiles.tile(shown, region)}
        _require_numbers(shown, "shrunk")
        return {"shape": shape, "values": tiles.shrunk(tiles.tensor_of(shown), region, strides)}

    def _download(self, params: Params) -> Download:
        title, checkpoint = self._title(params), self._opened(params)
        reference = self._title(params, _REFERENCE) if f"{_REFERENCE}source" in params else None
        if "tensor" not in params:
            changes = self._compared(params) if reference else ()
            stem = downloads.file_name(
                title, "tensors", *(["against " + reference] if reference else [])
            )
            chunks = downloads.list_csv(checkpoint, title, changes, reference)
            return Download(f"{stem}.csv", _CSV, chunks)
        shown, name = self._shown(params), checkpoint.entry(params.text("tensor")).name
        minus = [f"minus {reference}"] if reference else []
        stem = downloads.file_name(title, name, *minus)
        tiles.summary(shown)  # Finds damage now, while an error can still be sent.
        if params.choice("as", ("npy", "csv")) == "npy":
            _require_numbers(shown, "saved as .npy")
            chunks = downloads.npy(tiles.tensor_of(shown))
            return Download(f"{stem}.npy", "application/octet-stream", chunks)
        if len(shown.shape) > 1 and shown.shape[-1] > downloads.MOST_CSV_COLUMNS:
            raise BadRequestError(f"A CSV holds at most {downloads.MOST_CSV_COLUMNS:,} columns.")
        heading = f"{name} ({' '.join([title, *minus])})"
        return Download(f"{stem}.csv", _CSV, downloads.tensor_csv(heading, tiles.tensor_of(shown)))

    def _compared(self, params: Params) -> list[listing.Change]:
        reference, source = self._source(params, _REFERENCE), self._source(params)
        steps = params.integer(f"{_REFERENCE}step"), params.integer("step")
        return listing.changes(reference, steps[0], source, steps[1])

    def _source(self, params: Params, side: str = "", fresh: bool = False) -> Source:
        wanted = params.text(f"{side}source")
        if source := self._checkpoints.sources(fresh).get(wanted):
            return source
        for run in self._context.runs():
            if run_id(run) == wanted:
                attempts = params.texts(f"{side}attempt")[:1]
                named = Params([("run", run), *(("attempt", one) for one in attempts)])
                return run_source(run, self._context.run_data(named), *attempts)
        what = "reference" if side else "source"
        raise NotLoggedError(f"There is no such {what}. Its files may have been deleted.")

    def _title(self, params: Params, side: str = "") -> str:
        return self._source(params, side).stop(params.integer(f"{side}step")).label

    def _opened(self, params: Params, side: str = "") -> Checkpoint:
        return self._source(params, side).open(params.integer(f"{side}step"))

    def _shown(self, params: Params) -> tiles.Shown:
        """The tensor, or with a reference, the tensor minus that."""
        after = self._opened(params).entry(params.text("tensor"))
        if f"{_REFERENCE}source" not in params:
            return after
        name = params.text(f"{_REFERENCE}tensor", after.name)
        before = in_layout_of(after, self._opened(params, _REFERENCE).entry(name))
        if before.shape != after.shape:
            raise BadRequestError(
                f"{after.name!r} has the shape {after.shape} and its reference {before.shape}, "
                "so they cannot be subtracted."
            )
        for side in (before, after):
            _require_numbers(side, "subtracted")
        return tiles.Change(before, after)


def _require_numbers(shown: tiles.Shown, done: str) -> None:
    if not is_numeric(shown.dtype):
        raise BadRequestError(f"This tensor holds no numbers, so it cannot be {done}.")


def _region(params: Params, shape: tuple[int, ...]) -> Region:
    starts = params.integers("start") or [0] * len(shape)
    stops = params.integers("stop") or list(shape)
    bounds = list(zip(starts, stops, shape, strict=False))
    if not len(starts) == len(stops) == len(shape) or any(not a <= b <= n for a, b, n in bounds):
        raise BadRequestError(
            f"The region from {starts} to {stops} does not lie in a tensor of shape {list(shape)}."
        )
    return tuple(slice(start, stop) for start, stop, _ in bounds)
