"""Adds groups to a diagram until none has more members than can be read, or laid out, at once."""

from collections.abc import Sequence
from typing import Final

from tb_layerlens.graphs.diagram import GROUP, Box, Link
from tb_layerlens.graphs.prefixes import group_by_prefix
from tb_layerlens.graphs.sections import cut_into_sections

MOST_MEMBERS: Final = 64
_FEW_MEMBERS: Final = 14


def subdivide(root: Box, links: Sequence[Link], of_layers: bool) -> None:
    pending = [(root, [link for link in links if not link.control], "")]
    while pending:
        group, inner, within = pending.pop()
        if of_layers and len(group.children) > _FEW_MEMBERS:
            group.children = group_by_prefix(
                group.children, _sources(group.children, inner), within
            )
        while len(group.children) > MOST_MEMBERS:
            group.children = _in_sections(group.children, inner, of_layers)
        holder = _holders(group.children)
        links_of: list[list[Link]] = [[] for _ in group.children]
        for link in inner:
            if holder[link.source] == holder[link.target]:
                links_of[holder[link.source]].append(link)
        pending += [
            (child, own, f"{child.name}/" if child.layer else within)
            for child, own in zip(group.children, links_of, strict=True)
            if child.role == GROUP
        ]


def _in_sections(boxes: list[Box], links: Sequence[Link], of_layers: bool) -> list[Box]:
    inputs = [box for box in boxes if box.role == "input"]
    losses = [box for box in boxes if box.role == "loss"]
    if len(inputs) + len(losses) > _FEW_MEMBERS:
        inputs, losses = [], []
    # Where data comes from and where it ends are landmarks, and stay in sight.
    rest = [box for box in boxes if box not in inputs and box not in losses]
    return [*inputs, *cut_into_sections(rest, _sources(rest, links), of_layers), *losses]


def _holders(boxes: Sequence[Box]) -> dict[Box, int]:
    return {leaf: index for index, box in enumerate(boxes) for leaf in box.leaves()}


def _sources(boxes: Sequence[Box], links: Sequence[Link]) -> list[list[int]]:
    """For each of `boxes`, which of the others feed something in it."""
    holder = _holders(boxes)
    sources: list[dict[int, None]] = [{} for _ in boxes]
    for link in links:
        source, target = holder.get(link.source), holder.get(link.target)
        if source is not None and target is not None and source != target:
            sources[target][source] = None
    return [list(own) for own in sources]
