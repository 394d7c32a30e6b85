"""Every use of Keras' private parts, for Keras 3 and for tf-keras. Imports no back end."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from tb_layerlens.backends.hooks import Target

_MASKING = "keras.src.backend.common.masking"
_GLOBAL_STATE, _GLOBAL_SEED = "keras.src.backend.common.global_state", "global_seed_generator"
_forgotten_seeds: list[Any] = []


def callback_base() -> type:
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    keras = import_module("tf_keras" if legacy else "keras")

    class Base(keras.callbacks.Callback):  # type: ignore[name-defined]
        # tf-keras asks these of every callback, also of one that derives from Keras 3's.
        _supports_tf_logs = True

        def _implements_train_batch_hooks(self) -> bool:
            return True

        def _implements_test_batch_hooks(self) -> bool:
            return False

        _implements_predict_batch_hooks = _implements_test_batch_hooks

    return Base


_ATTENTIONS = "layers.MultiHeadAttention", "layers.GroupQueryAttention"


def _classes(*paths: str) -> tuple[type, ...]:
    return _classes_in((sys.modules.get("keras"), sys.modules.get("tf_keras")), paths)


@functools.cache
def _classes_in(modules: tuple[Any, ...], paths: tuple[str, ...]) -> tuple[type, ...]:
    found = []
    for module in filter(None, modules):
        for path in paths:
            with contextlib.suppress(AttributeError):
                found.append(functools.reduce(getattr, path.split("."), module))
    return tuple(found)


def targets() -> list[Target]:
    found: list[Target] = []
    for layer in _classes("layers.Layer"):
        found += [("layer_call", layer, "__call__"), ("layer_build", layer, "_maybe_build")]
        found += [("stateless_call", layer, "stateless_call")] * hasattr(layer, "stateless_call")
    found += [("loss_call", loss, "__call__") for loss in _classes("losses.Loss")]
    found += [("attention_softmax", layer, "_masked_softmax") for layer in _classes(*_ATTENTIONS)]
    scored = _classes("layers.Attention")
    found += [("attention_scores", layer, "_apply_scores") for layer in scored]
    if "keras.src.backend" in sys.modules:
        found.append(("attention", _backend_ops().nn, "dot_product_attention"))
    hooks = {
        "scale_loss": "scale_loss",
        "get_scaled_loss": "scale_loss",
        "apply_gradients": "optimizer_apply",
        "apply": "optimizer_apply",
        "stateless_apply": "stateless_apply",
    }
    for optimizer in _classes("optimizers.Optimizer", "mixed_precision.LossScaleOptimizer"):
        for owner in (*optimizer.__mro__, *optimizer.__subclasses__()):
            if _is_keras(owner.__module__):
                found += [
                    (hook, owner, name) for name, hook in hooks.items() if name in vars(owner)
                ]
    return list(dict.fromkeys(found))


def backend_of(model: Any) -> str:
    """What is no Keras layer, such as a loop without a model, counts as TensorFlow's."""
    return backend_in_use() if is_layer(model) and not _is_legacy(model) else "tensorflow"


def backend_in_use() -> str:
    """Empty unless Keras has been imported."""
    return str(keras.backend.backend()) if (keras := sys.modules.get("keras")) else ""


def value_of(variable: Any) -> Any:
    """None while `fit` has taken it away, on JAX."""
    return variable._value


def is_variable(thing: object) -> bool:
    return isinstance(thing, _classes("Variable"))


def _is_legacy(model: Any) -> bool:
    return hasattr(model, "_steps_per_execution")


def is_layer(thing: object) -> bool:
    """tf-keras makes layers of metrics too."""
    return isinstance(thing, _classes("layers.Layer")) and not isinstance(
        thing, _classes("metrics.Metric", "layers.InputLayer")
    )


def wraps_module(layer: object) -> bool:
    return isinstance(layer, _classes("layers.TorchModuleWrapper"))


def wraps_function(layer: object) -> bool:
    return isinstance(layer, _classes("layers.JaxLayer"))


def preset_name_scope(layer: Any) -> None:
    """Else Keras sets it in the layer's first eager call, which Flax NNX forbids in a gradient."""
    if vars(layer).get("_parent_path", "") is None and backend_in_use() == "jax":
        vars(layer)["_parent_path"] = ""


