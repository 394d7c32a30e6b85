"""The findings that a training tells of: worked out beside it, and each told once."""

import _thread
import contextlib
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from queue import SimpleQueue

from tb_layerlens import storage
from tb_layerlens.errors import LayerLensError
from tb_layerlens.findings.diagnose import find
from tb_layerlens.findings.finding import NOTE, Finding
from tb_layerlens.reading.index import RunIndex, list_run
from tb_layerlens.records import format
from tb_layerlens.records.names import printable
from tb_layerlens.views import stored_summary
from tb_layerlens.views.summary import summarize

_MOST_PRINTED = 3
_FIRST_GAP = 8
# Judging takes one part in so many of the training's time; more if somebody acts on the findings.
_SHARE, _SHARE_IF_AWAITED = 300, 10
# In a loop of short trainings, an ending is judged when the run has grown by this much.
_GROWTH_IN_A_LOOP = 1.25
# They tell of one fault of the whole model, at a layer that can change as training goes on.
_OF_THE_WORST_LAYER = ("update_too_large", "activation_growth", "attention_collapse")


class _Judgement:
    """One that runs on another thread. Wherever a Ctrl-C strikes a wait, it can be repeated."""

    def __init__(self, judge: Callable[[], Sequence[Finding]]) -> None:
        self.outcome: Sequence[Finding] | BaseException | None = None
        self._done = SimpleQueue[None]()
        _thread.start_new_thread(self._run, (judge,))

    def _run(self, judge: Callable[[], Sequence[Finding]]) -> None:
        try:
            self.outcome = judge()
        except BaseException as error:
            self.outcome = error
        self._done.put(None)

    def wait(self) -> None:
        if self.outcome is None:
            self._done.get()


class Reporter:
    """The judge of one folder, across the trainings of one model. One thread may use it."""

    def __init__(self, location: str) -> None:
        self.findings: Sequence[Finding] = ()
        """As of the last judgement."""
        self.concluded_at = -1
        self._location = location
        self._index = RunIndex(storage.join(location, format.FOLDER))
        self._told: set[Hashable] = set()
        self._judgement: _Judgement | None = None
        self._index_lock = threading.Lock()  # A Ctrl-C can make us lose track of a judgement.
        self._judged_at = self._ending_judged_at = -1
        self._took = self._ended = 0.0

    @property
    def is_busy(self) -> bool:
        return self._judgement is not None

    def is_due(self, step: int, dense_from: int, is_awaited: bool) -> bool:
        """At doubling gaps from the latest start, and whenever the time for it has been saved."""
        has_doubled = step - dense_from >= max(2 * (self._judged_at - dense_from), _FIRST_GAP)
        share = _SHARE_IF_AWAITED if is_awaited else _SHARE
        has_time = time.monotonic() - self._ended > share * self._took
        return not self.is_busy and (has_doubled or has_time)

    def has_judged(self, step: int) -> bool:
        return self._judged_at >= step

    def begin(self, step: int, wait_for_logs: Callable[[], None]) -> None:
        """Judges the run so far on another thread. `collect` gives the outcome."""

        def judge() -> Sequence[Finding]:
            wait_for_logs()
            return self._judge(is_running=True)

        self._judgement, self._judged_at = _Judgement(judge), step

    def collect(self, wait: bool = False) -> list[Finding]:
        """The warnings and errors that have not been told yet, if a judgement has come in."""
        if self._judgement and wait:
            self._judgement.wait()
        if not self._judgement or (outcome := self._judgement.outcome) is None:
            return []
        self._judgement = None
        if isinstance(outcome, BaseException):
            raise outcome
        return self._new_among(outcome)

    def conclude(self, step: int, is_in_a_loop: bool, may_go_on: bool = False) -> list[Finding]:
        """As `collect`, for a training that has ended. With `may_go_on` it is not the last word."""
        if is_in_a_loop and step < _GROWTH_IN_A_LOOP * self._ending_judged_at:
            return self.collect()
        if self._judgement:
            self._judgement.wait()
        self._judgement, self._judged_at, self._ending_judged_at = None, step, step
        self.concluded_at = -1 if may_go_on else step
        return self._new_among(self._judge(is_running=may_go_on))

    def text_of(self, findings: Sequence[Finding]) -> str:
        # A progress bar ends no line.
        lines = [f"\nLayerLens found {len(findings)} problem{'s' * (len(findings) > 1)}:"]
        for finding in findings[:_MOST_PRINTED]:
            lines.append(f"  {finding.severity}: {printable(finding.message)}")
            lines.append(f"    {printable(finding.advice)}")
        quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
        command = quote(["tensorboard", "--logdir", printable(self._location)])
        lines.append(f"See the LayerLens tab: {command}")
        return "\n".join(lines)

    def _judge(self, is_running: bool) -> Sequence[Finding]:
        began = time.thread_time()
        try:
            with self._index_lock:
                files = None if is_running else list_run(self._index.location)
                self._index.refresh()
                found = find(data := self._index.view(), is_running=is_running)
                if files and data.steps:
                    content = stored_summary.stored_form(summarize("", data, found), files)
                    location = storage.join(self._index.location, stored_summary.FILE_NAME)
                    with contextlib.suppress(OSError, LayerLensError):  # It only saves time.
                        storage.write_whole(location, [content])
                return found
        finally:
            self._took, self._ended = time.thread_time() - began, time.monotonic()

    def _new_among(self, findings: Sequence[Finding]) -> list[Finding]:
        self.findings = findings
        serious = (one for one in findings if one.severity != NOTE)
        new = [one for one in serious if _subject(one) not in self._told]
        self._told.update(map(_subject, new))
        return new


def _subject(finding: Finding) -> Hashable:
    """A NaN that does harm is news even after a warning of one that the loop skipped."""
    layer = None if finding.rule in _OF_THE_WORST_LAYER else finding.layer
    return finding.rule, layer, finding.severity if finding.rule == "non_finite" else None
