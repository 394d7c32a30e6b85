"""What `attach` gives: the handle on the logging of a PyTorch loop."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from typing import Any

from tb_layerlens.backends.torch.modules import interception
from tb_layerlens.backends.torch.modules.following import LoopFollower
from tb_layerlens.backends.torch.modules.observer import ModuleObserver
from tb_layerlens.backends.torch.modules.stepping import Stepping
from tb_layerlens.backends.torch.modules.tree import ModuleTree
from tb_layerlens.capture.handle import Handle
from tb_layerlens.capture.session import Session
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options
from tb_layerlens.records.curves import VALIDATION_PREFIX
from tb_layerlens.records.start import Start

_open: list["Lens"] = []


class Lens(Handle):
    """The logging of one training. It ends with `close`, the `with` block, or the program."""

    def __init__(
        self,
        module: Any,
        options: Options,
        optimizers: Sequence[Any] = (),
        eager: bool = False,
        counts_turns: bool = False,
        about: Start | None = None,
    ) -> None:
        self._tree = tree = ModuleTree(module)
        for earlier in list(_open):  # As in a notebook's cell that is run again, or in a sweep.
            earlier._follower.let_go_of_model()
            if earlier._tree.root.module in (None, tree.root.module):
                earlier.close()
        failures, observer = Failures(options.strict), ModuleObserver(tree, options, optimizers)
        session = Session(observer.recorder, options, failures, tree.root.module, about=about)
        super().__init__(session, failures)
        self._process = os.getpid()
        self._steps = Stepping(observer, session, eager, counts_turns)
        self._follower: LoopFollower = LoopFollower(observer, session, failures, self._steps)
        self._steps.prepare()
        self._shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        interception.add(self._follower)
        _open.append(self)
        atexit.register(self.close)
        if multiprocessing.parent_process():  # A forked worker does not run `atexit`.
            multiprocessing.util.Finalize(self, _close_all, exitpriority=0)
        if self._shell:
            self._shell.events.register("post_run_cell", self._after_cell)

    def log(self, **numbers: Any) -> None:
        """Adds numbers of your own to the run's curves, at the step that was trained last.

        lens.log(val_loss=0.31)
        """
        if not self._is_closed:
            self._follower.notice_update()
        super().log(**{k: v.detach() if hasattr(v, "detach") else v for k, v in numbers.items()})
        if not self._is_closed and any(name.startswith(VALIDATION_PREFIX) for name in numbers):
            self._follower.validation.end()
            self._session.end_validation()

    def _begin_epoch(self) -> None:
        self._session.begin_epoch()
        self._steps.prepare()

    def _after_cell(self, result: Any) -> None:
        """A notebook's process lives on, and its tab should not wait for that to end."""
        with self._failures.guard("write the logs"):
            self._follower.notice_update()
            self._follower.validation.end()
            if result and result.error_in_exec:
                self._follower.break_off(has_failed=True)
            self._session.flush()

    def _close(self, has_failed: bool) -> None:
        if self._is_closed or os.getpid() != self._process:
            return
        interception.remove(self._follower)
        _open.remove(self)
        atexit.unregister(self.close)
        if self._shell:
            self._shell.events.unregister("post_run_cell", self._after_cell)
        try:
            self._follower.stop(has_failed)
        finally:
            super()._close(has_failed)


def _close_all() -> None:
    for lens in list(_open):
        lens.close()
