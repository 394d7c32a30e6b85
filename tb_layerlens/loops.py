"""`watch`, `attach` and `probe`: the entry points without `model.fit`."""

import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tb_layerlens.backends.choosing import (
    backend_for,
    function_backend_for,
    is_module,
    is_plain_function,
    lens_class,
    loop_class,
)
from tb_layerlens.backends.functions import call_of
from tb_layerlens.capture.handle import Handle
from tb_layerlens.capture.probing import EXAMPLE, Probe, Target, log_probe, probe_of, why_constant
from tb_layerlens.capture.watched_step import WatchedStep
from tb_layerlens.errors import LayerLensWarning
from tb_layerlens.options import DEFAULT_EXAMPLES, checked_options, switch, takes_options
from tb_layerlens.storage import PathLike

P = ParamSpec("P")
T = TypeVar("T")


@takes_options
def watch(
    train_step: Callable[P, T], log_dir: PathLike = "logs", model: Any = None, **options: Any
) -> WatchedStep[P, T]:
    """Logs a hand-written training step of TensorFlow, or of Keras' models on JAX or PyTorch.

        with ll.watch(train_step, "logs/run1", model) as step:
            for batch in data:
                step(batch)  # the same arguments and result as train_step

    On JAX the step must be jitted, and take and return the weights. Names start below `model`;
    without it, the outermost models keep their own names. The other options are those of
    `LayerLens`.
    """
    checked = checked_options(log_dir, **options)
    if checked.every == "epoch":
        raise ValueError("every='epoch' needs model.fit. Pass the number of steps in an epoch.")
    if not callable(train_step):
        raise TypeError(
            f"train_step must be callable, but is {train_step!r}. "
            "Pass the function itself: ll.watch(train_step, log_dir)."
        )
    if is_module(model):
        raise TypeError(
            "model must be Keras'. For a torch.nn.Module, use ll.attach(model, log_dir)."
        )
    return WatchedStep(train_step, loop_class(train_step, model)(train_step, model, checked))


@takes_options
def attach(
    module: Any,
    log_dir: PathLike = "logs",
    optimizer: Any = None,
    *,
    eager: bool = False,
    **options: Any,
) -> Handle:
    """Logs the training of a PyTorch module. The loop that follows stays as it is.

        lens = ll.attach(model, "logs/run1")
        for x, y in loader:
            ...
        lens.close()  # or use it in a `with` block; else it closes when the program ends

    Args:
        module: The model. For several, such as a GAN's, pass an `nn.ModuleDict` of them.
        log_dir: The run's folder.
        optimizer: One, or a list whose first numbers the steps. By default they are found.
        eager: Run the logged steps of a compiled model uncompiled, to see its activations. That
            changes their rounding and dropout's noise.

    The other options are those of `LayerLens`.
    """
    checked = checked_options(log_dir, **options)
    if checked.every == "epoch":
        raise ValueError("every='epoch' needs a trainer. Pass the number of steps in an epoch.")
    if not is_module(module):
        raise TypeError(
            f"module must be a torch.nn.Module, but is {type(module).__name__}. For several, "
            "pass an nn.ModuleDict of them. For a Keras model, pass ll.LayerLens(log_dir) to fit, "
            "or wrap your own step in ll.watch."
        )
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    given = [] if optimizer is None else given
    if not all(hasattr(one, "param_groups") for one in given):
        raise TypeError(
            f"optimizer must be one of torch.optim, or a list of them, but is {optimizer!r}."
        )
    lens: Handle = lens_class()(module, checked, given, switch("eager", eager))
    return lens


def probe(
    model: Any,
    x: Any,
    y: Any = None,
    training: bool = False,
    log_dir: PathLike | None = None,
    examples: int = DEFAULT_EXAMPLES,
    target: Target | None = None,
) -> Probe:
    """Every layer's output and gradients for one batch, as arrays. The model does not change.

        seen = ll.probe(model, x[:8], y[:8])
        seen.activations["dense"], seen.weight_gradients["dense/kernel"]
        ll.probe(model, x[:1], target=lambda outputs: outputs[0, 3]).input_gradients["dense"]
        ll.probe(lambda x: x**2 + 2 * x + 4, 2.0).input_gradients["x"]

    Args:
        model: A Keras model or layer, a PyTorch module, or a plain function of tensors.
        x: Its input. For a module or a function of several arguments, a tuple of them.
        y: With it the gradients are of the compiled loss. A function gets it as one more argument.
        training: Whether layers such as dropout behave as in training.
        log_dir: Where to log the result for the tab, with the first `examples` examples whole.
        target: Takes the outputs, and gives the one number that the gradients are of. Without it
            and `y`, that is the sum of the outputs.
    """
    options = checked_options("logs" if log_dir is None else log_dir, examples=examples)
    if not callable(model):
        raise TypeError(f"model must be a model, a layer or a function, but is {model!r}.")
    if target is not None and not callable(target):
        raise TypeError(f"target must be a function of the outputs, but is {target!r}. {EXAMPLE}")
    if is_plain_function(model):
        call, y = call_of(model, x, y, training), None
        seen: Probe = function_backend_for(call).probe(call, target, options, log_dir is not None)
    elif target is not None and y is not None:
        raise ValueError("y and target both say what the gradients are of. Pass only one of them.")
    else:
        probed = backend_for(model).probe(model, x, y, training, options, target)
        if log_dir is not None:
            log_probe(probed)
        seen = probe_of(probed)
    if target is None and y is None and (why := why_constant(seen)):
        message = (
            f"The probe's gradients say nothing: they are of the sum of the outputs, and {why}. "
            f"Say what they should be of. {EXAMPLE}"
        )
        warnings.warn(message, LayerLensWarning, stacklevel=2)
    return seen
