"""The maker of records from observed steps, which remembers the model across them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from tb_layerlens.capture import structure
from tb_layerlens.capture.data import DataPool, find_data
from tb_layerlens.capture.device.placement import bytes_of
from tb_layerlens.capture.measuring import StepValues
from tb_layerlens.capture.named_outline import NamedOutline
from tb_layerlens.capture.naming import NamedWeight, Names
from tb_layerlens.capture.observed import Feed, ObservedStep, Outline
from tb_layerlens.capture.protocols import Arrays, Observer
from tb_layerlens.capture.series import SeriesList
from tb_layerlens.options import Options, Selection, selects
from tb_layerlens.records import format
from tb_layerlens.records.measurement import Absence, Array
from tb_layerlens.records.measuring import helper_threads
from tb_layerlens.records.names import WEIGHT, Key
from tb_layerlens.records.step import Document, StepRecord
from tb_layerlens.records.structure import Structure
from tb_layerlens.writing.snapshot_files import budget_note

# Data and batch statistics are looked at in the first logged steps, and then with a gap.
_EARLY_BATCHES, _LEAST_GAP = 32, 10


@dataclass
class Harmless:
    """What held `NaN` or `Inf` while training was well, such as attention masks."""

    tensors: set[tuple[Key, str]] = field(default_factory=set)
    inputs: set[str] = field(default_factory=set)
    has_seen_a_step: bool = False


class Recorder:
    """A back end's three parts for one model, and all that its steps have shown of that model."""

    def __init__(self, names: Names, arrays: Arrays, observer: Observer, options: Options) -> None:
        self.names = names
        self.arrays = arrays
        self.observer = observer
        self.options = options
        self.weights: dict[str, NamedWeight] = {}
        """Selected or not."""
        self.structure: Structure | None = None
        self.harmless = Harmless()
        self.unseen: Absence | None = None
        """Why the observer sees no layer, where only the entry point knows."""
        self._helpers: Executor | None = None
        self._has_fallen_back = self._has_told_of_no_room = False
        self._courses: dict[tuple[object, ...], Mapping[int, Sequence[Feed]]] = {}
        """The data flow of each sequence of events that steps have had."""
        self._lack_feeds: set[tuple[object, ...]] = set()
        self._pool, self._pooled_from, self._pooled_at = DataPool(), -1, 0
        self._has_unwritten_data = False
        self._lists: WeakKeyDictionary[Outline, dict[int, SeriesList]] = WeakKeyDictionary()

    def name(self, observed: ObservedStep) -> NamedOutline:
        """Names a logged step, and adds what is new in it to `structure`."""
        assert observed.outline
        arrays, tensors = self.arrays, observed.tensors
        named = NamedOutline(observed.outline, self.names, lambda at: arrays.to_numpy(tensors[at]))
        course = _course(named)
        has_all_feeds = observed.outline.has_all_feeds
        if course not in self._courses or (has_all_feeds and course in self._lack_feeds):
            self._lack_feeds -= {course}
            self._lack_feeds |= set() if has_all_feeds else {course}
            new = structure.describe(named, self.names.tree, arrays)
            self.structure = structure.combine(self.structure, new) if self.structure else new
            self.weights = {weight.name: weight for weight in named.weights} | self.weights
            unwanted = (weight for weight in self.weights.values() if not self._wants(weight))
            self.observer.leave_out({id(weight.variable) for weight in unwanted})
            self._courses[course] = observed.outline.feeds()
        return named

    @property
    def has_one_share(self) -> bool:
        """Whether other workers log the rest of each batch."""
        return self.observer.workers > 1 and not self.observer.sharing.is_mirrored

    @property
    def readable_weights(self) -> list[NamedWeight]:
        return [w for w in self.weights.values() if not w.own.why_unread and w.own.is_there()]

    @property
    def helpers(self) -> Executor:
        self._helpers = self._helpers or helper_threads()
        return self._helpers

    def record(
        self, observed: ObservedStep, step: int, snapshot: bool = False, start: int | None = None
    ) -> StepRecord:
        """With `start`, the step of the latest start, the batch counts towards the data's facts."""
        if self.unseen and observed.outline:
            observed.outline = replace(observed.outline, unseen=self.unseen)
        examples = self.options.examples if snapshot and self.options.max_snapshot_bytes else None
        values, documents = self.values_of(observed), [*observed.documents]
        has_weights = examples is not None and self._has_room_for_weights()
        record = values.record(step, examples, self.helpers, has_weights)
        self.tell_of_fallback(values.fallback)
        if examples is not None and not (has_weights or self._has_told_of_no_room):
            self._has_told_of_no_room = True
            what = f"The weights ({self._weight_bytes():,} bytes) are left out of all snapshots"
            documents.append(budget_note(what, self.options.max_snapshot_bytes))
        if start is not None and start != self._pooled_from:
            self._pool, self._pooled_from, self._pooled_at = DataPool(), start, start
        is_early = self._pool.batches < _EARLY_BATCHES
        in_depth = is_early or abs(step - self._pooled_at) >= _LEAST_GAP
        if start is not None and in_depth:
            values.add_data_to(self._pool)
            self._pooled_at, count, self._has_unwritten_data = step, self._pool.batches, True
            if count & (count - 1) == 0 or count % _EARLY_BATCHES == 0:
                documents += self.take_data()
        internals = values.internals(with_normalization=in_depth)
        if internals.attention or internals.normalization:
            documents.append(Document(format.INTERNALS, internals.to_json()))
        return replace(record, structure=self.structure, documents=documents)

    def tell_of_fallback(self, fallback: Exception | None) -> None:
        if fallback and not self._has_fallen_back:
            self._has_fallen_back = True
            self.observer.failures.append(fallback)

    def take_data(self) -> list[Document]:
        """The data's facts, if batches have been added since they were last taken."""
        is_new, self._has_unwritten_data = self._has_unwritten_data, False
        return [Document(format.DATA, self._pool.facts().to_json())] if is_new else []

    def record_all_layers(self, observed: ObservedStep, step: int) -> StepRecord:
        values = StepValues(observed, self._list_series(observed, None), self.arrays)
        return replace(values.record(step, None, self.helpers), structure=self.structure)

    def values_of(self, observed: ObservedStep) -> StepValues:
        outline, kept = observed.outline, len(observed.weights_before)
        lists = self._lists.setdefault(outline, {}) if outline and outline.is_reused else {}
        if kept not in lists:
            lists[kept] = self._list_series(observed, self.options.layers)
        return StepValues(observed, lists[kept], self.arrays)

    def _list_series(self, observed: ObservedStep, layers: Selection) -> SeriesList:
        named, kept = self.name(observed), observed.weights_before
        data = find_data(named, self._courses[_course(named)])
        tree, count = self.names.tree, len(observed.tensors)
        return SeriesList(named, tree, self.arrays, layers, kept, count, data)

    def weights_now(self) -> dict[Key, Array]:
        """None of them if no snapshot could hold them, since the host may not be able to either."""
        arrays, wanted = self.arrays, self._stored_weights() if self._has_room_for_weights() else []
        values = zip(wanted, arrays.read([one.variable for one in wanted], copy=False), strict=True)
        return {
            Key(weight.name, WEIGHT): arrays.to_numpy(arrays.copies([value])[0])
            for weight, value in values
        }

    def rest(self) -> None:
        """Frees the threads and the kept steps, until the next training."""
        self.observer.history.give_up("training has ended")
        helpers, self._helpers = self._helpers, None
        if helpers:
            helpers.shutdown()

    def _stored_weights(self) -> list[NamedWeight]:
        wanted = (w for w in self.readable_weights if self._wants(w) and not w.own.is_sharded)
        return [one for one in wanted if self.arrays.describe(one.variable).is_real]

    def _weight_bytes(self) -> int:
        types = (self.arrays.describe(one.variable) for one in self._stored_weights())
        return sum(bytes_of(one.shape, one.dtype) for one in types)

    def _has_room_for_weights(self) -> bool:
        return self._weight_bytes() <= self.options.max_snapshot_bytes

    def _wants(self, weight: NamedWeight) -> bool:
        return selects(self.options.layers, weight.layer_name)


def _course(named: NamedOutline) -> tuple[object, ...]:
    calls = ((call.name, call.index) for call in named.calls)
    return (*calls, len(named.outline.events), *(weight.name for weight in named.weights))
