import random
import re

import keras
import pytest
import tensorflow as tf
from tensorboard.compat.proto.graph_pb2 import GraphDef

from tb_layerlens.graphs.grouping import MOST_MEMBERS
from tb_layerlens.graphs.limits import GraphError
from tb_layerlens.graphs.op_diagram import OpMap
from tb_layerlens.graphs.op_graph import pack_trace, unpack_trace

v1 = tf.compat.v1


def traced(function, *specs, variables=None):
    graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
    by_handle = {id(variable.handle): name for name, variable in (variables or {}).items()}
    names = {inner.op.name: by_handle.get(id(outer), "") for outer, inner in graph.captures}
    return unpack_trace(pack_trace(graph.as_graph_def(add_shapes=True).SerializeToString(), names))


def ours(graph):
    return GraphDef.FromString(graph.as_graph_def().SerializeToString())


def types(box):
    return [leaf.detail for leaf in box.leaves()]


def groups(box):
    return [box, *(g for child in box.children if child.children for g in groups(child))]


def flows(diagram):
    return {(link.source.label, link.target.label) for link in diagram.links if not link.control}


@pytest.fixture(scope="module")
def training_graph():
    model = keras.Sequential(
        [
            keras.Input((3, 2)),
            keras.layers.LSTM(4, name="lstm"),
            keras.layers.Dense(1, name="head"),
        ],
        name="net",
    )
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    variables = {weight.path.removeprefix("net/"): weight.value for weight in model.weights}
    batch = (tf.TensorSpec((2, 3, 2)), tf.TensorSpec((2, 1)))
    return traced(model.train_step, batch, variables=variables)


def test_forward_gradient_and_optimizer_are_apart(training_graph):
    diagram = OpMap([training_graph]).diagram()
    forward, gradient, optimizer = diagram.root.children
    assert [b.label for b in diagram.root.children] == ["forward", "gradient", "optimizer"]
    assert {"While", "BiasAdd", "Square"} <= set(types(forward))
    assert "BiasAddGrad" in types(gradient)
    assert "BiasAdd" not in types(gradient) + types(optimizer)
    assert types(optimizer).count("AssignSubVariableOp") == 5
    assert not {"Pow", "Sqrt"} & set(types(forward) + types(gradient))
    part = {leaf: i for i, box in enumerate(diagram.root.children) for leaf in box.leaves()}
    assert all(part[link.source] <= part[link.target] for link in diagram.links if not link.control)


def test_the_optimizer_is_grouped_by_weight(training_graph, find):
    optimizer = find(OpMap([training_graph]).diagram().root, "optimizer")
    for weight in ("kernel", "bias"):
        own = types(find(optimizer, "head", weight))
        assert (own.count("AssignSubVariableOp"), own.count("AssignAddVariableOp")) == (1, 2)


def test_variables_have_their_own_names_and_reach_into_loop_bodies(training_graph):
    diagram = OpMap([training_graph]).diagram()
    bodies = [group for group in groups(diagram.root) if group.detail == "loop body"]
    assert len(bodies) == 2  # The loop, and its gradient.
    inside = set(bodies[0].leaves())
    read = {s.label for s, t, *_ in diagram.links if t in inside and s.role == "variable"}
    assert read == {f"lstm/lstm_cell/{name}" for name in ("kernel", "recurrent_kernel", "bias")}


def test_one_layer_opens_into_its_own_ops(training_graph):
    ops = OpMap([training_graph])
    diagram = ops.diagram(ops.of_layer(["net/head"], {"head/kernel", "head/bias"}))
    forward, gradient, optimizer = map(types, diagram.root.children)
    assert sorted(forward) == ["BiasAdd", "MatMul", *["ReadVariableOp"] * 2, *["variable"] * 2]
    assert sorted(gradient) == ["BiasAddGrad", "MatMul", "MatMul"]
    assert optimizer.count("AssignSubVariableOp") == 2
    assert "Square" in {t.detail for s, t, *_ in diagram.links if s.detail == "BiasAddGrad"}


def test_branches_are_groups_and_calls_are_expanded(find):
    inner = tf.function(lambda x: (tf.sin(x), tf.cos(x)), autograph=False)

    def step(x):
        y = tf.cond(x > 0, lambda: tf.exp(x), lambda: tf.tanh(inner(x)[1]))
        return tf.switch_case(tf.cast(y, tf.int32), [lambda: tf.sqrt(y), lambda: tf.square(y)])

    diagram = OpMap([traced(step, tf.TensorSpec(()))]).diagram()
    branches = {g.label: types(g) for g in groups(diagram.root) if g.detail == "branch"}
    assert {label: own[0] for label, own in branches.items()} == {
        "then": "Exp",
        "else": "Sin",
        "branch 0": "Sqrt",
        "branch 1": "Square",
    }
    feeds = {link.target: link.source for link in diagram.links}
    tanh = next(leaf for leaf in diagram.root.leaves() if leaf.detail == "Tanh")
    assert feeds[feeds[tanh]].detail == "Cos"  # Through the call's second result.
    assert {("x", "Exp"), ("Greater", "cond")} <= flows(diagram)


