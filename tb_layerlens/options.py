"""The options of recording, checked where they are given."""

import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tb_layerlens import storage
from tb_layerlens.records.format import MAX_STEP

Every = int | Literal["epoch"] | None
Selection = re.Pattern[str] | Callable[[str], object] | None
LayerFilter = str | Selection

DEFAULT_EXAMPLES = 2
DEFAULT_SNAPSHOT_BYTES = 2**30


@dataclass(frozen=True)
class Options:
    location: str
    every: Every
    layers: Selection
    examples: int
    max_snapshot_bytes: int
    trace_nan: bool
    initial_step: int | None
    strict: bool


def selects(layers: Selection, name: str) -> bool:
    if isinstance(layers, re.Pattern):
        return layers.search(name) is not None
    return layers is None or bool(layers(name))


def checked_options(
    log_dir: storage.PathLike,
    *,
    every: Every = None,
    layers: LayerFilter = None,
    examples: int = DEFAULT_EXAMPLES,
    max_snapshot_bytes: float = DEFAULT_SNAPSHOT_BYTES,
    trace_nan: bool = True,
    initial_step: int | None = None,
    strict: bool = False,
) -> Options:
    if every is not None and every != "epoch":
        advice = 'Pass a number of steps, "epoch", or None for gaps that widen'
        if isinstance(every, str):
            raise ValueError(f"every={every!r} is not known. {advice}.")
        every = whole_number("every", every, 1, advice)
    if initial_step is not None:
        advice = "Pass the number of batches trained so far, or None to ask the optimizer"
        initial_step = whole_number("initial_step", initial_step, 0, advice)
    if isinstance(max_snapshot_bytes, float) and max_snapshot_bytes.is_integer():
        max_snapshot_bytes = int(max_snapshot_bytes)  # As in 5e8.
    return Options(
        _location(log_dir),
        every,
        _layer_filter(layers),
        whole_number("examples", examples, 0, "Pass how many examples a snapshot keeps, or 0"),
        whole_number(
            "max_snapshot_bytes",
            max_snapshot_bytes,
            0,
            "Pass a number of bytes, or 0 for no snapshots",
            most=2**63,
        ),
        _switch("trace_nan", trace_nan),
        initial_step,
        _switch("strict", strict),
    )


def whole_number(name: str, value: object, least: int, advice: str, most: int = MAX_STEP) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, but is {value!r}. {advice}.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, but is {value!r}. {advice}.")
    return int(value)


def _switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _location(log_dir: object) -> str:
    advice = 'Pass a folder, such as "logs/run1"'
    if not isinstance(log_dir, str | os.PathLike):
        raise TypeError(f"log_dir must be a path, but is {log_dir!r}. {advice}.")
    if not os.fspath(log_dir):
        raise ValueError(f"log_dir is empty: {log_dir!r}. {advice}.")
    location = storage.locate(log_dir)
    storage.check_driver(location)
    if os.path.isfile(location):
        raise ValueError(f"log_dir {os.fspath(log_dir)!r} is a file. {advice}.")
    return location


def _layer_filter(layers: LayerFilter) -> Selection:
    advice = 'Pass a regular expression such as "conv|dense", a function of the name, or None'
    if isinstance(layers, str):
        try:
            return re.compile(layers)
        except re.error as error:
            raise ValueError(f"layers={layers!r} is not a pattern ({error}). {advice}.") from None
    is_layer = hasattr(layers, "trainable_weights")  # Callable, but not on a name.
    if is_layer or not (layers is None or isinstance(layers, re.Pattern) or callable(layers)):
        raise TypeError(f"layers cannot be {layers!r}. {advice}.")
    return layers
