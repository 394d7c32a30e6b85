"""Every use of TensorFlow's private parts."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import _pywrap_mlir, pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.distribute import collective_all_reduce_strategy, mirrored_run
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import op_callbacks, op_def_registry, random_seed
from tensorflow.python.ops import (
    control_flow_util,
    gen_resource_variable_ops,
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import control_flow_ops

from tb_layerlens.backends.hooks import Target
from tb_layerlens.records.measurement import Array

FUNCTION_TARGETS: list[Target] = [
    ("function_call", polymorphic_function.Function, "_call"),
    ("concrete_call", concrete_function.ConcreteFunction, "_call_flat"),
]
LOSS_TARGETS: list[Target] = [
    ("gradient", tf.GradientTape, "gradient"),
    ("replicas", mirrored_run, "_call_for_each_replica"),
]
STEP_TARGETS: list[Target] = [
    *LOSS_TARGETS,
    ("tape_start", tf.GradientTape, "_push_tape"),
    ("tape_stop", tf.GradientTape, "_pop_tape"),
    ("vectorize", control_flow_ops, "_pfor_impl"),
    ("variable_read", resource_variable_ops, "variable_accessed"),
    ("all_reduce", tf.distribute.ReplicaContext, "all_reduce"),
    ("all_reduce", tf.distribute.StrategyExtended, "batch_reduce_to"),
    (
        "all_reduce",
        collective_all_reduce_strategy.CollectiveAllReduceExtended,
        "_replica_ctx_all_reduce",
    ),
]


def leave_unconverted(function: Any) -> None:
    """Keeps AutoGraph off `function`, but not off what it calls, as `do_not_convert` would."""
    function.autograph_info__ = None


def current_graph() -> Any:
    """None when executing eagerly."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def device_scope() -> str:
    """The device that `tf.device` has chosen for eager ops, if any."""
    return str(context.context().device_name)


def tensor_id(tensor: Any) -> int:
    """Unlike `id`, never used again."""
    return int(tensor._id)


def view(tensor: Any) -> Array:
    """The tensor's values, without the copy that `numpy()` makes on a CPU."""
    return np.asarray(tensor._numpy())


def variable_key(variable: Any) -> int:
    """Unlike `id`, never used again."""
    return tensor_id(parts_of(variable)[0].handle)


def parts_of(variable: Any) -> Sequence[Any]:
    """A distributed variable's copies, or the variable alone."""
    return getattr(variable, "values", None) or [variable]


def total(tensor: Any) -> float:
    """The sum of an eager tensor's values."""
    values = tensor._numpy_internal()
    return float(np.sum(values, dtype=np.float64) if values.ndim else values)


def is_on_a_tape(tensor: Any) -> bool:
    return bool(record.should_record_backprop([tensor]))


def is_running(tape: Any) -> bool:
    return bool(tape._recording)


@contextlib.contextmanager
def off_the_record() -> Iterator[None]:
    """For our own ops."""
    with record.stop_recording(), past_the_debugger():
        yield


@contextlib.contextmanager
def past_the_debugger() -> Iterator[None]:
    """`enable_check_numerics` would raise at the infinities that our samples hold on purpose."""
    thread = context.context()._thread_local_data
    callbacks = thread.op_callbacks
    thread.op_callbacks = [
        one for one in callbacks if "python.debug" not in getattr(one, "__module__", "")
    ]
    try:
        yield
    finally:
        thread.op_callbacks = callbacks


def any_tape_records() -> bool:
    return bool(record.could_possibly_record())


def replica_of_thread() -> int:
    return int(getattr(threading.current_thread(), "replica_id", 0))


def worker_of(strategy: Any) -> tuple[int, int]:
    """This worker's number, and how many there are."""
    extended = strategy and strategy.extended
    return int(getattr(extended, "_id_in_cluster", 0)), int(getattr(extended, "_num_workers", 1))


@contextlib.contextmanager
def eager_ops_reported(callback: Callable[..., None]) -> Iterator[None]:
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def eager_seeds_kept() -> Iterator[None]:
    generator = getattr(context.context(), "_rng", None)
    state = generator and generator.getstate()
    try:
        yield
    finally:
        if generator:
            generator.setstate(state)


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and bool(definition.is_stateful)


def switch(on_host: bool = False) -> Any:
    """A boolean variable that no variable creator, strategy or tape gets to know of."""
    with tf.init_scope(), tf.device("CPU:0") if on_host else contextlib.nullcontext():
        return resource_variable_ops.ResourceVariable(False, trainable=False)


