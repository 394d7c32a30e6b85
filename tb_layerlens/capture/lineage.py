"""Follows data back through plain ops, to the calls and inputs that it came from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerlens.capture.eager_ops import EagerOp
from tb_layerlens.capture.notes import (
    CallNote,
    InputNote,
    LossNote,
    NestedNote,
    Note,
    TensorNote,
    stored_values,
)
from tb_layerlens.capture.plan import Argument, Flows, Source
from tb_layerlens.capture.private_keras import declared_sources
from tb_layerlens.capture.private_tf import branch_graphs, tensor_id, view

# These use their input's shape, not its values.
_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_BATCH_OPS = frozenset({"IteratorGetNext", "IteratorGetNextSync", "OptionalGetValue"})
_BODY_ATTRS = {
    "If": ("then_branch", "else_branch"),
    "StatelessIf": ("then_branch", "else_branch"),
    "While": ("body",),
    "StatelessWhile": ("body",),
}

_Mark = tuple[int, Source]
"""A note that gave a tensor out (−1 for an argument), and the tensor as that note's output."""


def find_flows(
    notes: Sequence[Note],
    arguments: Sequence[tuple[str, Any]] = (),
    results: Sequence[Any] = (),
    eager_ops: Sequence[EagerOp] = (),
) -> Flows:
    """`arguments` and `results` are those of the traced function, or of the eager step."""
    lineage = _Lineage(notes, arguments, eager_ops)
    into = {}
    for index, note in enumerate(notes):
        if isinstance(note, CallNote) and note.is_leaf:
            found = lineage.sources((one.tensor for one in note.inputs), note.began, reader=note)
            # Through its outputs too: a call may use tensors that were no arguments, or hold taps.
            given = {_key(one.tensor) for one in note.inputs}
            found += lineage.sources((one.tensor for one in note.outputs), index, given)
            into[index] = [list(dict.fromkeys(found))]
        elif isinstance(note, LossNote):
            into[index] = [lineage.sources(note.targets, index, reader=note)]
        elif isinstance(note, NestedNote):
            into[index] = [lineage.sources([one], index) for one in note.arguments]
        elif isinstance(note, InputNote):
            into[index] = [lineage.sources([note.tensor], index)]
    return Flows(into, [lineage.sources([one], len(notes)) for one in results])


def _looked_through(note: TensorNote) -> bool:
    return any(at_logits for _, at_logits in note.gradients.values())


def _key(tensor: Any) -> int:
    return -id(tensor) if isinstance(tensor, np.ndarray) else tensor_id(stored_values(tensor))


