"""`watch`, `tap` and `probe`: the ways in without `model.fit`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tb_layerlens.capture import hooks, private_tf
from tb_layerlens.capture.recording import Listener
from tb_layerlens.options import (
    DEFAULT_EXAMPLES,
    DEFAULT_SNAPSHOT_BYTES,
    LayerFilter,
    checked_options,
)
from tb_layerlens.storage import PathLike
from tb_layerlens.training.probing import Probe, run_probe
from tb_layerlens.training.watching import WatchedStep

P = ParamSpec("P")
T = TypeVar("T")


def watch(
    train_step: Callable[P, T],
    log_dir: PathLike = "logs",
    model: Any = None,
    *,
    every: int | None = None,
    layers: LayerFilter = None,
    examples: int = DEFAULT_EXAMPLES,
    max_snapshot_bytes: int = DEFAULT_SNAPSHOT_BYTES,
    trace_nan: bool = True,
    initial_step: int | None = None,
    strict: bool = False,
) -> WatchedStep[P, T]:
    """Logs a hand-written `GradientTape` loop, eager or in a `tf.function`.

        with ll.watch(train_step, "logs/run1", model) as step:
            for batch in data:
                step(batch)  # the same arguments and result as train_step

    Names start below `model`; without it, the outermost models keep their own names. The other
    options are those of `LayerLens`.
    """
    options = checked_options(
        log_dir,
        every=every,
        layers=layers,
        examples=examples,
        max_snapshot_bytes=max_snapshot_bytes,
        trace_nan=trace_nan,
        initial_step=initial_step,
        strict=strict,
    )
    if options.every == "epoch":
        raise ValueError("every='epoch' needs model.fit. Pass the number of steps in an epoch.")
    return WatchedStep(train_step, model, options)


def tap(name: str, tensor: T) -> T:
    """Names a tensor in code without Keras layers, and returns it unchanged.

        hidden = ll.tap("layer1", tf.tanh(x @ w + b))

    Outside a step that is being logged it does nothing.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'name must be a str, but is {name!r}. Write ll.tap("layer1", tensor).')
    if isinstance(listener := hooks.listener(), Listener):
        listener.tap(name, tensor)
    return tensor


private_tf.leave_unconverted(tap)


def probe(
    model: Any,
    x: Any,
    y: Any = None,
    training: bool = False,
    log_dir: PathLike | None = None,
    examples: int = DEFAULT_EXAMPLES,
) -> Probe:
    """Every layer's output and gradients for one batch, as arrays. The model does not change.

        seen = ll.probe(model, x[:8], y[:8])
        seen.activations["dense"], seen.weight_gradients["dense/kernel"]

    Args:
        y: With it the gradients are of the compiled loss; without, of the sum of the outputs.
        training: Whether layers such as dropout behave as in training.
        log_dir: Where to log the result for the tab, with the first `examples` examples whole.
    """
    options = checked_options("logs" if log_dir is None else log_dir, examples=examples)
    return run_probe(model, x, y, training, options, logs=log_dir is not None)
