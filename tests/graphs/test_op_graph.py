import zlib

import numpy as np
import pytest
import tensorflow as tf

from tb_layerlens.graphs import op_graph
from tb_layerlens.graphs.limits import GraphError
from tb_layerlens.graphs.op_diagram import OpMap
from tb_layerlens.graphs.op_graph import pack_trace, unpack_trace


def packed(function):
    graph = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([4])).graph
    return pack_trace(graph.as_graph_def(add_shapes=True).SerializeToString(), {})


def test_data_and_paths_are_left_out_even_inside_branches():
    table = np.random.default_rng(0).random((50_000, 4), np.float32)
    labels = np.array([7, 1234567, 9, 11], np.int32)

    def step(x):
        tf.print("told in confidence", x, output_stream="file:///home/someone/out.txt")
        text = tf.io.read_file("/home/someone/data.csv")
        picked = tf.cond(x[0] > 0, lambda: tf.gather(table, labels), lambda: tf.zeros((4, 4)))
        return text, x * table, picked

    stored = packed(step)
    plain = zlib.decompress(stored)
    assert len(stored) < 3_000
    for secret in (b"someone", b"confidence", table[0].tobytes(), labels.tobytes()):
        assert secret not in plain


def test_scalars_geometry_and_the_shapes_of_stripped_constants_stay():
    ops = OpMap([unpack_trace(packed(lambda x: tf.reshape(x * 0.5, [2, 2]) + np.eye(2)))])
    values = {
        op.type: ops.describe(index)["inputs"][1]["value"]
        for index, op in enumerate(ops.ops)
        if len(op.inputs) == 2
    }
    assert values == {
        "Mul": "0.5 (float32, scalar)",
        "Reshape": "2, 2 (int32, 2)",
        "AddV2": "float32, 2×2",
    }


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"not zlib", "damaged"),
        (zlib.compress(bytes(100))[:-6], "cut short"),
        (zlib.compress(b"\xff" * 9), "not a valid GraphDef"),
        (zlib.compress(bytes(2_000)), "more than 1,000 bytes"),
    ],
)
def test_a_bad_trace_names_the_cause(stored, cause, monkeypatch):
    monkeypatch.setattr(op_graph, "MAX_GRAPH_BYTES", 1_000)
    with pytest.raises(GraphError, match=cause):
        unpack_trace(stored)
