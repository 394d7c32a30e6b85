"""The optimizers that train a model, and when their steps make up one step of the training."""

import functools
import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tb_layerlens.backends.torch.modules.tree import ModuleTree, Weight
from tb_layerlens.backends.torch.optimizers import counts_of, parameters_of
from tb_layerlens.capture.protocols import Counts


class Optimizers:
    """A step is a round in which each has its turn. If one comes twice, it alone counts steps."""

    def __init__(self, tree: ModuleTree, given: Sequence[Any]) -> None:
        self._tree = tree
        self._known: list[Any] = [weakref.ref(_innermost(one)) for one in given]
        """The one that numbers the steps comes first."""
        self._awaited = list(self._known)
        self._is_told = bool(given)
        self._foreign: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searched_for: set[Weight] = set()
        self._counts: dict[Any, int] | None = None
        self._are_missing: bool | None = None
        self._rounds = 0
        self._turns: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        """The round of each one's last turn, and how many had passed since the turn before."""
        self._strangers_held: dict[str, bool] = {}

    @property
    def primary(self) -> Any:
        return next(iter(_alive(self._known)), None)

    def known(self) -> list[Any]:
        return _alive(self._known)

    def claim(self, optimizer: Any, has_gradients: bool) -> bool:
        """Whether it trains the model. `has_gradients` says that the model awaits an optimizer."""
        if any(one() is optimizer for one in self._known):
            return True
        if optimizer not in self._foreign:
            self._tree.refresh()
        if not (own := self.held_by([optimizer])):
            # One that was made for an earlier copy of the model is the training's all the same.
            is_idle = all(one.grad is None for one in parameters_of(optimizer))
            if not (has_gradients and is_idle and self.primary is None):
                self._foreign.add(optimizer)
                return False
        replaced = [one for one in _alive(self._known) if own & self.held_by([one])]
        is_new_start = any(one is self.primary for one in replaced) and not self._is_told
        self._known = [one for one in self._known if one() not in (None, *replaced)]
        self._known.insert(0 if is_new_start else len(self._known), weakref.ref(optimizer))
        self._awaited = [one for one in self._awaited if one in self._known]
        self._awaited.append(weakref.ref(optimizer))
        return True

    def completes_a_round(self, stepped: Sequence[Any]) -> bool:
        return all(one in stepped for one in _alive(self._awaited))

    def count_alone(self, optimizer: Any) -> None:
        """From now on each of its steps ends one, and the others join the step that is open."""
        self._awaited = [weakref.ref(optimizer)]
        self._known.sort(key=lambda one: one() is not optimizer)

    def end_round(self, stepped: Sequence[Any]) -> int:
        """In how many rounds one that had no turn in this one should have its next. Else 0."""
        now = self._rounds = self._rounds + 1
        for one in stepped:
            self._turns[one] = now, now - self._turns.get(one, (now, 0))[0]
        waits = (last + gap - now for last, gap in self._turns.values() if last < now)
        return max([0, *waits])

    def note_late_turn(self, optimizer: Any) -> bool:
        """Of one that came after its round had ended. False if that turn is known already.

        If it came in the round before too, later rounds wait for it.
        """
        last = self._turns.get(optimizer, (-1, 0))[0]
        self._turns[optimizer] = self._rounds, 0
        if last == self._rounds - 1 and optimizer not in _alive(self._awaited):
            self._awaited.append(weakref.ref(optimizer))
        return last != self._rounds

    def never_updated(self, stepped: Sequence[Any]) -> set[Weight]:
        """The weights that only optimizers hold that have not had a turn yet."""
        known = self.known()
        idle = [one for one in known if not (one in self._turns or one in stepped or one.state)]
        others = [one for one in known if one not in idle]
        return self.held_by(idle) - self.held_by(others) if idle else set()

    def unheld_among(self, strangers: Mapping[str, Sequence[Any]]) -> list[str]:
        """Of modules outside the model, by their parameters: those that get gradients in vain."""
        graded = [name for name, own in strangers.items() if any(p.grad is not None for p in own)]
        is_new = any(name not in self._strangers_held for name in graded)
        holders = _all_optimizers() if is_new else self.known() if graded else ()
        held = {id(p) for one in holders for p in parameters_of(one)}
        for name in graded:
            is_held = any(id(p) in held for p in strangers[name])
            self._strangers_held[name] = is_held or self._strangers_held.get(name, False)
        return [name for name in graded if self.primary and not self._strangers_held[name]]

    def held_by(self, optimizers: Sequence[Any]) -> set[Weight]:
        ours = self._tree.parameters
        return {ours[id(p)] for one in optimizers for p in parameters_of(one) if id(p) in ours}

    def unheld(self) -> set[Weight]:
        """The weights that no optimizer of this process holds. Frozen ones may just be waiting."""
        left = set(self._tree.parameters.values()) - self.held_by(self.known())
        if left - self._searched_for:
            self._searched_for |= left
            for one in _all_optimizers():
                if found := left & self.held_by([one]):
                    left -= found
                    self._known.append(weakref.ref(one))
                    self._awaited.append(weakref.ref(one))
        return left

    def are_missing(self) -> bool:
        """Whether none in this process holds any of the weights. It gives none a turn."""
        if self.primary is None and self._are_missing is None:
            self._are_missing = not self.held_by(_all_optimizers())
        return self.primary is None and bool(self._are_missing)

    @functools.cached_property
    def may_hold_copies(self) -> bool:
        """Whether one that we were given holds other tensors than the model's weights."""
        if not self._is_told or self._tree.is_sharded:
            return False
        held = (id(p) for one in self.known() for p in parameters_of(one))
        return not all(one in self._tree.parameters for one in held)

    def counts(self) -> Counts:
        return dict(self._counts or {})

    def read_count(self) -> None:
        """Before the first update. Reading it later would wait for a device."""
        if self._counts is None and (primary := self.primary) is not None:
            steps = max(map(float, counts_of(primary)), default=0)
            self._counts = {weakref.ref(primary): int(steps)}

    def note_update(self, optimizer: Any) -> None:
        """Plain SGD keeps no count, so that nothing could be resumed from ours."""
        if self._counts and (key := weakref.ref(optimizer)) in self._counts:
            self._counts[key] += 1
            if self._counts[key] == 1 and not any("step" in s for s in optimizer.state.values()):
                self._counts = {}


def _alive(references: Sequence[Any]) -> list[Any]:
    return [one for reference in references if (one := reference()) is not None]


def _is_a_wrapper(optimizer: Any) -> bool:
    """As those of Lightning and Accelerate, whose own steps call no hook."""
    return "param_groups" not in vars(optimizer)


def _innermost(optimizer: Any) -> Any:
    while _is_a_wrapper(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _all_optimizers() -> list[Any]:
    """PyTorch keeps no list of them, and a generator's has not stepped when its critic's does."""
    found = (one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer))
    return [one for one in found if not _is_a_wrapper(one)]
