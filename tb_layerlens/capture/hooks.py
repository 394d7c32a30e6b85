"""Stands in for a few functions of TensorFlow and Keras while a step runs.

The stand-ins are process-wide, but act only in threads that have a listener: a listener's method
of the hook's name gets the original function and its arguments.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tb_layerlens.capture.private_keras import Target
from tb_layerlens.capture.private_tf import leave_unconverted


class _Thread(threading.local):
    listener: object = None


@dataclass
class _Patch:
    original: Any
    stand_in: Any
    is_inherited: bool
    users: int = 0


_thread = _Thread()
_lock = threading.Lock()
_patches: dict[Target, _Patch] = {}


def listener() -> object:
    return _thread.listener


class Listening:
    """Sets this thread's listener; None for none. A class, since it is entered on every step."""

    def __init__(self, new: object) -> None:
        self._new = new

    def __enter__(self) -> None:
        self._old, _thread.listener = _thread.listener, self._new

    def __exit__(self, *_: object) -> None:
        _thread.listener = self._old


class Installed:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._done: list[Target] = []

    def __enter__(self) -> None:
        try:
            with _lock:
                for target in self._targets:
                    _install(target)
                    self._done.append(target)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with _lock:
            while self._done:
                _remove(self._done.pop())


def _install(target: Target) -> None:
    hook, owner, attribute = target
    patch = _patches.get(target)
    if patch is None or not patch.users:
        original = getattr(owner, attribute)
        if patch is None or patch.original is not original:
            is_inherited = attribute not in vars(owner)
            patch = _patches[target] = _Patch(original, _stand_in(hook, original), is_inherited)
        setattr(owner, attribute, patch.stand_in)
    patch.users += 1


def _remove(target: Target) -> None:
    _, owner, attribute = target
    patch = _patches[target]
    patch.users -= 1
    if not patch.users and vars(owner).get(attribute) is patch.stand_in:
        if patch.is_inherited:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, patch.original)


def _stand_in(hook: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        handler = getattr(_thread.listener, hook, None)
        if handler is None:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    leave_unconverted(stand_in)
    return stand_in
