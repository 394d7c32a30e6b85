"""What a step may change beside the variables, if its Python code runs each time."""

import contextlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

from tb_layerlens.backends.attributes import Undo, attributes_kept
from tb_layerlens.backends.keras import facts, private
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.tree import layers_within
from tb_layerlens.records.facts import LayerRole


class PythonState:
    """As it is before the first step that a replay would run."""

    def __init__(self, model: Any) -> None:
        custom = (one for one in layers_within(model) if facts.role_of(one) is LayerRole.CUSTOM)
        self._own_code = [model, *custom]
        self._numbers = self._numbers_now()
        self._seed, self._rewind_seed = private.global_seed(), undoing_global_seed()

    @property
    def has_new_seed(self) -> bool:
        """Where it began is not known, so the steps so far cannot be replayed."""
        return private.global_seed() is not self._seed

    @property
    def has_changed(self) -> bool:
        """Then a replay would start from other numbers than the step did."""
        return self._numbers_now() != self._numbers

    @contextlib.contextmanager
    def replaying(
        self, undoing_own: Callable[[Any], Undo | None] = lambda _: None
    ) -> Iterator[None]:
        undo_seed = undoing_global_seed()
        try:
            if not self.has_new_seed:
                self._rewind_seed()
            with attributes_kept(map(vars, self._own_code), undoing_own):
                yield
        finally:
            undo_seed()

    def _numbers_now(self) -> list[object]:
        """Those that the layers' public attributes hold, and the sizes of their collections."""
        named = (pair for layer in self._own_code for pair in vars(layer).items())
        # A wrapped module's mode is set anew by each call.
        values = (v for name, v in named if not name.startswith("_") and name != "training")
        plain = (v for v in values if isinstance(v, int | float | list | dict | set))
        return [len(one) if isinstance(one, Sized) else one for one in plain]