def variable_dtype(handle: Any) -> Any:
    """None for another kind of resource, such as a lookup table."""
    data = getattr(handle, "_handle_data", None)
    types: Any = data.shape_and_type if data is not None and data.is_set else ()
    if len(types) != 1:
        return None
    try:
        known = tf.raw_ops.VarIsInitializedOp(resource=handle)
    except tf.errors.OpError:
        return None
    return tf.as_dtype(types[0].dtype) if known else None


def read_handle(handle: Any, dtype: Any) -> Any:
    return gen_resource_variable_ops.read_variable_op(handle, dtype)


def read_handles(handles: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """Eagerly and in one op, which is several times faster. They must be on one device."""
    attrs = ("N", len(handles), "dtypes", [dtype.as_datatype_enum for dtype in dtypes])
    return list(
        execute.execute(b"_ReadVariablesOp", len(handles), handles, attrs, context.context())
    )


def memory_limits(device_type: str) -> list[int]:
    """The bytes that TensorFlow may use on each device of a type."""
    context.ensure_initialized()
    devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        return [
            pywrap_tf_session.TF_DeviceListMemoryBytes(devices, at)
            for at in range(pywrap_tfe.TF_DeviceListCount(devices))
            if pywrap_tfe.TF_DeviceListType(devices, at) == device_type
        ]
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def is_xla(function: Any) -> bool:
    return bool(function._jit_compile)


def is_compiling() -> bool:
    """Whether the ops that are made now will be compiled by XLA."""
    graph = current_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def variadic_reduce(
    operands: Sequence[Any], starts: Sequence[Any], axes: Sequence[int], reducer: Any
) -> list[Any]:
    return list(gen_xla_ops.xla_variadic_reduce_v2(operands, starts, axes, reducer))


def behind_a_barrier(tensor: Any) -> Any:
    return gen_xla_ops.xla_optimization_barrier([tensor])[0]


def without_evaluating_inputs(chosen: Any) -> Any:
    """For the result of a `cond` or `switch_case`, whose branches need no input as a constant.

    To find constants for XLA, TensorFlow would go through each input on the host, at full size.
    """
    if tf.is_symbolic_tensor(chosen) and chosen.op.type == "Identity":
        chosen.op.inputs[0].op._clear_attr("_xla_propagate_compile_time_consts")
    return chosen


def shared_function(function: Callable[..., Any], specs: Sequence[Any]) -> Any:
    """A trace that the graph optimizer calls as it is, and does not copy into each caller."""
    traced = tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    with tf.init_scope(), off_the_record():
        return traced.get_concrete_function(*specs)


def traces_of(function: Any) -> list[Any]:
    """Without the first if it only served to create variables."""
    first = getattr(function, "_concrete_variable_creation_fn", None)
    unused = first if function._created_variables else None
    return [trace for trace in function._function_cache.values() if trace is not unused]


def python_function_of(function: Any) -> Callable[..., Any]:
    """As it is traced: with AutoGraph, and unable to create variables."""
    traced: Callable[..., Any] = function._no_variable_creation_config.python_function
    return traced


def trace_like(function: Any, trace: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Traces `body` with the options of `function` and exactly the argument types of `trace`."""
    options = dataclasses.replace(
        function._no_variable_creation_config,
        python_function=body,
        function_cache=_AlwaysOfType(trace.function_type),
        reduce_retracing=True,
        lock=None,
    )
    # A call of the function has entered it already, but a replay has not.
    with polymorphic_function.OptionalXlaContext(is_xla(function)):
        return tracing_compilation.trace_function(args, kwargs, options)


class _AlwaysOfType:
    def __init__(self, function_type: Any) -> None:
        self._type = function_type

    def lookup(self, *_: object) -> None:
        return None

    add = lookup

    def generalize(self, *_: object) -> Any:
        return self._type


def call_trace(trace: Any, inputs: Sequence[Any], captures: Sequence[Any] | None = None) -> Any:
    return trace._call_flat(inputs, trace.captured_inputs if captures is None else captures)


def captures_of(trace: Any) -> list[Any]:
    """Tensors, and a function for each that is drawn at call time."""
    return list(trace._captured_inputs)


def definition_of(name: str | bytes) -> Any:
    """The `FunctionDef` of a traced function, or of one that it calls."""
    return context.context().get_function_def(name)


def without_source_lines(module: bytes) -> str | bytes:
    """A StableHLO module, as JAX makes it for TensorFlow. It tells from where it was traced."""
    try:
        return str(_pywrap_mlir.ExperimentalRunPassPipeline(module, b"strip-debuginfo", False))
    except tf.errors.OpError:  # Such as a dialect that only XLA knows.
        return module


class WithMoreOutputs:
    """A trace's function with more outputs. `definitions` end with that of the trace.

    They are named like the originals with `suffix`, which the user's error messages leave out.
    """

    def __init__(self, trace: Any, definitions: Sequence[Any], suffix: str) -> None:
        self._original, self._suffix = trace._inference_function, suffix
        self._type = trace.function_type
        self._registered = [atomic_function.from_function_def(d, self._type) for d in definitions]
        self.types = [tf.as_dtype(one.type) for one in definitions[-1].signature.output_arg]
        self.results = len(self._type.flat_outputs)
        """How many of the outputs are the trace's own."""

    def __call__(self, inputs: list[Any]) -> list[Any]:
        name = self._registered[-1].name
        try:
            return list(context.context().call_function(name, inputs, len(self.types)))
        except tf.errors.OpError as error:
            self._raise_with_source(error)

    def run_graph(self, trace: Any, inputs: list[Any]) -> Any:
        """Runs a trace that calls this function `in_graph`."""
        own = trace._inference_function
        try:
            count = len(trace.function_type.flat_outputs)
            flat = context.context().call_function(own.name, inputs + trace.captured_inputs, count)
        except tf.errors.OpError as error:
            error._message = error.message.replace(own.name.decode(), self._original.name.decode())
            self._raise_with_source(error)
        return trace.function_type.pack_output(flat)

    def _raise_with_source(self, error: Any) -> NoReturn:
        error._message = re.sub(rf"{self._suffix}\d*", "", error.message)  # Inner ones count on.
        with atomic_function.InterpolateRuntimeError(self._original):
            raise error

    def in_graph(self, inputs: list[Any]) -> list[Any]:
        types = [one.as_datatype_enum for one in self.types]
        config = context.context().function_call_options.config_proto_serialized
        name = self._registered[-1].name
        return list(atomic_function.partitioned_call_op(name, inputs, True, types, config).outputs)

    def packed(self, results: Sequence[Any]) -> Any:
        """As the trace returns them."""
        return self._type.pack_output(results)


def captures_like(twin: Any, trace: Any, captures: Sequence[Any]) -> list[Any]:
    """The twin's captures, with the call-time ones that were already drawn for `trace`.

    Drawing them again would advance the keys of collectives, and the workers would miss each other.
    """
    fixed = [capture for capture in twin._captured_inputs if not callable(capture)]
    drawn = captures[sum(not callable(capture) for capture in trace._captured_inputs) :]
    if len(fixed) + len(drawn) != len(twin.graph.inputs) - argument_count(twin):
        return list(twin.captured_inputs)
    return [*fixed, *drawn]


def inputs_for(trace: Any, *args: Any) -> list[Any]:
    return list(trace.function_type.unpack_inputs(trace.function_type.bind(*args)))


def argument_count(trace: Any) -> int:
    return len(trace.function_type.flat_inputs)


def copy_seeds(source: Any, target: Any) -> None:
    for name in ("seed", "seed2"):
        target._set_attr(name, tf.compat.v1.AttrValue(i=source.get_attr(name)))


@contextlib.contextmanager
def seeds_of_a_new_graph() -> Iterator[None]:
    """Ops made within get the seeds that they would get in a function of their own."""
    counters, graph = random_seed._graph_to_seed_dict, current_graph()
    kept, counters[graph] = counters.get(graph, 0), 0
    try:
        yield
    finally:
        counters[graph] = kept


def size_in_bytes(tensor: Any) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.strings.length(tensor)))
    return int(tensor._num_elements() * tensor.dtype.size)


def rewire(op: Any, index: int, tensor: Any) -> None:
    op._update_input(index, tensor)


def wait_for(op: Any, earlier: Any) -> None:
    op._add_control_input(earlier)


def repeat_op(op: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """The outputs of a second op like `op`, on other inputs."""
    attrs, types = dict(op.node_def.attr), [output.dtype for output in op.outputs]
    return list(op.graph._create_op_internal(op.type, inputs, types, attrs=attrs).outputs)


def branch_graphs(op: Any) -> list[Any]:
    """The two graphs of a `tf.cond`."""
    graphs = (getattr(op, name, None) for name in ("_true_graph", "_false_graph"))
    return [graph for graph in graphs if graph is not None]
