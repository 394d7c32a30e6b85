"""What Keras and TensorFlow remember of how things were joined, where tensors cannot tell.

These read private attributes, and find nothing when those are gone.
"""

from typing import Any

import tensorflow as tf


def declared_sources(model: Any, layer: Any) -> list[Any] | None:
    """The layers that a functional model feeds `layer` from, or with None, takes its outputs from.

    None for any other kind of model.
    """
    nodes = [node for own in getattr(model, "_nodes_by_depth", {}).values() for node in own]
    if not nodes:
        return None
    if layer is None:
        waiting = list(tf.nest.flatten(model.outputs))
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


def branch_graphs(op: Any) -> list[Any]:
    """The two graphs of a `tf.cond`."""
    graphs = (getattr(op, name, None) for name in ("_true_graph", "_false_graph"))
    return [graph for graph in graphs if graph is not None]


def _operation(node: Any) -> Any:
    return node.operation if hasattr(node, "operation") else node.layer  # Keras 3, tf-keras.


def _inputs(node: Any) -> list[Any]:
    return list(node.keras_inputs if hasattr(node, "keras_inputs") else node.input_tensors)
