"""A hand-written, jitted step that trains Keras' models on JAX, as the core's `Loop`."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax

from tb_layerlens.backends.jax import private
from tb_layerlens.backends.jax.arrays import DIALECT
from tb_layerlens.backends.jax.jitting import State
from tb_layerlens.backends.jax.layout import Call, Data, Layout
from tb_layerlens.backends.jax.observer import JaxObserver
from tb_layerlens.backends.keras.loops import Parameters, check_model, subject_of
from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.keras.tree import KerasTree
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.failures import cause_of
from tb_layerlens.options import Options

_NOT_JITTED = "on JAX, watch needs the function that jax.jit gave, with jit turned on"
_SEVERAL = "in several processes of JAX, only fit can be followed"
_WITHIN = "the step was called within a jitted function. Watch that outer function instead"


class Loop:
    def __init__(self, train_step: Callable[..., Any], model: Any, options: Options) -> None:
        check_model(model)
        self._jitted, self._bound, self._keywords = _unbound(train_step)
        self.subject = subject_of(model, train_step, private.is_jitted(train_step))
        names = Names(KerasTree("jax"), model)
        self._observer = observer = JaxObserver(
            Settings.of(options, names, DIALECT, on_device=True),
            functools.partial(_step, is_jitted=False),
            lambda: self._layout.groups,
            is_jitted=True,
            jitting=lambda _, data: data.layout.jitting,
        )
        observer.optimizers = []
        self.recorder = Recorder(names, observer.arrays, observer, options)
        self._layouts: dict[Hashable, Layout | str] = {}
        """For each form of call, or why it cannot be followed."""
        self._variables: dict[str, Any] = {}
        self._layout: Any = None
        self._leaves: list[Any] = []
        self._latest: State = ()

    def before_call(self, args: Any, kwargs: Any) -> str:
        if not private.is_jitted(self._jitted) or jax.config.jax_disable_jit:
            return _NOT_JITTED
        if jax.process_count() > 1:
            return _SEVERAL
        args, kwargs = (*self._bound, *args), self._keywords | kwargs
        numbers, keywords = private.static_arguments(self._jitted, len(args))
        given = {**dict(enumerate(args)), **kwargs}
        static = {key: given.pop(key) for key in (*numbers, *keywords) if key in given}
        # In the order in which `jit` flattens them.
        keys = [key for key in given if isinstance(key, int)] + sorted(kwargs.keys() & given)
        leaves, tree = jax.tree.flatten([given[key] for key in keys])
        if any(isinstance(one, jax.core.Tracer) for one in leaves):
            return _WITHIN
        form = tree, tuple(keys), tuple((key, type(one), one) for key, one in static.items())
        if form not in self._layouts:
            traced = self._jitted.trace(*args, **kwargs)
            names = dict(zip(range(len(args)), Parameters(self._jitted).of(args, {}), strict=True))
            paths = (
                (names[key][0] if key in names else key, path)
                for key in keys
                for path, _ in jax.tree.leaves_with_path(given[key])
            )
            rebuild = functools.partial(_rebuilt, tree, keys, static)
            self._add(form, Call([_name(*one) for one in paths], rebuild), traced, leaves)
        if isinstance(layout := self._layouts[form], str):
            return layout
        self._change_to(layout)
        self._leaves = leaves
        return ""

    def run(self, session: Session, args: Any, kwargs: Any) -> Any:
        layout, observer = self._layout, self._observer
        (state, data), self._leaves = layout.split(self._leaves), []
        if self._latest and all(map(_is_same, state, self._latest)):
            state = self._latest  # Else the NaN watch looks for what was set from outside.
        observer.hold(state)
        own = functools.partial(_step, is_jitted=True)
        logs, self._latest = session.run(functools.partial(observer.run, own, state, data))
        return layout.result(logs, self._latest)

    def _add(self, form: Hashable, call: Call, traced: Any, leaves: list[Any]) -> None:
        try:
            layout = Layout(self._jitted, call, traced, leaves, self._variables)
        except Exception as error:
            self._layouts[form] = cause_of(error)
            return
        if layout.variables.keys() - self._variables.keys():
            self._layouts.clear()  # They lack the new ones.
        self._layouts[form], self._variables = layout, self._variables | layout.variables
        observer, survey = self._observer, layout.survey
        observer.optimizers = list(dict.fromkeys([*observer.optimizers, *survey.optimizers]))
        for model in survey.models:
            observer.add_model(model)

    def _change_to(self, layout: Layout) -> None:
        old, self._layout = self._layout, layout
        if old and old is not layout:
            self._observer.forget_places()
            if old.form != layout.form:
                self._observer.history.give_up("the step's arguments changed their form")
                self._latest = ()


def _step(state: State, data: Data, is_jitted: bool) -> tuple[Any, State]:
    return data.layout.step(state, data, is_jitted)


def _unbound(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """With the arguments that a method or a `partial` passes it."""
    if isinstance(function, functools.partial):
        inner, args, kwargs = _unbound(function.func)
        return inner, (*args, *function.args), kwargs | function.keywords
    if inspect.ismethod(function):
        return function.__func__, (function.__self__,), {}
    return function, (), {}


def _name(argument: Any, path: Any) -> str:
    own = jax.tree_util.keystr(path, simple=True, separator=":")
    return f"{argument}:{own}" if path else str(argument)


def _rebuilt(tree: Any, keys: list[Any], static: dict[Any, Any], leaves: Any) -> tuple[Any, Any]:
    given = static | dict(zip(keys, tree.unflatten(leaves), strict=True))
    args = [given.pop(at) for at in range(sum(isinstance(key, int) for key in given))]
    return args, given


def _is_same(part: Any, other: Any) -> bool:
    return len(part) == len(other) and all(map(operator.is_, part, other))
