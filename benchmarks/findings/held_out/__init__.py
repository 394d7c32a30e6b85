"""The trainings that the rules were not tuned on. One that leads to a change moves to `tuning`."""

from benchmarks.findings.held_out import healthy, sick

CASES = [*sick.CASES, *healthy.CASES]
