"""The capture wing's face: runs steps and gives their records."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tb_layerlens.capture import private_keras, private_tf, structures
from tb_layerlens.capture.agenda import Agenda
from tb_layerlens.capture.assembly import Assembly
from tb_layerlens.capture.before import read
from tb_layerlens.capture.layout import Layout
from tb_layerlens.capture.naming import NamedWeight
from tb_layerlens.capture.observer import Capture, Observer
from tb_layerlens.capture.plan import Nested
from tb_layerlens.capture.readings import is_real
from tb_layerlens.capture.traces import eager_document, trace_document
from tb_layerlens.options import Options, selects
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.measuring import helper_threads
from tb_layerlens.records.names import WEIGHT, Key
from tb_layerlens.records.step import Document, StepRecord
from tb_layerlens.records.structure import Structure


class Recorder:
    """Remembers the structure across steps, and says what is new."""

    def __init__(self, model: Any, options: Options) -> None:
        self.observer = Observer(model, options)
        self.weights: Sequence[NamedWeight] = ()
        """All that the steps have shown, selected or not."""
        self.structure: Structure | None = None
        self.helpers = helper_threads()
        self._options = options
        self._courses: set[tuple[str, ...]] = set()
        self._agendas: dict[object, Agenda] = {}
        self._documents: list[Document] = []

    def lay_out(self, capture: Capture) -> Layout:
        layout = Layout(capture, self.observer.names)
        course = (*(call.name for call in layout.calls), *layout.losses)
        if course not in self._courses:
            self._courses.add(course)
            new = structures.describe(layout)
            self.structure = structures.combine(self.structure, new) if self.structure else new
            self.weights = list(dict.fromkeys([*layout.weights, *self.weights]))
            self.observer.leave_out({id(w.variable) for w in self.weights if not self._wants(w)})
            is_eager = any(len(path) == 1 for path in (*layout.call_at, *layout.loss_at))
            if is_eager and len(self._courses) == 1:
                self._documents.append(eager_document(capture.eager_ops, self._names_by_handle()))
        return layout

    def agenda_of(self, capture: Capture) -> Agenda:
        """A step that only calls traced functions is laid out once."""
        entries, befores = capture.plan.entries, capture.before.values
        is_fixed = all(isinstance(entry, Nested) for entry in entries)
        key = (*entries, *befores) if is_fixed else None
        agenda = self._agendas.get(key)
        if agenda is None:
            layout = self.lay_out(capture)
            agenda = Agenda(layout, self._options.layers, befores, len(capture.payload))
            if is_fixed:
                self._agendas[key] = agenda
        return agenda

    def record(
        self, capture: Capture, agenda: Agenda, step: int, returned: object, snapshot: bool
    ) -> StepRecord:
        options = self._options
        examples = options.examples if snapshot and options.max_snapshot_bytes else None
        assembly = Assembly(capture, agenda, self.observer.settings.on_device)
        record = assembly.record(step, returned, examples, self.helpers)
        return replace(record, structure=self.structure)

    @property
    def has_documents(self) -> bool:
        return bool(self._documents or self.observer.new_traces)

    def take_documents(self) -> list[Document]:
        """The graphs of the traces that have appeared since the last call."""
        traces, self.observer.new_traces = self.observer.new_traces, []
        documents, self._documents = self._documents, []
        # Functions beside the step, such as a metric's, have no twin and are of no interest.
        return documents + [
            trace_document(trace, function, index, self._name_of)
            for trace, function, index in traces
            if not trace.twins or any(trace.twins.values())
        ]

    def weights_now(self) -> dict[Key, Array]:
        values = ((w.name, read(w.variable)) for w in self.weights if self._wants(w))
        return {Key(name, WEIGHT): private_tf.view(one) for name, one in values if is_real(one)}

    def _wants(self, weight: NamedWeight) -> bool:
        return selects(self._options.layers, weight.layer_name)

    def _name_of(self, variable: Any) -> str | None:
        weight = self.observer.names.known_weight(variable)
        return weight.name if weight else None

    def _names_by_handle(self) -> dict[int, str]:
        return {
            private_tf.tensor_id(part.handle): weight.name
            for weight in self.weights
            for part in getattr(weight.variable, "values", None) or [weight.variable]
        }


def batches_seen(optimizers: Sequence[Any]) -> dict[int, int]:
    """Keyed like `Before.batches_seen`."""
    counters = map(private_keras.batches_seen, optimizers)
    return {id(counter): int(read(counter)) for counter in counters if counter is not None}


def worker_of(capture: Capture) -> int:
    strategy = capture.plan.strategy
    return private_tf.worker_of(strategy)[0] if strategy else 0
