from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_layerlens.graphs.grouping import MOST_MEMBERS
from tb_layerlens.graphs.layer_diagram import layer_diagram
from tb_layerlens.graphs.limits import MAX_LAYER_NODES, GraphError
from tb_layerlens.records.structure import Call, Edge, Layer, Node, Structure, Weight


def flat(names, edges=None, class_name="Custom"):
    return Structure(
        tuple(Layer(name, class_name) for name in names),
        tuple(Node(name, "layer", name) for name in names),
        tuple(Edge(*pair) for pair in (pairwise(names) if edges is None else edges)),
    )


def labels(box):
    return [child.label for child in box.children]


def groups(box):
    return [box, *(g for child in box.children if child.children for g in groups(child))]


def test_prefixes_become_nested_groups(find):
    names = [
        f"conv{stage}_block{block}_{part}_{kind}"
        for stage in (2, 3)
        for block in (1, 2, 10)
        for part in (1, 2)
        for kind in ("conv", "bn", "relu")
    ]
    root = layer_diagram(flat([*names, "avg_pool"])).root
    assert labels(root) == ["conv2", "conv3", "avg_pool"]
    assert labels(find(root, "conv3")) == ["conv3_block1", "conv3_block2", "conv3_block10"]
    assert labels(find(root, "conv2", "conv2_block1")) == names[:6]


def test_a_number_belongs_to_its_word():
    names = [f"block_{i}_{part}" for i in range(6) for part in ("expand", "depthwise", "project")]
    assert labels(layer_diagram(flat(names)).root) == [f"block_{i}" for i in range(6)]


def test_prefixes_that_interleave_are_no_blocks():
    names = [f"{kind}_{letter}" for letter in "abcdefgh" for kind in ("conv", "norm")]
    assert labels(layer_diagram(flat(names)).root) == names


def test_automatic_names_are_no_blocks():
    names = [f"batch_normalization_{i}" for i in range(16)]
    root = layer_diagram(flat([*names, "head"], class_name="BatchNormalization")).root
    assert labels(root) == [*names, "head"]


def test_a_long_chain_is_cut_into_even_sections(find):
    root = layer_diagram(flat([f"dense_{i}" for i in range(2_000)])).root
    assert labels(root) == [f"dense_{i} … {i + 99}" for i in range(0, 2_000, 100)]
    inner = find(root, "dense_300 … 399", "dense_320 … 339")
    assert labels(inner) == [f"dense_{i}" for i in range(320, 340)]


def test_unnamed_blocks_end_where_their_branches_merge():
    names, edges = ["stem"], []
    for block in range(12):
        start = names[-1]
        for branch in "abc":
            names += [f"{branch}{block}x", f"{branch}{block}y"]
            edges += pairwise([start, *names[-2:], f"mixed{block}"])
        names.append(f"mixed{block}")
    root = layer_diagram(flat(names, edges)).root
    assert labels(root) == [f"… mixed{block}" for block in range(12)]
    assert {leaf.name for leaf in root.children[5].leaves()} == {n for n in names if "5" in n}


def test_calls_nest_and_shared_parameters_count_once(find):
    def layer(name, parent, size, *calls):
        weights = (Weight(f"{name}/kernel", (size, 2), "float32", True),)
        return Layer(name, "Kind", {}, weights, tuple(Call(c, (), (), ()) for c in calls), parent)

    structure = Structure(
        (
            layer("block/rnn/cell", "block/rnn", 500),
            layer("block/rnn", "block", 50, "block/rnn", "block/rnn#2"),
            layer("block", None, 5, "block"),
        ),
        (
            Node("x", "input"),
            Node("block/rnn", "layer", "block/rnn", ("block",)),
            Node("block/rnn#2", "layer", "block/rnn", ("block",)),
            Node("scope/tapped", "layer", "scope/tapped"),
        ),
        (Edge("x", "block/rnn", (None, 3)), Edge("x", "nowhere")),
    )
    diagram = layer_diagram(structure)
    block = find(diagram.root, "block")
    assert [(b.label, b.parameters) for b in block.children] == [("rnn", 1100), ("rnn#2", 1100)]
    assert block.parameters == 1110
    assert labels(find(diagram.root, "scope")) == ["tapped"]
    assert [(s.name, t.name, shape) for s, t, shape, _ in diagram.links] == [
        ("x", "block/rnn", "?×3")
    ]


@given(st.data())
def test_any_graph_keeps_every_node_and_edge_in_small_groups(data):
    random = data.draw(st.randoms(use_true_random=True))
    count = data.draw(st.integers(1, 400))
    names = [f"{random.choice('abc')}_{random.choice('xy')}_n{i}" for i in range(count)]
    reach = data.draw(st.sampled_from([1, 4, 400]))
    pairs = ((i, i + random.randint(-reach // 4, reach)) for i in range(count) for _ in range(2))
    edges = {(names[i], names[j]) for i, j in pairs if i != j and 0 <= j < count}
    diagram = layer_diagram(flat(names, sorted(edges)))
    assert max(len(group.children) for group in groups(diagram.root)) <= MOST_MEMBERS
    assert sorted(leaf.name for leaf in diagram.root.leaves()) == sorted(names)
    _, boxes, links = diagram.to_json().values()
    ends = zip(links["source"], links["target"], strict=True)
    assert {(boxes["name"][s], boxes["name"][t]) for s, t in ends} == edges
    assert all(parent < index for index, parent in enumerate(boxes["parent"]))


def test_past_the_limit_the_error_names_it():
    with pytest.raises(GraphError, match="more than 50,000 layer calls"):
        layer_diagram(Structure(nodes=(Node("a", "layer"),) * (MAX_LAYER_NODES + 1)))
