from itertools import chain

import pytest
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from tb_layerlens.graphs.files import GraphFinder
from tb_layerlens.graphs.limits import GraphError
from tb_layerlens.graphs.op_diagram import OpMap
from tb_layerlens.records.framing import frame
from tests.tracing import exported_trace


def found(root):
    graphs, is_complete = GraphFinder(str(root)).search(seconds=600)
    assert is_complete
    return graphs


def leaves(graph):
    return list(OpMap(graph.graph_defs()).diagram().root.leaves())


def graph_event(name):
    graph = GraphDef(node=[{"name": name, "op": "NoOp"}])
    return frame(
        Event(wall_time=len(name), graph_def=graph.SerializeToString()).SerializeToString()
    )


def test_a_trace_export_and_a_graph_event_are_read(tmp_path):
    function = tf.function(lambda x: tf.nn.relu(x @ x), autograph=False)
    with tf.summary.create_file_writer(str(tmp_path / "run [1]")).as_default():
        tf.summary.scalar("loss", 1.0, step=0)
        with exported_trace("mine", step=3):
            function(tf.eye(2))
        tf.summary.graph(function.get_concrete_function(tf.eye(2)).graph)
        tf.summary.flush()
    trace, event = found(tmp_path)
    assert (trace.kind, trace.tag, trace.step, event.kind) == ("trace", "mine", 3, "graph_def")
    for graph in (trace, event):
        assert {"MatMul", "Relu"} <= {leaf.detail for leaf in leaves(graph)}


def test_a_trace_with_eager_ops_that_onednn_rewrites_is_read_whole(tmp_path):
    function = tf.function(lambda x: tf.nn.softsign(x), autograph=False)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        with exported_trace("mine", step=0):
            # An op is recorded when its kernel is first built, so no other test has these strides.
            function(tf.nn.conv2d(tf.ones((1, 9, 9, 1)), tf.ones((2, 2, 1, 1)), [7, 5], "SAME"))
        tf.summary.flush()
    (trace,) = found(tmp_path)
    names = [[node.name for node in graph.node] for graph in trace.graph_defs()]
    if all(len(set(each)) == len(each) for each in names):
        pytest.skip("This TensorFlow wrote each graph apart")
    assert [op.name for op in OpMap(trace.graph_defs()).ops] == list(chain(*names))
    assert {"Conv2D", "Softsign"} <= {leaf.detail for leaf in leaves(trace)}


def test_public_graphs_equal_what_tensorflow_parses(model_files):
    graphs = [graph for graph in found(model_files) if graph.kind in ("saved_model", "meta")]
    assert len(graphs) == 6
    for graph in graphs:
        data = (model_files / graph.path).read_bytes()
        if graph.kind == "meta":
            expected = meta_graph_pb2.MetaGraphDef.FromString(data).graph_def
        else:
            expected = saved_model_pb2.SavedModel.FromString(data).meta_graphs[0].graph_def
        ops = OpMap(graph.graph_defs())
        plain = {node.name for node in expected.node if not node.op.endswith("PartitionedCall")}
        assert plain <= {op.name for op in ops.ops}
        assert not any(op.type.endswith("PartitionedCall") for op in ops.ops)
        assert ops.diagram().links
        assert {leaf.copies for leaf in leaves(graph)} == {1}


def test_a_saved_model_names_its_variables(model_files):
    (graph,) = found(model_files / "saved_model" / "tfnet_lstm")
    links = OpMap(graph.graph_defs()).diagram().links
    read = {link.source.label for link in links if link.source.role == "variable"}
    assert {"dense/kernel", "lstm/lstm_cell/recurrent_kernel"} <= read


def test_an_empty_trace_says_so(model_files):
    empty, full = found(model_files / "events")
    with pytest.raises(GraphError, match="This trace is empty"):
        leaves(empty)
    assert "PrintV2" in [leaf.detail for leaf in leaves(full)]


def test_a_search_goes_on_where_it_stopped_and_follows_the_file(tmp_path):
    path = tmp_path / "events.out.tfevents.1"
    path.write_bytes(graph_event("a"))
    finder = GraphFinder(str(tmp_path))

    def names():
        return [leaves(graph)[0].name for graph in finder.search(seconds=600)[0]]

    assert finder.search(seconds=-1) == ([], False)
    assert names() == ["a"]
    path.write_bytes(graph_event("a") + graph_event("b") + graph_event("cut")[:-3])
    assert names() == ["a", "b"]
    path.write_bytes(graph_event("replaced") * 3)
    assert names() == ["replaced"] * 3


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("saved_model.pb", b"\xff\xff", r"saved_model\.pb is not a valid SavedModel"),
        ("saved_model.pb", b"", r"saved_model\.pb holds no graph"),
        ("notes.meta", b"just some text", r"notes\.meta is not a valid MetaGraphDef"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GraphError, match=cause):
        found(tmp_path)[0].graph_defs()


def test_links_out_of_the_directory_or_back_up_are_not_followed(tmp_path):
    logs, other = tmp_path / "logs", tmp_path / "other"
    for folder in (logs, other):
        folder.mkdir()
        (folder / "events.out.tfevents.1").write_bytes(graph_event("a"))
    (logs / "out").symlink_to(other)
    (logs / "up").symlink_to(logs)
    (logs / "model.meta").symlink_to(other / "events.out.tfevents.1")
    (tmp_path / "alias").symlink_to(logs)
    assert [graph.path for graph in found(tmp_path / "alias")] == ["events.out.tfevents.1"]
