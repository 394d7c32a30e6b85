"""The passes that no backward pass has followed yet, and those that the loop skipped for a NaN."""

import contextlib
import copy
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.backends.torch.arrays import send_for
from tb_layerlens.backends.torch.modules import autograd_graph
from tb_layerlens.backends.torch.modules.replay import KeptPass


class Unfinished(NamedTuple):
    """The passes over a batch that got no backward pass."""

    passes: Sequence[KeptPass]
    targets: Sequence[Any]
    value: float
    """What they gave that is not finite."""
    modules: Sequence[Any]
    """Held in case the loop ends and frees all of them."""


@dataclass(eq=False)
class _Pass:
    original: weakref.ref[KeptPass]
    """It lives as long as the pass's graph."""
    kept: KeptPass
    module: Any
    results: list[Any] = field(default_factory=list)
    targets: list[Any] = field(default_factory=list)

    def shrink(self) -> None:
        """Keeps only the largest value of each result, since minus infinity may be a mask's."""
        results, self.results = self.results, []
        with contextlib.suppress(Exception), private.without_modes():
            self.results = [one.amax() if one.ndim else one for one in results]


class PendingPasses:
    """A step of one pass has no result read. Others' are read once later work is queued."""

    def __init__(self) -> None:
        self.skipped = 0
        """How many batches have been left behind with a result that is not finite."""
        self._first_skipped: Unfinished | None = None
        self._passes: list[_Pass] = []
        self._unread: tuple[Sequence[_Pass], Callable[[], float]] | None = None

    @property
    def were_left_for_validation(self) -> bool:
        return any(not (one.kept.was_in_eval or one.module.training) for one in self._passes)

    def add(self, kept: KeptPass) -> None:
        self.notice_skipped()
        if self._passes:
            self._passes[-1].shrink()
        self._passes.append(_Pass(weakref.ref(kept), copy.copy(kept), kept.node.module))

    def note(self, results: Sequence[Any], targets: Sequence[Any] = ()) -> None:
        """What the latest pass gave, or a loss module after it."""
        for last in self._passes[-1:]:
            last.results += (private.local_part(x.detach()) for x in results if _is_trained_on(x))
            last.targets = [one.detach() for one in targets] or last.targets

    def go_back(self, losses: Sequence[Any], owner: object) -> Callable[[], None]:
        """Call the result after the backward pass. Spoilt passes that it has not reached stay."""
        self.notice_skipped()
        earlier, self._passes = self._passes[:-1], []
        largest = _send_for_largest(earlier)

        def keep_unreached() -> None:
            if not largest() < math.inf:
                reached = autograd_graph.notes(losses, owner)
                self._passes += (one for one in earlier if one.original() not in reached)

        return keep_unreached

    def notice_skipped(self, *, all_are_left: bool = False) -> None:
        """Those whose graphs went together are the passes over one batch."""
        left = [one for one in self._passes if all_are_left or one.original() is None]
        if left:
            self._passes = [one for one in self._passes if one not in left]
            self._read()
            self._unread = left, _send_for_largest([one for one in left if one.kept.is_training])
            if all(result.is_cpu for one in left for result in one.results):
                self._read()

    def take_skipped(self) -> tuple[Unfinished, int] | None:
        """The first of them, and their number."""
        self._read()
        first, count = self._first_skipped, self.skipped
        self._first_skipped, self.skipped = None, 0
        return (first, count) if first else None

    def take(self) -> Unfinished:
        passes, self._passes = self._passes, []
        return _unfinished(passes, math.nan)

    def clear(self) -> None:
        self._passes = []

    def _read(self) -> None:
        unread, self._unread = self._unread, None
        if unread and not (value := unread[1]()) < math.inf:
            self.skipped += 1
            self._first_skipped = self._first_skipped or _unfinished(unread[0], value)


def _send_for_largest(passes: Sequence[_Pass]) -> Callable[[], float]:
    for one in passes:
        one.shrink()
    if peaks := [peak for one in passes for peak in one.results]:
        # They may lie on several devices.
        with contextlib.suppress(Exception), private.without_modes():
            return send_for(torch.stack([peak.float() for peak in peaks]).max())
    return send_for(0.0)


def _unfinished(passes: Sequence[_Pass], value: float) -> Unfinished:
    targets = [target for one in passes for target in one.targets]
    return Unfinished([one.kept for one in passes], targets, value, [one.module for one in passes])


def _is_trained_on(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and tensor.numel() > 0
    return bool(is_dense and tensor.requires_grad and tensor.is_floating_point())
