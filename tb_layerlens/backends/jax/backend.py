"""The JAX back end's entry points: `Fit` and `probe`."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from tb_layerlens.backends import hooks
from tb_layerlens.backends.jax import processes
from tb_layerlens.backends.jax.arrays import DIALECT
from tb_layerlens.backends.jax.executions import batch_at, count_of
from tb_layerlens.backends.jax.observer import JaxObserver
from tb_layerlens.backends.jax.twins import Step
from tb_layerlens.backends.keras import private, probing
from tb_layerlens.backends.keras.dense import probe as dense_probe
from tb_layerlens.backends.keras.sightings import Settings
from tb_layerlens.backends.keras.tree import KerasTree
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.probing import Probed, Target
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.capture.validating import Validations
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options


class Fit:
    """Keras' train function takes the state and an iterator, and gives the logs and a new state."""

    out_of_data: tuple[type[BaseException], ...] = (StopIteration,)
    may_go_around = False

    def __init__(self, model: Any, options: Options, failures: Failures) -> None:
        def state(*more: Any) -> list[Any]:
            weights = model.trainable_variables, model.non_trainable_variables
            return [*weights, *(one.variables for one in more if one), model.metrics_variables]

        names = Names(KerasTree("jax"), model)
        is_jitted = model.jit_compile and not (model.run_eagerly or jax.config.jax_disable_jit)
        self._failures, self._is_stacked = failures, model.steps_per_execution > 1
        self._steps_in_a_loop = model.steps_per_execution if is_jitted and self._is_stacked else 0
        self.recorder, self._observer = _recorder(
            names, options, model.train_step, functools.partial(state, model.optimizer), is_jitted
        )
        validating, self._validator = _recorder(
            names, options, model.test_step, state, is_jitted, is_validation=True
        )
        self._validations = Validations(validating)

    def begin(self, options: Options) -> None:
        processes.meet(options)

    def begin_epoch(self) -> None:
        pass

    def execute(self, session: Session, train: Any, args: Any, steps_left: int | None) -> Any:
        (state, iterator), observer, train = args, self._observer, _weakly(train)
        data, own = next(iterator), self._one_step(train)
        try:
            if self._runs_as_a_loop(data) and not session.is_due:
                observer.hold(state)
                several = functools.partial(observer.run_several, own, _on_data(train), state, data)
                return session.run(several, count=self._steps_in_a_loop)
            for index, batch in enumerate(self._batches(data)):
                observer.hold(state)
                step = functools.partial(observer.run, own, state, batch)
                logs, state = session.run(step, is_first=index == 0)
            return logs, state
        finally:
            observer.hold(None)

    def validate(self, session: Session, test: Any, args: Any) -> Any:
        test = _weakly(test)
        if not self._validations.is_due(session.step):
            return test(*args)
        (state, iterator), own = args, self._one_step(test)
        first, *others = self._batches(next(iterator))
        self._validator.hold(state)
        step = functools.partial(self._validator.run, own, state, first)
        logs, state = self._validations.run(step, session, self._failures)
        self._validator.hold(None)
        for batch in others:
            logs, state = own(state, batch)
        return logs, state

    def _batches(self, data: Any) -> Iterable[Any]:
        if not self._is_stacked:
            return [data]
        if isinstance(data, private.partial_batches()):
            return list(data)
        return (batch_at(data, at) for at in range(count_of(data)))

    def _runs_as_a_loop(self, data: Any) -> bool:
        """Keras itself runs the steps of a short execution one by one."""
        if not self._steps_in_a_loop or isinstance(data, private.partial_batches()):
            return False
        return bool(count_of(data) == self._steps_in_a_loop)

    def _one_step(self, function: Any) -> Step:
        own = _on_data(function)
        if not self._is_stacked:
            return own
        return lambda state, batch: own(state, private.partial_batches()([batch]))


def _weakly(function: Any) -> Any:
    """While it lives, JAX would give its trace to the function of the model's next `compile`."""
    reference = weakref.ref(function)

    def call(*args: Any) -> Any:
        if not (alive := reference()):
            raise LayerLensError("the model has been compiled again")
        return alive(*args)

    return call


def _on_data(function: Any) -> Step:
    return lambda state, data: function(state, iter([data]))


def probe(
    model: Any, x: Any, y: Any, training: bool, options: Options, target: Target | None = None
) -> Probed:
    probing.prepare(model, y)
    convert = private.keras_ops().convert_to_tensor
    x, y = (probing.as_tensors(one, DIALECT.types, convert) for one in (x, y))
    weights = dense_probe.probed_weights(model, x)

    def forward(values: Sequence[Any]) -> Any:
        listener: Any = hooks.listener()
        pairs, given = list(zip(weights, values, strict=True)), listener.watched(x)
        return dense_probe.target_of(model, given, y, training, target, pairs, DIALECT.types)

    def step(state: Any, data: Any) -> Any:
        outputs.append(jax.grad(forward, has_aux=True)(state[0])[1])
        return None, state

    outputs: list[Any] = []
    names, state = Names(KerasTree("jax"), model), [[one.value for one in weights]]
    recorder, observer = _recorder(names, options, step, lambda: [weights], False, is_probe=True)
    observer.begin(logged=True)
    with probing.python_state_kept(model):
        return Probed(observer.end(observer.run(step, state, ())), recorder, outputs[0])


def _recorder(
    names: Names,
    options: Options,
    step: Step,
    groups: Callable[[], Any],
    is_jitted: bool,
    **how: bool,
) -> tuple[Recorder, JaxObserver]:
    settings = Settings.of(options, names, DIALECT, not how.get("is_probe"), **how)
    observer = JaxObserver(settings, step, groups, is_jitted)
    return Recorder(names, observer.arrays, observer, options), observer
