"""Stand-ins for a few of a framework's functions, installed while a step runs.

The stand-ins are process-wide, but act only in threads that have a listener: a listener's method
of the hook's name gets the original function and its arguments.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Original = Callable[..., Any]
Target = tuple[str, Any, str]
"""A hook's name, and the object and attribute that it stands in for."""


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
_patches: dict[tuple[Target, object], _Patch] = {}


def listener() -> object:
    return _thread.listener


def set_listener(new: object) -> None:
    """For a listener whose time is no scope."""
    _thread.listener = new


class Listening:
    """A scope in which this thread has another listener; None for none."""

    def __init__(self, new: object) -> None:
        self._new = new

    def __enter__(self) -> None:
        self._old, _thread.listener = _thread.listener, self._new

    def __exit__(self, *_: object) -> None:
        _thread.listener = self._old


class Installed:
    """A scope for stand-ins, which may be entered again and again. `mark` gets each new one.

    `make` is for stand-ins that find their listeners in another way.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        mark: Callable[[Any], object] = id,
        make: Callable[[str, Original], Original] | None = None,
    ) -> None:
        self._mark, self._make = mark, make or stand_in
        with _lock:
            self._patches = [_patches.setdefault((one, make), _Patch(*one)) for one in targets]

    def __enter__(self) -> None:
        with _lock:
            # Whatever can fail comes before any change.
            found = [getattr(patch.owner, patch.attribute) for patch in self._patches]
            for patch, original in zip(self._patches, found, strict=True):
                if not patch.users:
                    if original is not patch.original:
                        patch.original, patch.stand_in = original, self._make(patch.hook, original)
                        self._mark(patch.stand_in)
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


def stand_in(hook: str, original: Original) -> Original:
    @functools.wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        handler = getattr(_thread.listener, hook, None)
        if handler is None:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return heard
