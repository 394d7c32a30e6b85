"""The device kernel's totals through `torch.compile`, once that has become worth its time.

Piece by piece, a large tensor takes hundreds of launches. Compiled, any tensor takes about twenty.
Each is viewed as runs of values along a last axis, so that few compilations serve all shapes.
"""

import functools
import math
import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tb_layerlens.backends.torch import private
from tb_layerlens.capture.device import kernel
from tb_layerlens.capture.device.ops import Ops, Source
from tb_layerlens.capture.device.reducing import LEAST_BUDGET
from tb_layerlens.records.numpy_kernel import MOST_UNITS

_PIECES_BEFORE_COMPILING = 10_000
"""Launching their operations has by then taken about as long as compiling does."""
_VALUES_PER_PIECE = 3_000_000
_RUN, _MOST_RUNS = 256, 2**18
"""Where the shape leaves a choice. Both stages must stay short, for their sums to be exact."""
_LONGEST_RUN, _BYTES_PER_RUN = 2**24, 48
_USUAL_SHAPES = {2: (2**13, _RUN), 3: (2**6, 2**7, _RUN)}
_ALIGNMENT = 16
"""The compiled code would copy a tensor that begins elsewhere."""
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # Else it starts a pool of processes.
    "split_reductions": False,  # Two stages are enough.
    # Beyond these it would store an operand.
    "realize_opcount_threshold": 1_000,
    "realize_reads_threshold": 100,
    "realize_acc_reads_threshold": 100,
}


class _Form(NamedTuple):
    """What the tensors that one compilation serves have in common."""

    device: Any
    dtype: Any
    usual_shape: tuple[int, ...]
    is_transposed: bool
    is_change: bool

    @staticmethod
    def of(runs: Source) -> "_Form":
        tensor = runs.tensor
        pairs = zip(tensor.shape, _USUAL_SHAPES[tensor.ndim], strict=True)
        shape = tuple(1 if own == 1 else usual for own, usual in pairs)
        is_transposed = not tensor.is_contiguous()
        return _Form(tensor.device, tensor.dtype, shape, is_transposed, runs.minus is not None)

    def example(self) -> Any:
        shape, how = self.usual_shape, {"dtype": self.dtype, "device": self.device}
        if self.is_transposed:
            return torch.zeros(shape[0], shape[2], shape[1], **how).transpose(1, 2).detach()
        return torch.zeros(shape, **how)


_pieces: dict[_Form, float] = defaultdict(float)
"""How many have been gone through."""
_compiled: dict[_Form, Any] = {}


def take_totals(ops: Ops, source: Source, sample: Any, unit_axis: int | None) -> Sequence[Any]:
    """As `kernel.take_totals`, which serves wherever compiling does not."""
    if not sample.is_inference() and (runs := _as_runs(source, unit_axis)):
        form = _Form.of(runs)
        _pieces[form] += 1 + runs.tensor.numel() // _VALUES_PER_PIECE
        if _pieces[form] > _PIECES_BEFORE_COMPILING and not private.is_forced_eager():
            try:
                return [_run_compiled(form, ops, runs, sample)]
            except Exception:  # There may be no Triton or C compiler, or the GPU is too old.
                _pieces[form] = -math.inf
    return kernel.take_totals(ops, source, sample, unit_axis)


def _run_compiled(form: _Form, ops: Ops, runs: Source, sample: Any) -> Any:
    # What is in force around the call would make for further compilations.
    with private.modes_taken_off(), torch.autocast(form.device.type, enabled=False):
        if form not in _compiled:
            # The compiler keeps only a few compilations for each code object.
            own = types.FunctionType(_totals.__code__.replace(), globals())
            # It tunes for the first shape that it sees.
            first = [private.with_open_sizes(form.example()) for _ in range(1 + form.is_change)]
            with private.checks_kept():
                function = torch.compile(own, fullgraph=True, options=_OPTIONS)
                function(ops, Source(first[0], None, *first[1:]), sample.detach())
            _compiled[form] = function
        return _compiled[form](ops, runs, sample.detach())


def _totals(ops: Ops, runs: Source, sample: Any) -> Any:
    return ops.join(kernel.take_totals(ops, runs, sample, 1 if runs.tensor.ndim == 3 else None))


def _as_runs(source: Source, unit_axis: int | None) -> Source | None:
    """A view of shape runs × run, or groups × units × run. None if there is none that suits."""
    tensor, mask, minus = source
    given = [tensor] if minus is None else [tensor, minus]
    if mask is not None or not all(_suits(one, tensor) for one in given):
        return None
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    given = [one.permute(order) for one in given]
    shape, count = given[0].shape, tensor.numel()
    has_units = unit_axis is not None and tensor.shape[unit_axis] <= MOST_UNITS
    at = order.index(unit_axis or 0) if has_units else None
    units, inner = (1, 1) if at is None else (shape[at], math.prod(shape[at + 1 :]))
    run = inner if inner > 1 else _run_in(count // units, max(_RUN, count // _MOST_RUNS))
    has_room = count // run * _BYTES_PER_RUN <= max(LEAST_BUDGET, tensor.nbytes / 4)
    if not (has_room and run <= _LONGEST_RUN and given[0].is_contiguous()):
        return None
    if at is None:
        views = [one.view(-1, run) for one in given]
    elif inner > 1:
        views = [one.view(-1, units, run) for one in given]
    else:
        views = [one.view(-1, run, units).transpose(1, 2) for one in given]
    return Source(views[0].detach(), None, None if minus is None else views[1].detach())


def _suits(tensor: Any, like: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.device.type in ("cuda", "cpu")
    is_alike = tensor.dtype == like.dtype and tensor.stride() == like.stride()
    return is_plain and is_alike and tensor.dtype in _TYPES and not tensor.data_ptr() % _ALIGNMENT


@functools.lru_cache(maxsize=1_024)
def _run_in(count: int, longest: int) -> int:
    return next(run for run in range(longest, 0, -1) if not count % run)
