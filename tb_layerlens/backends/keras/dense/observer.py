"""What the observers of JAX and PyTorch share: optimizers, failures, and making the outline."""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.outliner import Outliner
from tb_layerlens.backends.keras.returned import mean_loss, numbers_in, scaler_state
from tb_layerlens.backends.keras.sightings import (
    SeenCall,
    SeenLoss,
    Settings,
    Sightings,
    name_batch,
)
from tb_layerlens.backends.keras.tree import layers_within, variables_within
from tb_layerlens.capture.device.keeping import WeightKeeper
from tb_layerlens.capture.device.shortage import (
    NoExamplesError,
    TooLargeError,
    examples_take_much,
)
from tb_layerlens.capture.observed import Feed, Numbers, ObservedStep, Outline
from tb_layerlens.capture.protocols import Arrays, Counts, History, LossScale, NoHistory
from tb_layerlens.failures import cause_of
from tb_layerlens.records.measurement import Absence
from tb_layerlens.records.sharing import Sharing
from tb_layerlens.records.step import Document

Late = Callable[[], list[float]]
"""Gives numbers that have been sent for."""


class Seen(NamedTuple):
    """What one run of a step gave out. Of one that is not logged, only the losses."""

    outline: Outline | None
    tensors: Sequence[Any]
    losses: Sequence[Any]
    trained: frozenset[int]
    optimizers: Sequence[Any] = ()
    layers: Sequence[Any] = ()
    """The outermost ones that were called. They need not be the model's."""


def losses_in(sightings: Sightings) -> Seen:
    losses = [one for one in sightings.seen if isinstance(one, SeenLoss)]
    trained = frozenset(id(variable) for loss in losses for variable in loss.variables)
    return Seen(None, (), [loss.targets[0] for loss in losses if loss.targets], trained)


def unseen(why: str, logged: bool) -> Seen:
    """For a step that we could not look into."""
    outline = Outline((), dict, unseen=Absence("unseen", f"not logged: {why}"))
    return Seen(outline if logged else None, (), (), frozenset())


def outline_of(
    sightings: Sightings,
    outliner: Outliner,
    feeds: Callable[[], Mapping[int, Sequence[Feed]]],
    **more: Any,
) -> Seen:
    """`more` has further fields of the `Outline`."""
    if sightings.failure:
        raise sightings.failure
    optimizers = list(sightings.optimizers.values())
    events = [event for one in sightings.seen for event in outliner.events(one)]
    outline = Outline(
        events,
        functools.cache(feeds),
        *private.optimizer_facts(optimizers),
        **more,
    )
    found, tensors = losses_in(sightings), outliner.slots.finished()
    calls = (one for one in sightings.seen if isinstance(one, SeenCall) and one.caller is None)
    layers = [one.layer for one in calls if private.is_layer(one.layer)]
    return found._replace(outline=outline, tensors=tensors, optimizers=optimizers, layers=layers)


