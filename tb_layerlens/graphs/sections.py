"""Cuts a group that is too large to read into sections, where the fewest tensors cross."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Final

from tb_layerlens.graphs.diagram import GROUP, Box
from tb_layerlens.graphs.flow import Neighbours, branch_by_branch

_MOST_SECTIONS: Final = 30
_SECTION_SIZES: Final = (20, 50, 100, 500, 1_000, 5_000, 20_000)
_SMALLEST_BLOCK: Final = 4
_MOST_TENSORS_BETWEEN_BLOCKS: Final = 3


def cut_into_sections(boxes: Sequence[Box], sources: Neighbours, find_blocks: bool) -> list[Box]:
    """`boxes` as fewer groups: the repeating blocks if asked and there are any, else even runs."""
    order = branch_by_branch(sources)
    crossing = _crossing(order, sources)
    is_merge = [len(sources[node]) > 1 for node in order]
    blocks = _block_ends(crossing, is_merge) if find_blocks else []
    ends = blocks or _even_ends(crossing)
    sections = []
    for start, end in pairwise([0, *ends]):
        members = [boxes[node] for node in order[start:end]]
        if len(members) >= _SMALLEST_BLOCK:
            members = [_section(members, bool(blocks) and is_merge[end - 1])]
        sections += members
    return sections


def _crossing(order: Sequence[int], sources: Neighbours) -> list[int]:
    """For each place in `order`, how many nodes before it are still needed from there on."""
    last_use = {source: place for place, node in enumerate(order) for source in sources[node]}
    change = [0] * (len(order) + 1)
    for place, node in enumerate(order):
        if last_use.get(node, -1) > place:
            change[place + 1] += 1
            change[last_use[node] + 1] -= 1
    return list(accumulate(change))


def _block_ends(crossing: Sequence[int], is_merge: Sequence[bool]) -> list[int]:
    """A block ends where its branches have merged: after an Inception module, or a NASNet cell."""
    count = len(is_merge)
    for tensors in range(1, _MOST_TENSORS_BETWEEN_BLOCKS + 1):
        ends = [0]
        for end in range(1, count):
            if is_merge[end - 1] and crossing[end] <= tensors and end - ends[-1] >= _SMALLEST_BLOCK:
                ends.append(end)
        ends.append(count)
        if max(end - start for start, end in pairwise(ends)) <= count / 2:
            return ends[1:]
    return []


def _even_ends(crossing: Sequence[int]) -> list[int]:
    count = len(crossing) - 1
    size = next((s for s in _SECTION_SIZES if count <= s * _MOST_SECTIONS), _SECTION_SIZES[-1])
    slack = size // 4
    return [
        min((crossing[end], abs(end - aim), end) for end in range(aim - slack, aim + slack + 1))[2]
        for aim in range(size, count - slack - 1, size)
    ] + [count]


def _section(members: list[Box], ends_in_merge: bool) -> Box:
    first, last = members[0], members[-1]
    label = f"… {last.label}" if ends_in_merge else _span(first.label, last.label)
    return Box(f"{first.name} … {last.name}", label, GROUP, children=members)


def _span(first: str, last: str) -> str:
    """`dense_20 … 39`: the last name without the words it shares with the first."""
    first, last = first.removeprefix("… ").partition(" … ")[0], last.rpartition("… ")[2]
    stem, _, number = last.rpartition("_")
    return f"{first} … {number if stem and number.isdigit() and first.startswith(stem) else last}"
