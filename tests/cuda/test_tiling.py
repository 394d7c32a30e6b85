"""In two launches, a tensor gets the summary that the host's kernel gives it."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tb_layerlens.backends.torch import kernel, tiling
from tb_layerlens.capture.device.reducing import LEAST_BUDGET
from tb_layerlens.errors import LayerLensWarning
from tb_layerlens.records import numpy_kernel
from tb_layerlens.records.measurement import Task
from tests.conformance.test_device_kernel import ARRAYS, VALUES, assert_same, finished
from tests.cuda.device import DEVICE, needs_gpu

# The interpreter works with NumPy, which warns of what is masked afterwards.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(tensor, unit_axis=None, minus=None, mask=None):
    found = finished(kernel.summarize(tensor, unit_axis, mask, minus).numpy(force=True))
    mask = mask if mask is None else mask.bool().numpy(force=True)
    array, old = (x if x is None else x.float().numpy(force=True) for x in (tensor, minus))
    assert_same(found, numpy_kernel.measure(Task(array, unit_axis, mask, minus=old)))


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


HARD = ARRAYS | {
    "holes": np.where(abs(VALUES) > 2, np.where(VALUES > 0, np.nan, -np.inf), VALUES),
    "one NaN": np.where(VALUES.max() == VALUES, np.nan, ARRAYS["sigmoid"]),
    "empty tiles": np.concatenate([VALUES[:30] * np.nan, 1000 + VALUES[30:] * 1e-3]),
    "tiles of all sizes": VALUES * 10.0 ** np.linspace(-30, 30, 40)[:, None, None],
    "tiles far apart": VALUES * 1e-3 + np.arange(40)[:, None, None] * 1e3,
    "some tiles within one": np.concatenate([ARRAYS["sigmoid"][:30], VALUES[30:]]),
}


@pytest.mark.parametrize("unit_axis", [-1, 0])
@pytest.mark.parametrize("name", HARD)
def test_hard_values(tiled, name, unit_axis):
    check(torch.tensor(HARD[name], dtype=torch.float32, device=DEVICE), unit_axis)
    assert tiled


def zeros_without_memory():
    x, found = normal(300, 300).requires_grad_() * 2, []
    x.register_hook(found.append)
    x.sgn().sum().backward()
    return found


LAYOUTS = {
    "channels first": lambda: (normal(6, 40, 20, 20).bfloat16(), 1),
    "small maps": lambda: (normal(70, 30, 7, 7).sigmoid().half(), 1),
    "tiny maps": lambda: (normal(70, 300, 2, 2).sigmoid(), 1),
    "one image": lambda: (normal(1, 5, 130, 130).sigmoid(), 1),
    "one unit": lambda: (normal(30, 1, 50, 50).relu(), 1),
    "channels last": lambda: (normal(6, 20, 20, 40).permute(0, 3, 1, 2).relu(), 1),
    "time first": lambda: (normal(50, 30, 60).tanh().transpose(0, 1), -1),
    "a prime number of rows": lambda: (normal(1_021, 70).relu(), -1),
    "a prime number of units": lambda: (normal(70, 1_031).sigmoid(), -1),
    "the most units": lambda: (normal(5, 16_384).sigmoid(), -1),
    "too many units": lambda: (normal(4, 20_000), -1),
    "not aligned": lambda: (normal(90_001)[1:], -1),
    "a change": lambda: (normal(300, 400).half().T, None, normal(300, 400).half().T),
    # These are copied first.
    "with gaps": lambda: (normal(300, 600)[:, :300], -1),
    "expanded": lambda: (normal(300, 1).expand(300, 300), None),
    "zeros without memory": zeros_without_memory,
    "a transposed change": lambda: (normal(300, 300), None, normal(300, 300).T),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tiled, name):
    check(*LAYOUTS[name]())
    assert tiled


@pytest.mark.parametrize("unit_axis", [-1, None])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99, 1])
def test_masks(tiled, kept, unit_axis):
    mask = torch.rand(40, 30, device=DEVICE) < kept
    check(normal(40, 30, 70).sigmoid().where(mask[..., None], torch.nan), unit_axis, mask=mask)
    assert tiled


MASKED = {
    "holes": lambda: (normal(40, 30, 70).log().bfloat16(), normal(40, 30) > 0),
    "by example": lambda: (normal(40, 30, 70).relu(), normal(40) > 0),
    "by value": lambda: (normal(300, 300), normal(300, 300) > -1),
    "one unit": lambda: (normal(300, 300, 1).tanh(), normal(300, 300) > -1),
    "too many units": lambda: (normal(3, 4, 20_000), normal(3, 4) > -1),
    "time first": lambda: (normal(30, 40, 70).transpose(0, 1), (normal(30, 40) > 0).T),
    "of integers": lambda: (normal(300, 300), (normal(300) > 0).int() * 2),
    "not aligned": lambda: (normal(300, 300), (normal(301) > 0)[1:]),
    "expanded": lambda: (normal(40, 30, 70), (normal(30) > 0).expand(40, 30)),
    "from inference": torch.inference_mode()(lambda: (normal(300, 300), normal(300) > 0)),
}


@pytest.mark.parametrize("name", MASKED)
def test_kinds_of_mask(tiled, name):
    tensor, mask = MASKED[name]()
    check(tensor, -1, mask=mask)
    assert tiled


def test_a_mask_is_sorted_once_until_it_changes(monkeypatch):
    places, mask = mock.Mock(wraps=kernel._sample_places), normal(300) > 0
    monkeypatch.setattr(kernel, "_sample_places", places)
    for _ in range(2):
        check(normal(300, 300), -1, mask=mask)
    check(normal(300, 300), -1, mask=mask.logical_not_())
    assert places.call_count == 2
    places.reset_mock()
    del mask
    assert not tiling._by_mask


def test_more_tiles_than_are_added_up_at_once(tiled):
    check(normal(1_030, 64, 64).relu() + torch.arange(1_030, device=DEVICE)[:, None, None], -1)
    assert tiled


UNSUITED = {
    "too large to copy": lambda: (normal(3_000, 1).expand(3_000, 3_000), -1),
    "integers": lambda: ((normal(300, 300) * 9).int(), -1),
    "negated in name only": lambda: (torch.complex(normal(70_000), normal(70_000)).conj().imag,),
}


@pytest.mark.parametrize("name", UNSUITED)
def test_the_others_go_piece_by_piece(tiled, name):
    check(*UNSUITED[name]())
    assert not tiled


def test_a_triton_that_fails_is_asked_once(monkeypatch):
    launch = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(tiling, "_launch", launch)
    with pytest.warns(LayerLensWarning, match="could not use Triton: .* C compiler"):
        check(normal(300, 300))
    check(normal(300, 300))
    assert launch.call_count == 1


def test_no_triton_is_no_failure(monkeypatch):
    missing = ModuleNotFoundError("No module named 'triton'", name="triton")
    monkeypatch.setattr(tiling, "_launch", mock.Mock(side_effect=missing))
    check(normal(300, 300))


def test_a_lack_of_memory_is_not_held_against_triton(monkeypatch, tiled):
    full = torch.OutOfMemoryError
    with mock.patch.object(tiling, "_launch", side_effect=full), pytest.raises(full):
        check(normal(300, 300))
    check(normal(300, 300))
    assert tiled


@needs_gpu
@pytest.mark.parametrize(("shape", "unit_axis"), [((2**24 + 3, 2), -1), ((33, 64, 56, 56), 1)])
def test_large_tensors_are_repeatable_and_take_little_memory(shape, unit_axis):
    tensor = normal(*shape).sigmoid()
    check(tensor, unit_axis)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first, *others = (kernel.summarize(tensor, unit_axis) for _ in range(5))
    assert torch.cuda.max_memory_allocated() - before < LEAST_BUDGET / 8
    assert all(torch.equal(first, one) for one in others)


@needs_gpu
@pytest.mark.parametrize("unit_axis", [None, 1, -1])
def test_more_values_than_int32_can_number(tiled, unit_axis):
    tensor = torch.ones(2**13 + 1, 2**9, 2**9, dtype=torch.float16, device=DEVICE)
    tensor[-1, -1], tensor[-1, -1, -1] = 0, -3
    stats = finished(kernel.summarize(tensor, unit_axis).numpy(force=True)).stats
    assert (stats.count, stats.zero, stats.min, stats.max) == (tensor.numel(), 511, -3, 1)
    assert stats.std == pytest.approx(np.sqrt((511 + 4**2) / tensor.numel()), rel=1e-5)
    assert tiled


def test_it_compiles_for_old_and_new_gpus(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.cuda.compiling"], env=env, check=True)
    assert len(list(tmp_path.rglob("reduce_tiles.cubin"))) == 8