class DenseObserver(ABC):
    """The part of an `Observer` that needs no framework. `begin` only says what `run` will do."""

    worker, workers, sharing = 0, 1, Sharing()

    def __init__(self, settings: Settings, arrays: Arrays) -> None:
        self.history: History = NoHistory("the step is not one that can be replayed")
        self.failures: list[Exception] = []
        self.settings, self.arrays = settings, arrays
        self.optimizers: Sequence[Any] = [getattr(settings.names.model, "optimizer", None)]
        self.models: list[Any] = [one for one in [settings.names.model] if one is not None]
        self._is_logged = self._has_snapshot = False
        self._rate: Callable[[], float] | None = None
        self._observed: ObservedStep | Exception = ObservedStep()
        self._left_out: set[int] = set()
        self._variables: list[Any] | None = None
        self._keeper = WeightKeeper(arrays, 0)
        self._causes: set[str] = set()

    @abstractmethod
    def value_of(self, variable: Any) -> Any:
        """As it is now, without a copy."""

    @abstractmethod
    def send_for(self, tensor: Any) -> Callable[[], float]:
        """Starts to bring its sum to the host. The function waits for that alone."""

    def begin(self, logged: bool, snapshot: bool = True) -> None:
        self._is_logged, self._has_snapshot = logged, snapshot

    def end(self, result: object) -> ObservedStep:
        observed, self._observed = self._observed, ObservedStep()
        if isinstance(observed, Exception):
            raise observed
        if not (observed.outline and self.settings.on_device and self.arrays.has_devices):
            observed.read_numbers(self.arrays.to_numpy)
        return observed

    def cancel(self) -> None:
        self._observed = ObservedStep()

    def counts(self) -> Counts:
        return {key: int(self.total(one)) for key, one in self._counts(self.optimizers).items()}

    def loss_scale(self) -> LossScale | None:
        found = next(filter(None, map(private.loss_scale, self.optimizers)), None)
        return LossScale(self.number(found[0]), found[1]) if found else None

    def leave_out(self, variables: set[int]) -> None:
        self._left_out, self._variables = variables, None

    def add_model(self, model: Any) -> None:
        """One that the step turns out to call, or has built."""
        if not any(one is model for own in self.models for one in layers_within(own)):
            self.models.append(model)
        self._variables = None

    def take_graphs(self, name_of: Callable[[Any], str | None]) -> Sequence[Document]:
        return ()

    def number(self, variable: Any) -> float:
        return self.total(self.value_of(variable))

    def total(self, tensor: Any) -> float:
        array = self.arrays.to_numpy(tensor)
        return float(array.sum(dtype="float64") if array.ndim else array)

    def loss_totals(self) -> Late:
        """Keras' running total of the loss, and its count."""
        return self._send_for_all(private.loss_totals(self.settings.names.model))

    def _counts(self, optimizers: Sequence[Any]) -> dict[Hashable, Any]:
        counts = ((one, self._count_of(one)) for one in optimizers)
        return {weakref.ref(one): count for one, count in counts if count is not None}

    def _count_of(self, optimizer: Any) -> Any:
        counter = private.batches_seen(optimizer)
        return None if counter is None else self.value_of(counter)

    def _numbers_of(self, optimizers: Sequence[Any]) -> Numbers:
        """Their rate and their counts, before a logged step changes those."""
        rate = self._learning_rate(optimizers, logged=True)
        counts = {key: self._number_now(one) for key, one in self._counts(optimizers).items()}
        return Numbers((), None if rate is None else self._number_now(rate), counts, {})

    def _before(self, logged: bool, is_again: bool, all_weights: bool) -> ObservedStep:
        """What must be read before the step runs."""
        observed = ObservedStep()
        rate = None if logged else self._learning_rate(self.optimizers, logged)
        self._rate = None if rate is None else self.send_for(rate)
        if logged:
            if self._variables is None or all_weights:
                variables = [one for model in self.models for one in variables_within(model)]
                self._variables = [one for one in variables if id(one) not in self._left_out]
            variables = variables if all_weights else self._variables
            variables = [] if self.settings.is_validation else variables
            room = math.inf if is_again else self.settings.room_for_weights(self._has_snapshot)
            self._keeper = WeightKeeper(self.arrays, room)
            observed.weights_before = self._keep_weights(variables)
            observed.unread = self._numbers_of(self.optimizers)
        return observed

    def _keep_weights(self, variables: Sequence[Any]) -> dict[int, Any]:
        values = self._keeper.keep(variables)
        if self._keeper.fallback:
            self._report(self._keeper.fallback)
        return dict(zip(map(id, variables), values, strict=True))

    def _number_now(self, value: Any) -> Any:
        """On a device a copy, which is read later without a wait of its own."""
        is_on_device = self.arrays.has_devices and self.arrays.device_of(value)
        return self.arrays.copies([value])[0] if is_on_device else self.total(value)

    def _make_room(self, observed: ObservedStep) -> None:
        """After the device has run out of memory."""
        self.history.give_up("the device ran out of memory")
        kept = WeightKeeper(self.arrays, 0).shrunk(observed.weights_before.values())
        observed.weights_before = dict(zip(observed.weights_before, kept, strict=True))

    def _do_with_less(self, data: Any) -> NoExamplesError | TooLargeError:
        """After a logged step had no room. It gives up the examples first."""
        shapes = (one.shape for _, one in name_batch(data, self.settings.dialect))
        if not examples_take_much(self.settings.examples, shapes):
            return TooLargeError()
        self.settings = replace(self.settings, examples=0)
        return NoExamplesError()

    def _send_for_all(self, variables: Sequence[Any]) -> Late:
        sent = [self.send_for(self.value_of(one)) for one in variables]
        return lambda: [one() for one in sent]

    def _complete(
        self, observed: ObservedStep, seen: Seen, data: Any, logs: Any, totals: Late | None = None
    ) -> ObservedStep:
        """`totals` are from before the step. An unseen loss is taken from their change."""
        totals = None if seen.losses else totals
        dialect, after = self.settings.dialect, totals and self.loss_totals()
        rate, self._rate = self._rate, None
        if observed.unread:
            observed.unread = observed.unread._replace(
                losses=[[one] for one in seen.losses], returned=numbers_in(logs, dialect)
            )
            observed.losses = mean_loss(totals(), after()) if totals and after else ()
        else:
            losses = list(map(self.send_for, seen.losses))
            scaler = self._send_for_all(private.scaler_variables(self.optimizers))

            def fetch(observed: ObservedStep) -> None:
                observed.losses = [loss() for loss in losses]
                observed.learning_rate = rate() if rate else None
                observed.scaler_after = scaler_state(scaler())
                if totals and after:
                    observed.losses = mean_loss(totals(), after())

            observed.fetch = fetch
        observed.trained = seen.trained
        observed.batch = functools.partial(name_batch, data, dialect)
        if seen.outline:
            observed.outline, observed.tensors = seen.outline, seen.tensors
            self.optimizers = seen.optimizers or self.optimizers
        return observed

    def _report(self, error: Exception) -> None:
        if cause_of(error) not in self._causes:
            self._causes.add(cause_of(error))
            self.failures.append(error)

    def _learning_rate(self, optimizers: Sequence[Any], logged: bool) -> Any:
        wanted = () if self.settings.is_validation else optimizers
        rates = (self._rate_of(one, logged) for one in wanted)
        return next((one for one in rates if one is not None), None)

    def _rate_of(self, optimizer: Any, logged: bool) -> Any:
        """A schedule takes too long to work out on every step."""
        rate = private.learning_rate(optimizer)
        if private.is_variable(rate):
            return self.value_of(rate)
        if logged and hasattr(rate, "get_config"):
            accumulates = private.inner_optimizer(optimizer).gradient_accumulation_steps
            now = rate(self._count_of(optimizer) // (accumulates or 1))
            return private.keras_ops().convert_to_tensor(now)
        return None
