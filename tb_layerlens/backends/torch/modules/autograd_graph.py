"""What autograd's graph tells of a loss before its backward pass: whose it is, and its targets."""

from collections.abc import Container, Iterator, Sequence
from itertools import islice
from typing import Any

from tb_layerlens.backends.torch import private

_NODES_OF_A_LOSS = 8


def mark(outputs: Sequence[Any], owner: object, note: object) -> bool:
    """Ties `note` to the graph behind the outputs, for as long as that lives. False if none."""
    nodes = [one.grad_fn for one in outputs if one.grad_fn is not None]
    for node in nodes:
        node.metadata.setdefault(owner, []).append(note)
    return bool(nodes)


def reaches(losses: Sequence[Any], owner: object, parameters: Container[int]) -> bool:
    """Whether they depend on an output that `owner` marked, or on a parameter of these ids."""
    return any(
        owner in node.metadata or id(getattr(node, "variable", None)) in parameters
        for node in _nodes(losses)
    )


def notes(losses: Sequence[Any], owner: object) -> list[object]:
    """Those on the outputs that they depend on."""
    return [note for node in _nodes(losses) for note in node.metadata.get(owner, ())]


def targets_of(losses: Sequence[Any]) -> list[Any]:
    """Those that PyTorch's own loss functions have saved."""
    found = map(private.saved_target, islice(_nodes(losses), _NODES_OF_A_LOSS))
    return [one for one in found if one is not None]


def _nodes(tensors: Sequence[Any]) -> Iterator[Any]:
    """The nearest first."""
    waiting = [one.grad_fn for one in tensors if one.grad_fn is not None]
    seen = set(waiting)
    for node in waiting:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
