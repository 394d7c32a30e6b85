"""Keeps what it takes to run recent steps again: the variables once, and the batches since."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tb_layerlens.capture import private_tf, state
from tb_layerlens.capture.state import Handle, State
from tb_layerlens.capture.traces import Trace
from tb_layerlens.capture.twins import Invocation

MAX_BATCH_BYTES = 256 * 2**20
MAX_STATE_BYTES = 2 * 2**30

# Stateful ops whose only effects are on variables, and so can be undone.
_UNDOABLE_PREFIXES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "Cudnn")
_UNDOABLE = frozenset(
    {
        *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "ResourceStridedSliceAssign"),
        *("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead", "RngReadAndSkip"),
        *("If", "While", "Case", "StatefulPartitionedCall", "Assert", "CheckNumerics"),
        *("LookupTableFindV2", "LookupTableSizeV2"),
    }
)
_CALLS_PYTHON = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


@dataclass(slots=True)
class Page:
    call: Invocation
    patch: State
    """Single numbers that Python may have set since the step before, such as the learning rate."""
    loss: float | None = None


@dataclass(frozen=True)
class _Variables:
    all: list[Handle]
    scalars: list[Handle]
    settings: list[Handle]
    """The scalars that the step only reads."""
    batch_bytes: int | None
    """The size of a batch, if the trace takes only one size."""


class Journal:
    def __init__(self) -> None:
        self.checkpoint: State = []
        self.pages: list[Page] = []
        self.obstacle = ""
        """Why the steps since the last `clear` cannot be run again."""
        self.metrics_were_reset = False
        self.follows_settings = True
        """Whether Python may set a variable between any two steps."""
        self.is_full = False
        self._bytes = 0
        self._saved: set[int] = set()
        self._opened: set[Trace] = set()
        self._variables: dict[Trace, _Variables | str] = {}

    def clear(self) -> None:
        self.checkpoint, self.pages, self.obstacle, self._bytes = [], [], "", 0
        self._saved, self._opened, self.is_full = set(), set(), False

    def give_up(self, obstacle: str) -> None:
        self.clear()
        self.obstacle = obstacle

    def add(self, call: Invocation) -> None:
        """Call it before the step runs."""
        if self.obstacle:
            return None
        variables = self._variables.get(call.trace)
        if variables is None:
            variables = self._variables[call.trace] = _obstacle(call.trace) or _variables_of(call)
        if isinstance(variables, str):
            return self.give_up(variables)
        if call.trace not in self._opened:
            self._opened.add(call.trace)
            new = [handle for handle in variables.all if id(handle.resource) not in self._saved]
            self._saved.update(id(handle.resource) for handle in new)
            self.checkpoint += state.save(new)
        patch: State = []
        if self.metrics_were_reset or self.follows_settings:
            patched = variables.scalars if self.metrics_were_reset else variables.settings
            patch, self.metrics_were_reset = [(one, one.read()) for one in patched], False
        self.pages.append(Page(call, patch))
        size = variables.batch_bytes or sum(map(private_tf.size_in_bytes, call.inputs))
        self._bytes += size
        self.is_full = self._bytes + size > MAX_BATCH_BYTES
        return None


def _obstacle(trace: Trace) -> str:
    if trace.random_ops:
        return "the step draws from tf.random, which would give other numbers in a replay"
    for op_type in trace.op_types:
        if op_type.startswith("Iterator"):
            return "the step draws its own batches, which are gone"
        undoable = op_type in _UNDOABLE or op_type.startswith(_UNDOABLE_PREFIXES)
        if op_type in _CALLS_PYTHON or (private_tf.is_stateful(op_type) and not undoable):
            return f"the step has a side effect ({op_type}) that must not happen twice"
    return ""


def _variables_of(call: Invocation) -> _Variables | str:
    if any(tensor.dtype == tf.resource for tensor in call.inputs):
        return "the step takes variables as arguments"
    handles = state.handles_among(call.captures)
    values = [handle.read() for handle in handles]
    nbytes = sum(map(private_tf.size_in_bytes, values))
    if nbytes > MAX_STATE_BYTES:
        return f"the step's variables are over the {MAX_STATE_BYTES // 2**30} GiB kept for a replay"
    scalars = [h for h, value in zip(handles, values, strict=True) if math.prod(value.shape) == 1]
    placeholders = {id(outer): inner for outer, inner in call.trace.concrete.graph.captures}
    settings = [h for h in scalars if not _is_assigned(placeholders.get(id(h.resource)))]
    return _Variables(handles, scalars, settings, _batch_bytes(call))


def _batch_bytes(call: Invocation) -> int | None:
    placeholders = call.trace.concrete.graph.inputs[: len(call.inputs)]
    is_fixed = all(one.shape.is_fully_defined() and one.dtype != tf.string for one in placeholders)
    return sum(map(private_tf.size_in_bytes, call.inputs)) if is_fixed else None


def _is_assigned(placeholder: Any) -> bool:
    consumers = placeholder.consumers() if placeholder is not None else ()
    return any(op.type.startswith(("Assign", "ResourceApply")) for op in consumers)