def is_softmax(layer: object) -> bool:
    return isinstance(layer, _classes("layers.Softmax"))


def shows_attention(layer: object) -> bool:
    """Whether one of the `targets` gives its logits."""
    return isinstance(layer, _classes(*_ATTENTIONS))


def is_model(layer: object) -> bool:
    return isinstance(layer, _classes("Model"))


def loops_over_time(layer: object) -> bool:
    return isinstance(layer, _classes("layers.RNN", "layers.TimeDistributed"))


def inner_layers(layer: Any) -> list[Any]:
    hidden = getattr(layer, "_functional", None)  # What a Sequential builds of its own layers.
    inner = layer._flatten_layers(include_self=False, recursive=False)
    return [one for one in inner if is_layer(one) and one is not hidden]


def own_weights(layer: Any) -> tuple[list[Any], list[Any]]:
    """Those made to be trained, frozen or not, and those that hold state."""
    if hasattr(layer, "_trainable_variables"):
        return list(layer._trainable_variables), list(layer._non_trainable_variables)
    return list(layer._trainable_weights), list(layer._non_trainable_weights)


def backing(variable: Any) -> Any:
    """TensorFlow's variable behind a Keras one; None while it has no value. Else `variable`.

    On the other back ends Keras' own variable is the one thing that lasts.
    """
    is_keras: bool = isinstance(variable, _classes("Variable")) and backend_in_use() == "tensorflow"
    return variable._value if is_keras else variable


def input_names(model: Any) -> list[str]:
    """Of a functional model, in the order of its flattened inputs."""
    inputs = getattr(getattr(model, "_functional", None) or model, "_inputs", None)
    inputs = inputs or (model.inputs if _is_legacy(model) else None) or ()
    return [str(one._keras_history[0].name) for one in inputs if hasattr(one, "_keras_history")]


def mask_of(tensor: Any) -> Any:
    """Keras keeps the masks of tensors that take no attribute on the side."""
    masking = sys.modules.get(_MASKING)
    return masking.get_keras_mask(tensor) if masking else getattr(tensor, "_keras_mask", None)


def hand_over_mask(source: Any, target: Any) -> None:
    if (mask := mask_of(source)) is not None:
        sys.modules[_MASKING].set_keras_mask(target, mask)


def keras_ops() -> Any:
    """Keras 3's, which serve tf-keras' tensors too."""
    return import_module("keras").ops


def substituted(nest: Any, replacements: Mapping[int, Any]) -> Any:
    """`nest`, with other tensors in place of those whose ids are given."""
    if not replacements:
        return nest
    return import_module("keras").tree.map_structure(lambda x: replacements.get(id(x), x), nest)


def stateless_scope(values: Sequence[tuple[Any, Any]]) -> Any:
    """Within it variables have `values`, and keep their own whatever is assigned."""
    return import_module("keras").StatelessScope(values, initialize_variables=True)


def scope_target() -> Target:
    return "new_scope", import_module("keras").StatelessScope, "__init__"


def device_mesh() -> Any:
    """The framework's own, of Keras' distribution. None without one."""
    distribution = import_module("keras").distribution.distribution()
    return distribution and distribution.device_mesh.backend_mesh


def is_model_parallel() -> bool:
    distribution = import_module("keras").distribution
    return isinstance(distribution.distribution(), distribution.ModelParallel)


def partial_batches() -> Any:
    """The class of a list of batches that JAX's train function runs one by one."""
    return import_module("keras.src.trainers.data_adapters.data_adapter_utils").PartialBatchList


def probability_targets() -> list[Target]:
    return [("probabilities", _backend_ops().nn, name) for name in ("softmax", "sigmoid")]


def conversion_targets() -> list[Target]:
    ops = _backend_ops()
    return [("conversion", owner, "convert_to_tensor") for owner in (ops, ops.core)]


def _backend_ops() -> Any:
    backend = sys.modules["keras.src.backend"]
    return getattr(backend, "ops", backend)


