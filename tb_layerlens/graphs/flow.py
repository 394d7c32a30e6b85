"""Walks over a directed graph whose nodes are numbers. None recurses, and all survive cycles."""

from collections.abc import Iterable, Sequence

Neighbours = Sequence[Sequence[int]]


def reverse(neighbours: Neighbours) -> list[list[int]]:
    opposite: list[list[int]] = [[] for _ in neighbours]
    for node, others in enumerate(neighbours):
        for other in others:
            opposite[other].append(node)
    return opposite


def reach(starts: Iterable[int], neighbours: Neighbours) -> set[int]:
    """`starts`, and every node that they lead to."""
    reached = set(starts)
    pending = list(reached)
    while pending:
        for other in neighbours[pending.pop()]:
            if other not in reached:
                reached.add(other)
                pending.append(other)
    return reached


def sources_first(sources: Neighbours, starts: Iterable[int] = ()) -> list[int]:
    """All nodes, each after its sources; what `starts` need comes first."""
    order: list[int] = []
    seen = [False] * len(sources)
    for start in (*starts, *range(len(sources))):
        if seen[start]:
            continue
        seen[start] = True
        stack = [(start, iter(sources[start]))]
        while stack:
            for source in stack[-1][1]:
                if not seen[source]:
                    seen[source] = True
                    stack.append((source, iter(sources[source])))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def branch_by_branch(sources: Neighbours) -> list[int]:
    """An order that finishes each block before starting anything that only the next one needs.

    Execution order would not do: Keras interleaves the branches of neighbouring blocks.
    """
    depth = [0] * len(sources)
    for node in sources_first(sources):
        depth[node] = 1 + max((depth[source] for source in sources[node]), default=0)
    deepest_first = [sorted(own, key=depth.__getitem__, reverse=True) for own in sources]
    ends = [node for node, targets in enumerate(reverse(sources)) if not targets]
    return sources_first(deepest_first, ends)
