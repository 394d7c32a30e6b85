from tb_layerlens.records.measurement import Array, Work
from tb_layerlens.records.packed import Packed

def prepare(tasks: tuple[Work, ...], points: Array, spread_points: Array) -> object:
    """A batch of work. The points are those of the histograms' and of the spread's sample."""

def work(batch: object) -> None:
    """Takes tasks until none is left, without the interpreter lock. Threads may share a batch."""

def results(batch: object) -> list[Packed | None]:
    """Once all work has returned. None for a task that is not plain, or not finite."""