def operation_targets() -> list[Target]:
    """`Layer.__call__` gets a layer's outputs from there."""
    return [("operation_call", one, "__call__") for one in _classes("Operation")]


def logits_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_logits", None)


def inner_optimizer(optimizer: Any) -> Any:
    """The one within a loss scaler, or else itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def batches_seen(optimizer: Any) -> Any:
    """The variable that counts calls of the optimizer; `iterations` is divided by accumulation."""
    optimizer = inner_optimizer(optimizer)
    return backing(getattr(optimizer, "_iterations", None))


def skips_overflows(optimizer: Any) -> bool:
    return hasattr(optimizer, "inner_optimizer") and getattr(optimizer, "dynamic", True)


def built_for(optimizer: Any) -> list[Any]:
    """The variables that `apply` means when it is given none."""
    return list(optimizer._trainable_variables)


def loss_scale(optimizer: Any) -> tuple[Any, float] | None:
    """The variable that holds a dynamic loss scale, and the scale that it began with."""
    if not skips_overflows(optimizer):
        return None
    legacy = getattr(getattr(optimizer, "_loss_scale", None), "_current_loss_scale", None)
    variable = backing(getattr(optimizer, "dynamic_scale", legacy))
    return None if variable is None else (variable, float(optimizer.initial_scale))


def scaler_variables(optimizers: Sequence[Any]) -> list[Any]:
    """A dynamic loss scale, and the optimizers' counters. Empty without such a scale."""
    found = next(filter(None, map(loss_scale, optimizers)), None)
    counters = (one for one in map(batches_seen, optimizers) if one is not None)
    return [found[0], *counters] if found else []


def loss_totals(model: Any) -> list[Any]:
    """The two variables of the running mean of the loss: its total and its count."""
    legacy = getattr(model.compiled_loss, "_loss_metric", None) if _is_legacy(model) else None
    tracker = legacy or getattr(model, "_loss_tracker", None)
    return [backing(tracker.total), backing(tracker.count)] if tracker else []


def loss_function(loss: Any) -> tuple[Any, dict[str, Any]]:
    """The function that a loss object calls, and its options. None if it has code of its own."""
    owner = next(base for base in type(loss).__mro__ if "call" in vars(base))
    if owner.__name__ != "LossFunctionWrapper":
        return None, {}
    return loss.fn, dict(loss._fn_kwargs)


def optimizer_facts(optimizers: Sequence[Any]) -> tuple[int, tuple[str, float] | None]:
    """Over how many steps one adds up gradients, and the limit that a lone one clips them to."""
    limit = _clipping(optimizers[0]) if len(optimizers) == 1 else None
    return max(map(_accumulates, optimizers), default=0), limit


def _clipping(optimizer: Any) -> tuple[str, float] | None:
    optimizer = inner_optimizer(optimizer)
    names = {"norm": "clipnorm", "global_norm": "global_clipnorm", "value": "clipvalue"}
    limits = ((kind, getattr(optimizer, name, None)) for kind, name in names.items())
    return next(((k, float(v)) for k, v in limits if isinstance(v, int | float) and v > 0), None)


def _accumulates(optimizer: Any) -> int:
    optimizer = inner_optimizer(optimizer)
    return int(getattr(optimizer, "gradient_accumulation_steps", None) or 0)


def learning_rate(optimizer: Any) -> Any:
    """Its variable, or its schedule. The public property of tf-keras assigns as it reads."""
    optimizer = inner_optimizer(optimizer)
    if hasattr(optimizer, "_inner_optimizers"):  # A MultiOptimizer's own rate is a dummy.
        return None
    return backing(getattr(optimizer, "_learning_rate", None))


def seed_keeper(layer: Any) -> Callable[[], None] | None:
    """What puts back a tf-keras layer's seed, which every trace of the layer advances."""
    generator = getattr(layer, "_random_generator", None)
    if generator is None or not hasattr(generator, "_seed"):
        return None
    return functools.partial(setattr, generator, "_seed", generator._seed)


def state_of(model: Any) -> list[Any]:
    """The variables that calling the model and its loss could change, but for the global seed."""
    variables = [*model.variables, *_recurrent_state_of(model), *metric_state_of(model)]
    return [value for value in map(backing, variables) if value is not None]


