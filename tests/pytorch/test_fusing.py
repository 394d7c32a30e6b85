"""Compiled, the device kernel gives what it gives piece by piece. A CPU stands in."""

import copy
import functools
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tb_layerlens.backends.torch import fusing, kernel
from tb_layerlens.capture.device import placement
from tb_layerlens.records import numpy_kernel
from tb_layerlens.records.measurement import Task
from tests.conformance.test_device_kernel import ARRAYS, VALUES, assert_same, both, finished
from tests.pytorch.oracle import Oracle, attach
from tests.pytorch.small_models import same_state, train


@pytest.fixture
def compiled(monkeypatch):
    """Compiles from the first tensor on, and lists the forms that ran compiled."""
    forms, run = [], fusing._run_compiled

    def noted(form, *arguments):
        totals = run(form, *arguments)
        forms.append(form)
        return totals

    monkeypatch.setattr(fusing, "_run_compiled", noted)
    monkeypatch.setattr(fusing, "_PIECES_BEFORE_COMPILING", 0)
    monkeypatch.setattr(fusing, "_pieces", defaultdict(float))
    return forms


@pytest.fixture
def only_traced(monkeypatch):
    """Without the slow part, which writes and compiles the code."""
    compile = functools.partial(torch.compile, backend=lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(fusing, "_compiled", {})


def check(tensor, unit_axis=None, minus=None):
    found = finished(kernel.summarize(tensor, unit_axis, None, minus).numpy())
    array, old = (x if x is None else x.float().numpy() for x in (tensor, minus))
    assert_same(found, numpy_kernel.measure(Task(array, unit_axis, minus=old)))


def test_a_training_is_exact_and_unchanged(tmp_path, monkeypatch, compiled):
    def random_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    monkeypatch.setenv(placement.FORCE, "1")
    model = nn.Sequential(nn.Linear(6, 256), nn.ReLU(inplace=True), nn.Linear(256, 3))
    data = [(torch.randn(size, 6), torch.arange(size) % 3) for size in (4_608, 5_120)]
    plain, oracle, before = copy.deepcopy(model), Oracle(model), random_states()
    oracle.backward(F.cross_entropy(oracle.model(data[0][0]), data[0][1]))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    train(plain, torch.optim.SGD(plain.parameters(), 0.1), data)
    with attach(model, tmp_path, examples=4_608):
        train(model, torch.optim.SGD(model.parameters(), 0.1), data)
    oracle.check(tmp_path)
    assert same_state(model, plain)
    assert random_states() == before
    assert (len(compiled), len({*compiled})) == (8, 2)  # Two activations and gradients a step.


def test_hard_values(compiled):
    holes = np.where(abs(VALUES) > 2, np.where(VALUES > 0, np.nan, -np.inf), VALUES)
    for values in (*ARRAYS.values(), holes):
        assert_same(*both("torch", values.astype("float32"), -1))
    assert len(compiled) == len(ARRAYS) + 1


LAYOUTS = {
    "channels first": lambda: (torch.randn(6, 40, 20, 20).bfloat16(), 1),
    "one image": lambda: (torch.rand(1, 40, 50, 50), 1),
    "channels last": lambda: (torch.randn(6, 20, 20, 40).permute(0, 3, 1, 2).relu(), 1),
    "time first": lambda: (torch.randn(50, 30, 60).tanh().transpose(0, 1), -1),
    "a prime number of rows": lambda: (torch.randn(1_021, 70).relu(), -1),
    "too many units": lambda: (torch.randn(4, 20_000), -1),
    "a change": lambda: (torch.randn(300, 400).half().T, None, torch.randn(300, 400).half().T),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(compiled, only_traced, name):
    check(*LAYOUTS[name]())
    assert compiled


UNSUITED = {
    "with gaps": lambda: (torch.randn(300, 600)[:, :300], -1),
    "expanded": lambda: (torch.randn(300, 1).expand(300, 300), None),
    "not aligned": lambda: (torch.randn(90_001)[1:], None),
    "a transposed change": lambda: (torch.randn(300, 300), None, torch.randn(300, 300).T),
    "runs too short": lambda: (torch.randn(1_000, 1_000, 2), 1),
}


@pytest.mark.parametrize("name", UNSUITED)
def test_what_would_take_memory_stays_in_pieces(compiled, only_traced, name):
    check(*UNSUITED[name]())
    assert not fusing._pieces


def test_compiling_waits_until_it_pays(monkeypatch, compiled, only_traced):
    monkeypatch.setattr(fusing, "_PIECES_BEFORE_COMPILING", 3)
    for wanted in (0, 0, 0, 1, 2):
        check(torch.randn(300, 300))
        assert len(compiled) == wanted
    with torch.compiler.set_stance("force_eager"):
        check(torch.randn(300, 300))
    assert len(compiled) == 2


def test_a_compiler_that_fails_is_asked_once(monkeypatch, compiled, only_traced):
    backend = mock.Mock(side_effect=RuntimeError("Cannot find a working triton installation"))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    for _ in range(3):
        check(torch.randn(300, 300))
    assert (backend.call_count, compiled) == (1, [])


def test_for_an_h100_it_stores_no_operand_and_takes_few_launches():
    script = """if True:
        import torch
        from benchmarks.h100_inductor import program_for

        x = torch.empty(32, 256, 56, 56, dtype=torch.bfloat16)
        for arguments in (x, 1), (x.float(), -1), (x, None, x.clone()):
            program = program_for(*arguments)
            assert 0 < program.temporary_bytes < x.nbytes / 4, program[1:]
            assert 0 < program.launches <= 16, program[1:]
        """
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_compiling_leaves_the_checks_of_distributions_on():
    """In a process of its own, since only the first compilation turns them off."""
    script = """if True:
        import functools, torch
        from tb_layerlens.backends.torch import fusing, kernel

        torch.compile = functools.partial(torch.compile, backend=lambda graph, *_, **__: graph)
        fusing._PIECES_BEFORE_COMPILING = 0
        kernel.summarize(torch.ones(512, 512), None, None, None)
        assert fusing._compiled
        torch.distributions.Normal(float("nan"), 1.0)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ValueError: Expected parameter loc" in done.stderr
