"""The telling of findings while a training runs: printing, `on_finding` and `stop_on`."""

from tb_layerlens.capture.continuity import Training
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.findings.finding import SEVERITIES, Finding, Findings
from tb_layerlens.options import Options
from tb_layerlens.records.names import printable
from tb_layerlens.records.origin import Origin

_DOING = "look for problems in the logs"


class Teller:
    """One session's. All of it runs on the training's thread, and only the chief worker judges."""

    def __init__(self, options: Options, failures: Failures) -> None:
        self.should_stop = False
        self._is_urgent = False
        """Whether the next step waits for a judgement."""
        self._stop_on, self._on_finding = options.stop_on, options.on_finding
        self._failures = failures
        self._training: Training | None = None
        self._has_ended = False

    @property
    def findings(self) -> list[Finding]:
        if not (training := self._training):
            return []
        if self._has_ended and training.reporter.concluded_at != training.step:
            self._tell(training, training.reporter.conclude(training.step, is_in_a_loop=False))
        return Findings(training.reporter.findings)

    def start(self, training: Training, worker: int, workers: int) -> None:
        self._training = None if worker else training
        if self._stop_on and workers > 1:
            self._stop_on = None
            cause = "with several workers, the others would wait for ever for the one that stopped"
            self._failures.report("follow stop_on", LayerLensError(cause))

    def after_nan(self, origin: Origin | None) -> None:
        if origin:
            self._is_urgent = True
            if not self._training:
                self._print(f"\nLayerLens: {printable(origin.sentence())}")

    def after_step(self, is_logged: bool) -> None:
        training, is_urgent, new = self._training, self._is_urgent, []
        if not (training and (is_logged or is_urgent or training.reporter.is_busy)):
            return
        self._is_urgent = False
        reporter, step, schedule = training.reporter, training.step, training.schedule
        # The first step can show a mistake for certain, and nobody should train on with it.
        is_urgent |= step > schedule.dense_from and not reporter.has_judged(schedule.dense_from + 1)
        is_awaited = bool(self._stop_on or self._on_finding)
        with self._failures.guard(_DOING):
            new += reporter.collect(wait=is_urgent)
            is_due = step == schedule.all_until or reporter.is_due(
                step, schedule.dense_from, is_awaited
            )
            if is_urgent or (is_due and not reporter.is_busy):
                training.write_curves()
                reporter.begin(step, training.log.wait)
                new += reporter.collect(wait=is_urgent)
        self._tell(training, new)

    def at_end(self) -> None:
        self._has_ended, new = True, []
        if training := self._training:
            with self._failures.guard(_DOING):
                is_in_a_loop = training.is_in_a_loop and not self._is_urgent
                new = training.reporter.conclude(training.step, is_in_a_loop, training.may_go_on)
            self._tell(training, new)

    def _tell(self, training: Training, new: list[Finding]) -> None:
        if new:
            self._print(training.reporter.text_of(new))
        if self._stop_on and not self.should_stop:
            severities = SEVERITIES[: SEVERITIES.index(self._stop_on) + 1]
            self.should_stop = any(one.severity in severities for one in new)
            if self.should_stop and not self._has_ended:
                self._print(f"LayerLens stops the training, as stop_on={self._stop_on!r}.")
        for finding in new if self._on_finding else ():
            self._on_finding(finding)  # type: ignore[misc]

    def _print(self, text: str) -> None:
        with self._failures.guard("print a finding"):  # A silent training outlives its terminal.
            print(text, flush=True)
