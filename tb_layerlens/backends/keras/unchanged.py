"""The undoing of what a probed function does to the Keras layers that it calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tb_layerlens.backends import hooks
from tb_layerlens.backends.attributes import Undo
from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.global_seed import undoing_global_seed
from tb_layerlens.backends.keras.probing import layers_kept
from tb_layerlens.backends.keras.tree import layers_within

_HOOKS = ("layer_call", "layer_build")


@contextlib.contextmanager
def layers_unchanged(undoing: Callable[[Any], Undo]) -> Iterator[None]:
    """Within the scope of the thread's listener. `undoing` takes a variable."""
    targets = [one for one in private.targets() if one[0] in _HOOKS]
    with contextlib.ExitStack() as undos:
        listener = _Keeping(undoing, undos)
        with hooks.Installed(targets), hooks.Listening(listener):
            yield


class _Keeping:
    """Stands before the thread's listener."""

    def __init__(self, undoing: Callable[[Any], Undo], undos: contextlib.ExitStack) -> None:
        self._listener = hooks.listener()
        self._undoing, self._undos = undoing, undos
        self._kept: dict[int, object] = {}
        with hooks.Listening(None):
            undos.callback(undoing_global_seed())

    def __getattr__(self, hook: str) -> Any:
        return getattr(self._listener, hook)

    def layer_call(self, original: hooks.Original, layer: Any, /, *args: Any, **kw: Any) -> Any:
        self._keep_variables(layer)
        # Building sets attributes that must stay.
        if all(one.built for one in layers_within(layer)) and self._is_new(layer):
            self._undos.enter_context(layers_kept([layer]))
        return self._passed_on("layer_call", original, layer, *args, **kw)

    def layer_build(self, original: hooks.Original, layer: Any, /, *args: Any, **kw: Any) -> Any:
        was_built = layer.built
        result = self._passed_on("layer_build", original, layer, *args, **kw)
        if not was_built:
            self._keep_variables(layer)
        return result

    def _passed_on(self, hook: str, original: hooks.Original, /, *args: Any, **kw: Any) -> Any:
        handler = getattr(self._listener, hook, None)
        return handler(original, *args, **kw) if handler else original(*args, **kw)

    def _keep_variables(self, layer: Any) -> None:
        with hooks.Listening(None):
            for variable in filter(self._is_new, private.state_of(layer)):
                self._undos.callback(self._undoing(variable))

    def _is_new(self, thing: object) -> bool:
        is_new, self._kept[id(thing)] = id(thing) not in self._kept, thing
        return is_new
