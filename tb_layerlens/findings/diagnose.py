"""`diagnose`: runs the rules over a run."""

from tb_layerlens.findings.finding import ERROR, Finding
from tb_layerlens.findings.thresholds import DEFAULTS, Thresholds, checked_thresholds
from tb_layerlens.reading.data import RunData
from tb_layerlens.reading.run import Run, data_of, read
from tb_layerlens.records.format import ORIGIN
from tb_layerlens.records.origin import Origin
from tb_layerlens.storage import PathLike

CHECKED = {"non_finite": "NaN and infinite values"}
"""Each rule, and what it looks for."""


def diagnose(run: Run | PathLike, **thresholds: float) -> list[Finding]:
    """What is wrong with a run, the most likely cause first."""
    limits = checked_thresholds(thresholds)
    return find(data_of(run if isinstance(run, Run) else read(run)), limits)


def find(data: RunData, limits: Thresholds = DEFAULTS) -> list[Finding]:
    origins = [Origin.from_json(document.body) for document in data.documents(ORIGIN)]
    advice = "Look at that layer's inputs at that step."
    return [
        Finding(
            "non_finite",
            ERROR,
            origin.layer,
            origin.first_step,
            origin.sentence(),
            advice,
            name=origin.name,
            kind=origin.kind,
            metric="non_finite",
        )
        for origin in origins[:1]
    ]