class _Lineage:
    def __init__(
        self, notes: Sequence[Note], arguments: Sequence[tuple[str, Any]], ops: Sequence[EagerOp]
    ) -> None:
        self._notes = notes
        self._given = {tensor_id(one): one for op in ops for one in op.given}
        inputs = [tensor for _, tensor in arguments]
        inputs += [note.tensor for note in notes if isinstance(note, InputNote)]
        self._arrays = [one for one in reversed(inputs) if isinstance(one, np.ndarray)]
        self._producers = {out[0]: (op, at) for op in ops for at, out in enumerate(op.outputs)}
        # A layer may return its input as it is, so one tensor can have several marks in turn.
        self._marks: dict[int, list[_Mark]] = defaultdict(list)
        self._inner_graphs: dict[str, Any] = {}
        self._argument_count = len(arguments)
        for position, (name, tensor) in enumerate(arguments):
            self._marks[_key(tensor)].append((-1, (Argument(position, name), 0)))
        for index, note in enumerate(notes):
            for output, tensor in enumerate(self._given_out(note)):
                if isinstance(tensor, tf.Tensor | tf.RaggedTensor | tf.SparseTensor | np.ndarray):
                    self._marks[_key(tensor)].append((index, ((index,), output)))
        # Keras' cross-entropies look through a softmax or sigmoid, but its layer still feeds them.
        self._logits = {
            _key(one.logits): ((index,), output)
            for index, note in enumerate(notes)
            if isinstance(note, CallNote) and note.is_leaf
            for output, one in enumerate(note.outputs)
            if one.logits is not None and (not note.is_selected or _looked_through(one))
        }
        # A padding mask travels beside the data, and Keras does not count it as a connection.
        self._masks = {
            _key(one.mask)
            for note in notes
            if isinstance(note, CallNote)
            for one in note.outputs
            if isinstance(one.mask, tf.Tensor)
        }

    def _given_out(self, note: Note) -> Sequence[Any]:
        if isinstance(note, InputNote):
            return [note.tensor]
        if isinstance(note, NestedNote):
            return note.results
        if not isinstance(note, CallNote) or not note.is_leaf:
            return ()
        for one in note.outputs if not note.is_reachable else ():
            graph: Any = getattr(one.values, "graph", None)
            while hasattr(graph, "outer_graph"):
                self._inner_graphs[graph.name], graph = graph, graph.outer_graph
        return [one.tensor for one in note.outputs]

    def sources(
        self,
        tensors: Iterable[Any],
        before: int,
        ends: Iterable[int] = (),
        reader: CallNote | LossNote | None = None,
    ) -> list[Source]:
        """The nearest marks upstream that were made before note `before`, stopping at `ends`."""
        found: dict[Source, None] = {}
        seen = set(ends)
        waiting: list[Any] = [t if isinstance(t, np.ndarray) else stored_values(t) for t in tensors]
        waiting.reverse()
        while waiting:
            tensor = waiting.pop()
            if not isinstance(tensor, int | tf.Tensor | np.ndarray):
                continue
            key = tensor if isinstance(tensor, int) else _key(tensor)
            if key in seen:
                continue
            seen.add(key)
            if isinstance(reader, LossNote) and key in self._logits:
                found[self._logits[key]] = None
                continue
            if marks := [mark for mark in self._marks.get(key, ()) if mark[0] < before]:
                found.update((source, None) for _, source in self._meant(marks, reader))
                continue
            op_type, output, inputs = self._producer(tensor, key)
            if op_type in _BATCH_OPS:
                found[Argument(self._argument_count + output, "input"), 0] = None
            elif op_type not in _SHAPE_OPS and key not in self._masks:
                waiting += reversed(inputs)
        return list(found)

    def _meant(self, marks: list[_Mark], reader: CallNote | LossNote | None) -> list[_Mark]:
        """Which of the layers that handed on one tensor the reader took it from.

        A functional model knows. In other code nothing does, and it is taken to be the last.
        """
        last = self._calls_at(marks[-1])
        if len(marks) == 1 or reader is None or not last:
            return marks[-1:]
        if isinstance(reader, LossNote):
            outputs = declared_sources(last[0].enclosing, None) or ()
            return self._made_by(outputs, marks) or marks[-1:]
        meant: list[_Mark] = []
        for call in (reader, *reversed(reader.within)):
            inside = [
                mark
                for mark in marks
                if any(
                    other.enclosing is call.enclosing and other.within == call.within
                    for other in self._calls_at(mark)
                )
            ]
            declared = declared_sources(call.enclosing, call.layer)
            meant += inside[-1:] if declared is None else self._made_by(declared, inside)
            if meant and not any(type(one).__name__ == "InputLayer" for one in declared or ()):
                return meant
            marks = [mark for mark in marks if mark not in inside]
        return meant + marks[-1:]

    def _made_by(self, layers: Iterable[Any], marks: list[_Mark]) -> list[_Mark]:
        """For each of `layers`, the last mark that it, or a layer within it, made."""
        made = (
            [mark for mark in marks if any(call.layer is layer for call in self._calls_at(mark))]
            for layer in layers
        )
        return [own[-1] for own in made if own]

    def _calls_at(self, mark: _Mark) -> tuple[CallNote, ...]:
        note = self._notes[mark[0]] if mark[0] >= 0 else None
        return (*note.within, note) if isinstance(note, CallNote) else ()

    def _producer(self, tensor: Any, key: int) -> tuple[str, int, Sequence[Any]]:
        """The type of the op that made a tensor, which output that is, and what it came from."""
        if not tf.is_symbolic_tensor(tensor):
            ran, output = self._producers.get(key, (None, 0))
            if ran:
                return ran.type, output, ran.inputs
            return "", 0, self._array_behind(self._given.get(key, tensor))
        op = tensor.op
        if op.type == "Placeholder":
            return "", 0, self._outside(tensor)
        self._inner_graphs.update((graph.name, graph) for graph in branch_graphs(op))
        bodies = [
            self._inner_graphs.get(op.get_attr(name).name) for name in _BODY_ATTRS.get(op.type, ())
        ]
        inside = [
            body.outputs[tensor.value_index]
            for body in bodies
            if body is not None and tensor.value_index < len(body.outputs)
        ]
        is_known = inside and len(inside) == len(bodies)
        deciding = op.inputs[:1] if op.type.endswith("If") else ()
        return op.type, tensor.value_index, [*inside, *(deciding if is_known else op.inputs)]

    def _array_behind(self, tensor: Any) -> list[Any]:
        """No op tells of an array's conversion to a tensor, so the values have to."""
        if not isinstance(tensor, tf.Tensor) or not tensor.dtype.is_numeric:
            return []
        for array in self._arrays:
            if array.ndim and array.shape == tensor.shape and array.dtype.kind in "biuf":
                values = view(tensor)
                with np.errstate(all="ignore"):
                    if array.astype(values.dtype).tobytes() == values.tobytes():
                        return [array]
        return []

    def _outside(self, placeholder: Any) -> list[Any]:
        """What a loop or branch body's placeholder stands for."""
        graph = placeholder.graph
        if graph.name not in self._inner_graphs:
            return []
        captured = [outer for outer, inner in graph.captures if inner is placeholder]
        if captured:
            return captured
        position = next((at for at, one in enumerate(graph.inputs) if one is placeholder), None)
        return [
            op.inputs[position]
            for op in graph.outer_graph.get_operations()
            if position is not None
            and "body" in _BODY_ATTRS.get(op.type, ())
            and op.get_attr("body").name.startswith(graph.name)
        ]
