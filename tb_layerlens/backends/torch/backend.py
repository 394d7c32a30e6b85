"""The PyTorch back end's entry points: `Fit` and `probe`."""

import functools
from typing import Any

import torch

from tb_layerlens.backends import hooks
from tb_layerlens.backends.keras import private, probing
from tb_layerlens.backends.keras.dense import probe as dense_probe
from tb_layerlens.backends.keras.sightings import Settings, is_float, labelled
from tb_layerlens.backends.keras.tree import KerasTree
from tb_layerlens.backends.torch import state
from tb_layerlens.backends.torch.arrays import DIALECT
from tb_layerlens.backends.torch.history import modules_of
from tb_layerlens.backends.torch.observer import TorchObserver
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.probing import Probed, Target
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.capture.validating import Validations
from tb_layerlens.errors import LayerLensError
from tb_layerlens.failures import Failures
from tb_layerlens.options import Options


class Fit:
    """Keras' train function loops over a list of batches, so it is handed one at a time."""

    out_of_data: tuple[type[BaseException], ...] = (StopIteration,)
    may_go_around = True

    def __init__(self, model: Any, options: Options, failures: Failures) -> None:
        names = Names(KerasTree("torch", private.is_model_parallel()), model)
        is_compiled = model.jit_compile and not model.run_eagerly
        self._failures = failures
        self.recorder, self._observer = _recorder(names, options, is_compiled)
        validating, self._validator = _recorder(names, options, is_compiled, is_validation=True)
        self._validations = Validations(validating)

    def begin(self, options: Options) -> None:
        pass

    def begin_epoch(self) -> None:
        self._observer.begin_epoch()

    def execute(self, session: Session, train: Any, args: Any, steps_left: int | None) -> Any:
        logs = {}
        for index, data in enumerate(args[0]):
            logs = self._observer.run_in(session, lambda one: train([one]), data, index == 0)
        return logs

    def validate(self, session: Session, test: Any, args: Any) -> Any:
        first, *others = args[0]
        if self._validator.worker or not self._validations.is_due(session.step):
            return test(*args)
        step = functools.partial(self._validator.run, lambda one: test([one]), first)
        logs = self._validations.run(step, session, self._failures)
        return test(others) if others else logs


def probe(
    model: Any, x: Any, y: Any, training: bool, options: Options, target: Target | None = None
) -> Probed:
    probing.prepare(model, y)
    if private.is_model_parallel():
        raise LayerLensError(
            "On PyTorch, a model under ModelParallel cannot be probed. "
            "Load its weights into a model without a distribution, and probe that."
        )
    convert = private.keras_ops().convert_to_tensor
    x, y = (probing.as_tensors(one, DIALECT.types, convert) for one in (x, y))
    floats = (one for _, one in labelled(x, DIALECT.types) if is_float(one))
    x = private.substituted(x, {id(one): one.detach().requires_grad_() for one in floats})

    def step(data: Any) -> None:
        anchor = torch.zeros((), requires_grad=True)  # So that there is always a gradient to take.
        listener: Any = hooks.listener()
        values = [(one, private.value_of(one)) for one in weights]  # A regularizer gets no other.
        total, own = dense_probe.target_of(model, x, y, training, target, values, DIALECT.types)
        listener.go_back_from(total + anchor, weights)
        outputs.append(own)

    outputs: list[Any] = []
    with state.random_state_kept(), torch.enable_grad():
        weights = dense_probe.probed_weights(model, x)
        recorder, observer = _recorder(
            Names(KerasTree("torch"), model), options, False, is_probe=True
        )
        observer.begin(logged=True)
        # The weights themselves, since a wrapped module would not see stand-ins for them.
        with (
            state.fresh_gradients(map(private.value_of, weights)),
            state.modules_kept(modules_of(model)),
            probing.python_state_kept(model),
            torch.compiler.set_stance("force_eager"),
        ):
            return Probed(observer.end(observer.run(step, ())), recorder, outputs[0])


def _recorder(
    names: Names, options: Options, is_compiled: bool, **how: bool
) -> tuple[Recorder, TorchObserver]:
    settings = Settings.of(options, names, DIALECT, not how.get("is_probe"), **how)
    observer = TorchObserver(settings, is_compiled)
    return Recorder(names, observer.arrays, observer, options), observer
