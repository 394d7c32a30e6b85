"""A cross-section of the capture tests on the oldest TensorFlow and Keras that we declare."""

import re

import pytest

from tests.e2e.test_install import REPOSITORY, call, oldest_python, python_with_dependencies

CROSS_SECTION = [
    "conformance/test_models.py::test_convolutions_with_batch_norm",
    "capture/test_training.py::test_each_network_of_a_gan_gets_the_gradients_of_its_own_loss",
    "capture/test_training.py::test_several_steps_in_one_execution_over_data_of_unknown_length",
    "conformance/test_training.py::test_a_step_that_the_scaler_skips_is_marked",
    "conformance/test_executions.py::test_a_nan_within_an_execution[forward-forward_trap-graph]",
    "capture/test_training.py::test_xla",
    "capture/test_loops.py::test_a_hand_written_loop",
    "conformance/test_probe.py::test_a_probe_can_be_logged",
    "conformance/test_nan_watch.py::test_between_logged_steps[backward-backward_trap-graph]",
]


@pytest.mark.slow
def test_the_oldest_tensorflow_and_keras(tmp_path):
    declared = re.search(
        r'tensorflow = \["tensorflow>=([\d.]+)", "keras>=([\d.]+)"',
        (REPOSITORY / "pyproject.toml").read_text(),
    )
    tensorflow, keras = declared.groups()
    oldest = [f"tensorflow=={tensorflow}", f"keras=={keras}"]
    needs = ["pytest", "hypothesis", *oldest]
    python = python_with_dependencies(oldest_python(), tmp_path / "venv", *needs)
    tests = [f"tests/{name}" for name in CROSS_SECTION]
    output = call(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, cwd=REPOSITORY)
    assert re.search(r"^12 passed", output, re.M), output
