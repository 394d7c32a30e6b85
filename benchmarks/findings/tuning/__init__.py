"""The trainings that the rules and their thresholds were tuned on."""

from benchmarks.findings.tuning import (
    basic_healthy,
    basic_sick,
    borderline,
    larger_healthy,
    larger_sick,
    varied_healthy,
    varied_sick,
)

_SICK = (basic_sick, varied_sick, larger_sick)
_HEALTHY = (basic_healthy, varied_healthy, larger_healthy)
CASES = [case for module in (*_SICK, borderline, *_HEALTHY) for case in module.CASES]
