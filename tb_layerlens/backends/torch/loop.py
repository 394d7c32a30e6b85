"""A hand-written step that trains Keras' models on PyTorch, as the core's `Loop`."""

from collections.abc import Callable
from typing import Any

from tb_layerlens.backends.keras import private
from tb_layerlens.backends.keras.loops import RUNS_PYTHON, Parameters, check_model, subject_of
from tb_layerlens.backends.keras.sightings import Arguments, Settings
from tb_layerlens.backends.keras.tree import KerasTree
from tb_layerlens.backends.torch.arrays import DIALECT
from tb_layerlens.backends.torch.observer import TorchObserver
from tb_layerlens.capture.naming import Names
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
        self._observer = TorchObserver(settings)
        self._observer.never_run_again(RUNS_PYTHON)
        self._observer.optimizers = []  # Only the step itself shows them.
        self.recorder = Recorder(names, self._observer.arrays, self._observer, options)

    def before_call(self, args: Any, kwargs: Any) -> str:
        return ""

    def run(self, session: Session, args: Any, kwargs: Any) -> Any:
        data = Arguments(self._parameters.of(args, kwargs))
        return self._observer.run_in(session, lambda _: self._train_step(*args, **kwargs), data)
