"""A jitted step's twins: the same computation, giving out its losses or all that we look at."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from tb_layerlens.backends import hooks, random_numbers
from tb_layerlens.backends.jax.arrays import DIALECT, free_bytes
from tb_layerlens.backends.jax.jitting import Jitted, Jitting
from tb_layerlens.backends.jax.listener import GRADIENT_TARGETS, OP_TARGETS
from tb_layerlens.backends.jax.remat import REMAT_TARGETS, RematListener
from tb_layerlens.backends.jax.stacks import StackingSlots
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.dense.observer import Seen, losses_in, outline_of
from tb_layerlens.backends.keras.dense.slots import DenseSlots
from tb_layerlens.backends.keras.outliner import Outliner
from tb_layerlens.backends.keras.sightings import Settings, Sightings, name_batch
from tb_layerlens.backends.keras.stale_traces import DifferentTraceError
from tb_layerlens.capture.device.transfer import Row
from tb_layerlens.capture.protocols import Arrays

Step = Callable[[Any, Any], tuple[Any, Any]]
"""Takes the state and a batch, and gives the logs and the new state."""

_ADDRESS = re.compile(r"0x[0-9a-f]+")


class Look(NamedTuple):
    """One way of looking at a step. `variables` are those of its state, in order."""

    step: Step
    variables: Sequence[Any]
    settings: Settings
    arrays: Arrays
    is_logged: bool
    jitting: Jitting | None = None
    """Of a step that gets twins."""

    def run(
        self, state: Any, data: Any, is_twin: bool, is_again: bool = False
    ) -> tuple[Any, Callable[[], Seen]]:
        """The step's result, and a function that gives what was seen."""
        arrays = zip(jax.tree.leaves(state), self.variables, strict=False)
        variables = {id(one): variable for one, variable in arrays}
        listener = RematListener(Sightings(self.settings), variables, self.is_logged, is_twin)
        targets = [one for one in private.targets() if self.is_logged or one[0] == "scale_loss"]
        targets.append(private.scope_target())
        if self.is_logged:
            targets += [*OP_TARGETS, *private.probability_targets(), *private.operation_targets()]
        targets += random_numbers.TARGETS if is_twin or is_again or self.settings.is_probe else ()
        installed = hooks.Installed([*GRADIENT_TARGETS, *REMAT_TARGETS, *targets])
        with installed, hooks.Listening(listener), _holding_tracers():
            result = self.step(state, data)

        def seen() -> Seen:
            if not self.is_logged:
                listener.take_outer()
                return losses_in(listener.sightings)
            feeds = listener.feeds(name_batch(data, DIALECT))
            slots = StackingSlots if self.jitting and not self.jitting.is_sharded else DenseSlots
            outliner = Outliner(listener.sightings, slots(self.arrays, self.settings))
            return outline_of(listener.sightings, outliner, lambda: feeds, is_reused=is_twin)

        return result, seen


class Twin:
    """For one shape of batch. On the host a logged one leaves the state, and so the weights."""

    def __init__(self, look: Look, state: Any, data: Any) -> None:
        def twin(state: Any, data: Any) -> Any:
            (logs, state), seen = look.run(state, data, is_twin=True)
            found = seen()
            self.seen, self.has_loss = found._replace(tensors=(), losses=()), bool(found.losses)
            batch, given_out = jax.tree.leaves(data), list[Any]()
            # A function that gives out its batch copies it.
            places = {id(one): at for at, one in enumerate(batch) if is_placed[at]}
            self._places: list[tuple[int, int | None]] = []
            """Of each tensor, among the batch and what is given out, and its row in that."""
            for one in found.tensors:
                whole, row = (one.stack, one.index) if isinstance(one, Row) else (one, None)
                if id(whole) not in places:
                    places[id(whole)] = len(batch) + len(given_out)
                    given_out.append(whole)
                self._places.append((places[id(whole)], row))
            return logs, state, (given_out, list(found.losses))

        is_placed = [isinstance(one, jax.Array) for one in jax.tree.leaves(data)]
        assert look.jitting
        self.jitting, self.is_on_device = look.jitting, look.settings.on_device
        self.takes_state = bool(self.jitting.donated) and (self.is_on_device or not look.is_logged)
        """Whether a run takes over the memory of its state."""
        self._function = Jitted(twin, self.jitting, self.takes_state)
        self.has_run = False
        self._needed_bytes: int | None = None
        with _holding_tracers():
            self.program = _program(self._function, state, data)
        in_state = set(map(id, jax.tree.leaves(state)))
        self._constants = in_state.intersection(map(id, _constants(self.program)))

    def __call__(self, state: Any, data: Any) -> tuple[Any, Any, Seen]:
        logs, state, (given_out, losses) = self._function(self.spared(state), data)
        own = [*jax.tree.leaves(data), *given_out]
        tensors = [own[at] if row is None else Row(own[at], row) for at, row in self._places]
        return logs, state, self.seen._replace(tensors=tensors, losses=losses)

    def spared(self, state: Any) -> Any:
        """With copies of the arrays that the step also holds on to, and so must not use up."""
        if not (self._constants and self.takes_state):
            return state
        return jax.tree.map(lambda x: x.copy() if id(x) in self._constants else x, state)

    def fits(self, state: Any, data: Any) -> bool:
        """Whether the devices have room for a run now, as far as they tell."""
        array = jax.tree.leaves(state)[0]
        if (free := free_bytes(array)) is None:
            return True
        if self._needed_bytes is None:  # Running the twin uses the same compilation.
            memory = self._function.lower(state, data).compile().memory_analysis()
            outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
            self._needed_bytes = memory.temp_size_in_bytes + outputs
        if self._needed_bytes > free:  # The step before may still hold its memory.
            free = free_bytes(array.block_until_ready()) or 0
        return self._needed_bytes <= free


def checked_twins(look: Look, own: Step, state: Any, data: Any) -> tuple[Twin, Twin]:
    """The twin for `look`, and one for the losses alone, which must be op for op the user's step.

    `own` is the user's jitted function. It is traced first, if it has not been yet.
    """
    theirs = _program(own, state, data)
    light = Twin(look._replace(is_logged=False), state, data)
    if not _is_same(light.program, theirs):
        raise DifferentTraceError
    if not look.is_logged:
        return light, light
    try:
        return Twin(look, state, data), light
    except Exception:  # Some ops before the first weight have no derivative.
        modest = look._replace(settings=replace(look.settings, watches=False))
        return Twin(modest, state, data), light


def _holding_tracers() -> Any:
    """A listener keeps them beyond their traces, which a search for leaks would take for one."""
    return jax.check_tracer_leaks(False)


def _program(function: Callable[..., Any], state: Any, data: Any) -> Any:
    """What a jitted function computes. It comes from the cache that calling it uses."""
    calls = jax.make_jaxpr(function)(state, data).eqns
    return next(one.params["jaxpr"] for one in calls if one.primitive.name in ("jit", "pjit"))


def _constants(program: Any) -> Iterator[Any]:
    """Also those of the functions within it."""
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        for one in jax.tree.leaves(list(equation.params.values())):
            if isinstance(one, ClosedJaxpr | Jaxpr):
                yield from _constants(one)


def _is_same(one: Any, other: Any) -> bool:
    texts = {
        _ADDRESS.sub("", str(own.jaxpr.replace(invars=[], outvars=[]))) for own in (one, other)
    }
    constants = zip(one.consts, other.consts, strict=False)
    return len(texts) == 1 and all(a is b or np.array_equal(a, b, True) for a, b in constants)
