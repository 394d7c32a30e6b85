"""How large a graph may be. Graphs come from other people's files, so each reader checks."""

from typing import Final

from tb_layerlens.errors import LayerLensError

MAX_GRAPH_BYTES: Final = 256 * 2**20
MAX_OPS: Final = 300_000
"""Counted with every function call expanded."""
MAX_LINKS: Final = 1_500_000
MAX_LAYER_NODES: Final = 50_000
MAX_DEPTH: Final = 48
"""Of groups within groups, and of functions calling functions."""


class GraphError(LayerLensError):
    """A graph is malformed, empty or past a limit; the message says which."""


def check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise GraphError(f"This graph has more than {limit:,} {things}, the most that is shown.")
