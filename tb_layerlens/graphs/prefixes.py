"""Finds the blocks of a flat model in its layers' names, as `conv2_block1` in ResNet50."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from tb_layerlens.graphs.diagram import GROUP, Box
from tb_layerlens.graphs.flow import Neighbours, reverse, sources_first

# A number belongs to a word that has none: MobileNetV2's blocks are `block_1`, not `block`.
_WORD: Final = re.compile(r"[^_.\-]+(?:(?<!\d)[_.\-]\d+(?![^_.\-]))?")
_MOST_WORDS: Final = 4
_FEWEST_MEMBERS: Final = 3


def group_by_prefix(boxes: Sequence[Box], sources: Neighbours, within: str) -> list[Box]:
    """`boxes`, with those that share a prefix and form one piece of the flow made a group."""
    targets = reverse(sources)
    position = {node: place for place, node in enumerate(sources_first(sources))}
    prefixes = [_prefixes(box) for box in boxes]
    group_of: dict[int, Box] = {}
    for words in range(_MOST_WORDS):
        sharing = defaultdict(list)
        for node, own in enumerate(prefixes):
            if node not in group_of and words < len(own):
                sharing[own[words]].append(node)
        for prefix, nodes in sharing.items():
            members = set(nodes)
            if (
                _FEWEST_MEMBERS <= len(members) < len(boxes)
                and _is_connected(members, sources, targets)
                and not _is_reentered(members, targets, position)
            ):
                group = Box(f"{within}{prefix}…", prefix, GROUP, children=[boxes[n] for n in nodes])
                group_of.update(dict.fromkeys(nodes, group))
    return list(dict.fromkeys(group_of.get(node, box) for node, box in enumerate(boxes)))


def _prefixes(box: Box) -> list[str]:
    name, mark, call = box.label.partition("#")
    is_automatic = re.sub(r"_\d+$|_", "", name).lower() == box.detail.lower()
    if box.layer is None or is_automatic:
        return []
    return [name[: word.end()] + mark + call for word in _WORD.finditer(name)][:_MOST_WORDS]


def _is_connected(members: set[int], sources: Neighbours, targets: Neighbours) -> bool:
    left = set(members)
    pending = [left.pop()]
    while pending:
        node = pending.pop()
        joined = left.intersection((*sources[node], *targets[node]))
        left -= joined
        pending += joined
    return not left


def _is_reentered(members: set[int], targets: Neighbours, position: dict[int, int]) -> bool:
    """Whether data leaves the members and comes back, which a closed group would show as a loop."""
    last = max(position[node] for node in members)
    outside = {target for node in members for target in targets[node]} - members
    pending = list(outside)
    while pending:
        node = pending.pop()
        for target in targets[node] if position[node] < last else ():
            if target in members:
                return True
            if target not in outside:
                outside.add(target)
                pending.append(target)
    return False
