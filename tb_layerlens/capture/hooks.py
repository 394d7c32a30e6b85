"""Stands in for a few functions of TensorFlow and Keras while a step runs.

The stand-ins are process-wide, but act only in threads that have a listener: a listener's method
of the hook's name gets the original function and its arguments.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tb_layerlens.capture.private_keras import Target
from tb_layerlens.capture.private_tf import leave_unconverted

T = TypeVar("T")


class _Thread(threading.local):
    listener: object = None


@dataclass(slots=True)
class _Patch:
    hook: str
    owner: Any
    attribute: str
    original: Any = None
    stand_in: Any = None
    is_inherited: bool = False
    users: int = 0


_thread = _Thread()
_lock = threading.Lock()
_patches: dict[Target, _Patch] = {}


def listener() -> object:
    return _thread.listener


class Listening:
    """Sets this thread's listener; None for none."""

    def __init__(self, new: object) -> None:
        self._new = new

    def __enter__(self) -> None:
        self._old, _thread.listener = _thread.listener, self._new

    def __exit__(self, *_: object) -> None:
        _thread.listener = self._old


def heard_by(new: object, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`Listening` around one call. Each further function costs an unlogged step microseconds."""
    old, _thread.listener = _thread.listener, new
    try:
        return function(*args, **kwargs)
    finally:
        _thread.listener = old


class Installed:
    """May be entered again and again."""

    def __init__(self, targets: Sequence[Target]) -> None:
        with _lock:
            self._patches = [_patches.setdefault(one, _Patch(*one)) for one in targets]

    def __enter__(self) -> None:
        with _lock:
            # Whatever can fail comes before any change.
            found = [getattr(patch.owner, patch.attribute) for patch in self._patches]
            for patch, original in zip(self._patches, found, strict=True):
                if not patch.users:
                    if original is not patch.original:
                        patch.original, patch.stand_in = original, _stand_in(patch.hook, original)
                        patch.is_inherited = patch.attribute not in vars(patch.owner)
                    setattr(patch.owner, patch.attribute, patch.stand_in)
                patch.users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            for patch in self._patches:
                patch.users -= 1
                if not patch.users and vars(patch.owner).get(patch.attribute) is patch.stand_in:
                    if patch.is_inherited:
                        delattr(patch.owner, patch.attribute)
                    else:
                        setattr(patch.owner, patch.attribute, patch.original)


def _stand_in(hook: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        handler = getattr(_thread.listener, hook, None)
        if handler is None:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    leave_unconverted(stand_in)
    return stand_in