def test_ops_made_in_a_loop_fold_into_one_with_a_count():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 3], name="x")
        layers = x
        for _ in range(8):
            layers = tf.tanh(layers)  # A chain is not a set of copies.
        for step in range(40):
            tf.reduce_mean(tf.nn.softmax(layers) * 2.0)
            tf.add(x, float(step))  # Nor are ops on different constants.
    diagram = OpMap([ours(graph)]).diagram()
    folded = {leaf.label: leaf.copies for leaf in diagram.root.leaves() if leaf.copies > 1}
    assert folded == {"Softmax": 40, "mul": 40, "Mean": 40}
    assert (types(diagram.root).count("Tanh"), types(diagram.root).count("AddV2")) == (8, 40)
    assert {("Tanh_7", "Softmax"), ("Softmax", "mul"), ("mul", "Mean")} <= flows(diagram)


def test_a_healthy_step_has_no_copies(training_graph):
    assert {leaf.copies for leaf in OpMap([training_graph]).diagram().root.leaves()} == {1}


@pytest.mark.slow
def test_fifty_thousand_ops_in_one_scope_stay_in_small_groups():
    graph = GraphDef()
    graph.node.add(name="op_0", op="Placeholder")
    for index in range(1, 50_000):
        graph.node.add(name=f"op_{index}", op="Relu", input=[f"op_{index - 1}"])
    diagram = OpMap([graph]).diagram()
    assert len(list(diagram.root.leaves())) == 50_000
    assert max(len(group.children) for group in groups(diagram.root)) <= MOST_MEMBERS


def test_names_of_two_graphs_do_not_collide():
    graph = GraphDef(node=[{"name": "x", "op": "_Arg"}, {"name": "y", "op": "Neg", "input": ["x"]}])
    _, boxes, links = OpMap([graph, graph]).diagram().to_json().values()
    pairs = zip(links["source"], links["target"], strict=True)
    assert [(boxes["name"][s], boxes["name"][t]) for s, t in pairs] == [
        ("graph 1/x", "graph 1/y"),
        ("graph 2/x", "graph 2/y"),
    ]


@pytest.mark.parametrize(
    "types",
    [("_Arg", "Neg", "_Retval"), ("_DeviceArg", "Neg", "Assert"), ("Fill", "Neg", "_DeviceRetval")],
)
def test_functions_merged_into_one_graph_are_drawn_as_if_apart(types):
    inputs = ([], ["x"], ["y"])
    nodes = [{"name": n, "op": t, "input": i} for n, t, i in zip("xyz", types, inputs, strict=True)]
    assert OpMap([GraphDef(node=nodes * 3)]).whole == OpMap([GraphDef(node=nodes)] * 3).whole


def calling(depth, calls):
    functions = [
        {
            "signature": {"name": f"f{level}"},
            "node_def": [{"name": f"call{i}", "op": f"f{level + 1}"} for i in range(calls)],
        }
        for level in range(depth)
    ]
    return GraphDef(node=[{"name": "start", "op": "f0"}], library={"function": functions})


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (GraphDef(), "trace is empty"),
        (GraphDef(node=[{"name": "a"}, {"name": "a"}]), "two ops are named 'a'"),
        (GraphDef(node=[{"name": "a", "input": ["b:1"]}]), "'a' reads 'b:1', which no op produces"),
        (calling(depth=6, calls=30), "more than 3,000 ops"),
        (calling(depth=500, calls=1), "more than 48 functions calling one another"),
    ],
)
def test_a_bad_graph_names_the_cause(graph, cause, monkeypatch):
    monkeypatch.setattr("tb_layerlens.graphs.ops.MAX_OPS", 3_000)
    with pytest.raises(GraphError, match=cause):
        OpMap([graph])


def test_a_rewired_graph_is_drawn_or_refused(training_graph):
    chance, drawn = random.Random(0), 0
    for _ in range(40):
        graph = GraphDef()
        graph.CopyFrom(training_graph)
        # TensorFlow lists the functions in any order, which would make other cases in each run.
        graph.library.function.sort(key=lambda one: re.sub(r"\d", "", one.signature.name))
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            node, other = chance.choice(nodes), chance.choice(nodes)
            if node.input:
                node.input[0] = chance.choice([other.name, f"^{other.name}", f"{other.name}:9"])
            node.op = chance.choice([other.op, "While", graph.library.function[0].signature.name])
            node.attr.pop(chance.choice(["value", "body", "_output_shapes"]), None)
        try:
            ops = OpMap([graph])
        except GraphError:
            continue
        drawn += bool(ops.diagram().to_json()["links"])
        assert all(ops.describe(index)["name"] for index in range(0, len(ops.ops), 7))
    assert drawn >= 10
