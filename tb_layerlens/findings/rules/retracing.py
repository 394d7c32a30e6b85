"""A training step that TensorFlow keeps tracing anew."""

from collections import defaultdict
from collections.abc import Iterator

from tb_layerlens.findings.causes import Cause, Suspect
from tb_layerlens.findings.evidence import Evidence
from tb_layerlens.findings.finding import NOTE, WARNING, Finding, Severity
from tb_layerlens.reading.data import LoggedDocument
from tb_layerlens.records.format import TRACE

RULE = "retracing"
CHECKS = "A step that is traced again and again"

_MOST_CHARACTERS = 120
_BEYOND_BUCKETS = 4


def check(evidence: Evidence) -> Iterator[Suspect]:
    by_function: dict[str, list[LoggedDocument]] = defaultdict(list)
    for document in evidence.data.documents(TRACE):
        if isinstance(document.body.get("index"), int):
            by_function[_short(document.body.get("function"))].append(document)
    steps, limit = evidence.data.steps, evidence.limits.traces
    for function, documents in by_function.items():
        # A new `fit` or `compile` counts from 0 again, and is no retracing.
        count = max(document.body["index"] for document in documents) + 1
        again = [document for document in documents if document.body["index"] > 0]
        if count < limit or not again:
            continue
        # A few shapes, such as buckets of lengths, are each traced once and early.
        goes_on = again[-1].step >= (steps[0] + steps[-1]) / 2
        message = (
            f"{function} was traced {count:,} times, again and again from step {again[0].step:,} "
            f"to step {again[-1].step:,}; last for {_short(again[-1].body.get('signature'))}."
        )
        advice = (
            "Each trace costs time and memory. Pass tensors instead of Python numbers, pad batches "
            "to a few shapes, or give tf.function an input_signature or reduce_retracing=True."
        )
        severity: Severity = WARNING if goes_on or count >= _BEYOND_BUCKETS * limit else NOTE
        yield Suspect(
            Finding(RULE, severity, None, again[0].step, message, advice), Cause.UNRELATED
        )


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"
