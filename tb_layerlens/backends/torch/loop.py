"""A hand-written step that trains Keras' models on PyTorch, as the core's `Loop`."""

from collections.abc import Callable
from typing import Any

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.loops import RUNS_PYTHON, Parameters, check_model, subject_of
from tb_layerlens.backends.keras.sightings import Arguments, Settings
from tb_layerlens.backends.keras.tree import KerasTree, variables_within
from tb_layerlens.backends.torch.arrays import DIALECT
from tb_layerlens.backends.torch.listener import TorchListener
from tb_layerlens.backends.torch.observer import TorchObserver
from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.observed import ObservedStep
from tb_layerlens.capture.protocols import NoHistory
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.capture.session import Session
from tb_layerlens.options import Options


class Loop:
    def __init__(self, train_step: Callable[..., Any], model: Any, options: Options) -> None:
        check_model(model)
        names = Names(KerasTree("torch", private.is_model_parallel()), model)
        settings = Settings.of(options, names, DIALECT, on_device=True)
        self.subject = subject_of(model, train_step, is_compiled=False)
        self._train_step, self._parameters = train_step, Parameters(train_step)
        self._observer = _Observer(settings)
        self.recorder = Recorder(names, self._observer.arrays, self._observer, options)

    def before_call(self, args: Any, kwargs: Any) -> str:
        return ""

    def run(self, session: Session, args: Any, kwargs: Any) -> Any:
        data = Arguments(self._parameters.of(args, kwargs))
        return self._observer.run_in(session, lambda _: self._train_step(*args, **kwargs), data)


class _Observer(TorchObserver):
    """Only the step itself shows its models and optimizers, and it may build them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.history, self._may_undo, self.optimizers = NoHistory(RUNS_PYTHON), False, []

    def _before_use(self, observed: ObservedStep, listener: TorchListener) -> Callable[[Any], None]:
        of_optimizers = super()._before_use(observed, listener)

        def before_use(thing: Any) -> None:
            of_optimizers(thing)
            own = variables_within(thing)
            if new := [v for v in own if id(private.value_of(v)) not in listener.variables]:
                listener.variables |= {id(private.value_of(one)): one for one in new}
                self.add_model(thing)
                self._trainable = None
                observed.weights_before = {**observed.weights_before, **self._keep_weights(new)}

        return before_use