def global_seed() -> Any:
    """The variable of unseeded random ops, once one has run. Making it draws from `random`."""
    state = sys.modules.get(_GLOBAL_STATE)
    return state and getattr(state.get_global_attribute(_GLOBAL_SEED), "state", None)


def forget_global_seed() -> None:
    _forgotten_seeds.append(global_seed())  # A `tf.function` may have been traced with it.
    sys.modules[_GLOBAL_STATE].set_global_attribute(_GLOBAL_SEED, None)


def _recurrent_state_of(model: Any) -> list[Any]:
    """Keras does not count it among the variables."""
    rnn = _classes("layers.RNN")
    recurrent: list[Any] = [one for one in model._flatten_layers() if isinstance(one, rnn)]
    states = import_module("keras").tree.flatten([one.states for one in recurrent if one.stateful])
    return [one for one in states if one is not None]


def metric_state_of(model: Any) -> list[Any]:
    metrics = [*model.metrics, *getattr(getattr(model, "_compile_loss", None), "metrics", ())]
    return [backing(variable) for metric in metrics for variable in metric.variables]


def compiled_loss(model: Any, x: Any, y: Any, prediction: Any, training: bool) -> Any:
    if _is_legacy(model):
        return model.compute_loss(x, y, prediction)
    return model._compute_loss(x=x, y=y, y_pred=prediction, sample_weight=None, training=training)


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if _is_legacy(model) else getattr(model, "compiled", False))


def steps_per_execution(model: Any) -> int:
    if _is_legacy(model):
        return 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())
    return int(model.steps_per_execution)


def hands_out_batches(model: Any) -> bool:
    """tf-keras draws each batch within the step."""
    return not _is_legacy(model)


def loops_within_the_graph(model: Any) -> bool:
    """Older Keras 3 draws its batches in a traced loop even for one step an execution."""
    code = getattr(model.train_function, "__code__", None)
    return bool(code and code.co_name == "function" and "get_next_as_optional" not in code.co_names)


def legacy_one_step(model: Any) -> Any:
    """A tf-keras train function for one step, whatever `steps_per_execution` is."""
    names = ("_steps_per_execution", "train_function", "train_tf_function")
    kept = {name: vars(model).get(name) for name in names}
    try:
        vars(model)["_steps_per_execution"] = None
        return model.make_train_function(force=True)
    finally:
        vars(model).update(kept)


def set_function(model: Any, name: str, function: Any) -> None:
    vars(model)[name] = function  # Past the attribute tracking, which is slow.


def running_callbacks() -> Any:
    """From within a callback's method, the `CallbackList` that called it, if one did."""
    frame = sys._getframe().f_back
    while frame:
        if isinstance(caller := frame.f_locals.get("self"), _classes("callbacks.CallbackList")):
            return caller
        frame = frame.f_back
    return None


def _is_keras(module: str | None) -> bool:
    return (module or "").startswith(("keras.", "tf_keras."))


def declared_sources(model: Any, layer: Any) -> list[Any] | None:
    """The layers that a functional model feeds `layer` from, or with None, takes its outputs from.

    None for any other kind of model.
    """
    nodes = [node for own in getattr(model, "_nodes_by_depth", {}).values() for node in own]
    if not nodes:
        return None
    if layer is None:
        waiting = list(model.outputs)
    else:
        waiting = [t for node in nodes if _operation(node) is layer for t in _inputs(node)]
    found, seen = [], set()
    while waiting:
        operation, call, _ = getattr(waiting.pop(), "_keras_history", (None, 0, 0))
        if operation is None or (id(operation), call) in seen:
            continue
        seen.add((id(operation), call))
        if hasattr(operation, "trainable_weights"):
            found.append(operation)
        else:  # A plain op, such as a `+` between layers.
            waiting += _inputs(operation._inbound_nodes[call])
    return found


def _operation(node: Any) -> Any:
    return node.operation if hasattr(node, "operation") else node.layer  # Keras 3, tf-keras.


def _inputs(node: Any) -> list[Any]:
    return list(node.keras_inputs if hasattr(node, "keras_inputs") else node.input_tensors)
