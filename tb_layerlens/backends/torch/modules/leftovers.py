"""The batches that no update followed because of a NaN: skipped ones, and a loop's last one."""

import functools

from tb_layerlens.backends.torch.modules.observer import ModuleObserver
from tb_layerlens.backends.torch.modules.pending import Unfinished
from tb_layerlens.backends.torch.modules.step import Step
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.session import Session


class Leftovers:
    """Telling of one may run its passes again, so no graph that the loop needs may be waiting."""

    def __init__(self, observer: ModuleObserver, session: Session) -> None:
        self.has_skipped = False
        self._observer, self._session = observer, session
        self._pending = observer.setting.pending

    def tell_of_skipped(self, step: Step | None, *, all_are_left: bool = False) -> bool:
        """With `all_are_left`, no pending pass will be trained on. True if one was skipped."""
        if all_are_left:
            self._pending.notice_skipped(all_are_left=True)
        if step and (zeroed := step.skipped):
            step.skipped = None
            self._tell(zeroed, 1)
        if found := self._pending.take_skipped():
            self._tell(*found)
        return bool(found)

    def tell_of_last(self, step: Step, may_be_skipped: bool) -> None:
        """Where the loop has skipped others, its last batch is likely just one more."""
        self.tell_of_skipped(step)
        with step.own_work():
            step.set_aside()
        if may_be_skipped and (self.has_skipped or self._pending.were_left_for_validation):
            self.tell_of_skipped(step, all_are_left=True)
        else:
            self._session.end_broken_step(functools.partial(self._last_if_spoilt, step))

    def _tell(self, batch: Step | Unfinished, count: int) -> None:
        self.has_skipped = True
        self._session.skip_batches(functools.partial(self._observer.look_at, batch), count)

    def _last_if_spoilt(self, step: Step) -> ObservedStep | None:
        if step.skipped:
            return self._observer.look_at(step.skipped)
        observed = self._observer.look_at(self._pending.take())
        return observed if observed and self._session.shows_nan(observed) else None
