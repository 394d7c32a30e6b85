"""What a step reads and may change beside the variables, if its Python code runs each time."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tb_layerlens.backends.attributes import attributes_kept
from tb_layerlens.backends.keras import facts, private
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.tree import layers_within
from tb_layerlens.records.facts import LayerRole

# A wrapped module's mode is set anew by each call, and a callback may ask to stop at any time.
_NO_SETTINGS = ("training", "stop_training", "built")


class PythonState:
    """From the first step that a replay would run."""

    def __init__(self, model: Any, *others: Any) -> None:
        layers = [layer for one in (model, *others) for layer in layers_within(one)]
        custom = (one for one in layers if facts.role_of(one) is LayerRole.CUSTOM)
        self._own_code = [model, *custom]
        self._first = self._state_of_own_code()
        self._seed, self._rewind_seed = private.global_seed(), undoing_global_seed()
        optimizer = private.inner_optimizer(model.optimizer)
        owners = layers if optimizer is None else [*layers, optimizer]
        self._places = [
            (vars(one), name) for one in owners for name, _ in _public(one, int | float)
        ]
        self._settings: list[list[Any]] = []
        """For each step, the numbers in those places, which callbacks may set."""

    @property
    def has_new_seed(self) -> bool:
        """Where it began is not known, so the steps so far cannot be replayed."""
        return private.global_seed() is not self._seed

    @property
    def has_changed(self) -> bool:
        """Such code is likely to have effects that cannot be undone."""
        return self._state_of_own_code() != self._first

    def add_step(self) -> None:
        self._settings.append(self._settings_now())

    def go_to_step(self, index: int) -> None:
        """Only while `replaying`."""
        self._set(self._settings[index])

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with contextlib.ExitStack() as scope:
            scope.callback(undoing_global_seed())
            scope.callback(self._set, self._settings_now())
            scope.enter_context(attributes_kept(map(vars, self._own_code)))
            if not self.has_new_seed:
                self._rewind_seed()
            yield

    def _settings_now(self) -> list[Any]:
        return [store.get(name) for store, name in self._places]

    def _set(self, settings: list[Any]) -> None:
        for (store, name), value in zip(self._places, settings, strict=True):
            if name in store:
                store[name] = value

    def _state_of_own_code(self) -> list[object]:
        """The numbers that its public attributes hold, and the sizes of their collections."""
        kinds = int, float, list, dict, set
        values = (value for layer in self._own_code for _, value in _public(layer, kinds))
        return [one if isinstance(one, int | float) else len(one) for one in values]


def _public(owner: Any, kinds: Any) -> list[tuple[str, Any]]:
    found = (pair for pair in vars(owner).items() if isinstance(pair[1], kinds))
    return [(name, one) for name, one in found if name[:1] != "_" and name not in _NO_SETTINGS]
