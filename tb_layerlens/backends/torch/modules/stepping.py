"""The step that a followed loop is in, and the telling of its beginning and end to the session."""

import threading
from typing import Any

import torch

from tb_layerlens.backends.torch.modules.observer import ModuleObserver
from tb_layerlens.backends.torch.modules.step import Step
from tb_layerlens.backends.torch.modules.tree import Node
from tb_layerlens.capture.session import Session


class Stepping:
    """With `counts_turns`, a step counts for as many as there were optimizers' turns in it."""

    def __init__(
        self, observer: ModuleObserver, session: Session, eager: bool, counts_turns: bool
    ) -> None:
        self.step: Step | None = None
        self.has_stepped = False
        self.trains_in_eval = True
        self.thread = threading.get_ident()
        self.entry: Node | None = None
        """The module that training calls first."""
        self._observer, self._session = observer, session
        self._optimizers = observer.setting.optimizers
        self._eager, self._counts_turns = eager, counts_turns
        self._may_log = False
        self._late_turns = 0
        self._stance: Any = None

    def prepare(self) -> None:
        """Compiled code is entered before any event of its step."""
        self._may_log = True
        self._set_stance(self._eager and self._session.is_due)

    def stop_preparing(self) -> None:
        self._eager = False
        self._set_stance(eager=False)

    def current(self, has_run: bool) -> Step:
        """Begins one if there is none. `has_run` says that its forward pass is over."""
        if self.step is None:
            self.thread, self._observer.has_run = threading.get_ident(), has_run
            # A pass that counted as validation has gone unseen, unlike one in compiled code.
            is_missed = has_run and self.entry is not None
            self._session.begin_step(self._may_log and not is_missed)
            self.step = self._observer.step
        return self.step

    def takes_late_turn(self, optimizer: Any) -> bool:
        """Whether its turn belongs to the step that has ended. One begun by it cannot be logged."""
        is_late = self.has_stepped and not self.step and optimizer is not self._optimizers.primary
        self._late_turns += is_late and self._optimizers.note_late_turn(optimizer)
        return is_late

    def cancel(self, *, keeps_logging: bool = True) -> None:
        self.step = None
        self._session.cancel_step(has_begun=False)
        self._may_log &= keeps_logging

    def end(self) -> None:
        assert self.step
        step, self.step = self.step, None
        self._observer.setting.pending.clear()
        self.has_stepped, self.trains_in_eval = True, step.is_in_eval
        if primary := self._optimizers.primary:
            self._session.describe_start(optimizer=type(primary).__name__)
        turns, self._late_turns = max(len(step.stepped), 1) + self._late_turns, 0
        try:
            self._session.end_step(None, turns if self._counts_turns else 1)
        finally:
            self.prepare()

    def end_if_complete(self, step: Step) -> None:
        if step.heard:
            with step.own_work():
                self._optimizers.unheld()  # It finds the optimizers that are yet to have a turn.
        if self._optimizers.completes_a_round(step.stepped):
            step.awaits_copying = self._optimizers.may_hold_copies
            if not step.awaits_copying:
                self.end()

    def split(self, step: Step) -> Step:
        """Ends a round that waited in vain. What has run since belongs to the next."""
        rest = step.take_rest()
        self.end()
        self._may_log = False
        step = self.current(has_run=True)
        step.phases += rest
        return step

    def _set_stance(self, eager: bool) -> None:
        if eager and self._stance is None:
            self._stance = torch.compiler.set_stance("force_eager")
        elif not eager and self._stance is not None:
            stance, self._stance = self._stance, None
            stance.__exit__(None, None, None)
