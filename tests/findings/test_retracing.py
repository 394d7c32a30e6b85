import numpy as np
import pytest

from tb_layerlens.findings.diagnose import diagnose
from tb_layerlens.records.step import Document


@pytest.mark.parametrize(
    ("indexes", "expected"),
    [
        ({0: 0, 39: 1}, []),
        (dict.fromkeys(range(0, 40, 4), 0), []),
        ({step: step for step in range(6)}, [("note", 1)]),
        ({step: step for step in range(20)}, [("warning", 1)]),
        ({8 * at: at for at in range(5)}, [("warning", 8)]),
    ],
    ids=["a short last batch", "many fits", "buckets", "many shapes", "never settles"],
)
def test_only_tracing_that_goes_on_is_a_fault(log, indexes, expected):
    documents = {
        step: [Document("trace", {"function": "step", "index": index, "signature": f"n={step}"})]
        for step, index in indexes.items()
    }
    folder = log(range(40), lambda step: {("a", "weight"): np.ones(2)}, documents=documents)
    assert [(found.severity, found.step) for found in diagnose(folder)] == expected
