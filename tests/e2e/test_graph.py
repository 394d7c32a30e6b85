"""The Graph view, on real trainings, in real Chromium."""

import re
from urllib.error import HTTPError
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from playwright.sync_api import expect
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import tb_layerlens as ll
from tests.tracing import exported_trace

NAN_COLOUR = "rgb(255, 45, 170)"
HOSTILE = '<img src=x onerror="throw 1"><script>throw 2</script>'


def train_blocks(log_dir):
    """Twelve residual blocks of a flat model. At step 2, block 7 takes the root of a negative."""
    x = keras.Input((4,), name="features")
    sign = keras.Input((1,), name="sign")
    h = layers.Dense(4, name="stem")(x)
    for block in range(12):
        inner = layers.Dense(4, name=f"block{block}_dense")(h)
        inner = layers.Activation("tanh", name=f"block{block}_tanh")(inner)
        if block == 7:
            inner = layers.Lambda(lambda t: t[0] * tf.sqrt(t[1]), name="block7_root")([inner, sign])
        h = layers.Add(name=f"block{block}_add")([h, inner])
    model = keras.Model([x, sign], layers.Dense(1, name="head")(h))
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    data = np.random.default_rng(0).normal(size=(24, 4))
    signs = np.repeat([1.0, 1.0, -1.0], 8)[:, None]
    lens = ll.LayerLens(log_dir, strict=True, every=1)
    model.fit([data, signs], data[:, 0], 8, shuffle=False, verbose=0, callbacks=[lens])


def train_growing(log_dir):
    weight = tf.Variable(1.0, name="scale")

    @tf.function
    def step(x, repeats):
        with tf.GradientTape() as tape:
            for _ in range(repeats):
                x = x * weight
            loss = tf.reduce_sum(ll.tap(HOSTILE.replace("/", ""), x))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    with ll.watch(step, log_dir, strict=True) as watched:
        for repeats in range(1, 5):
            watched(tf.ones((2, 2)), repeats)


def write_meta(path, nodes):
    path.write_bytes(MetaGraphDef(graph_def={"node": nodes}).SerializeToString())


@pytest.fixture(scope="module")
def server(tmp_path_factory, tensorboard):
    logs = tmp_path_factory.mktemp("logs")
    train_blocks(logs / "blocks")
    train_growing(logs / "growing")
    with tf.summary.create_file_writer(str(logs / "idle")).as_default():
        with exported_trace("nothing", step=0):
            pass
        tf.summary.flush()
    start = {"name": "n0", "op": "Placeholder"}
    chain = [{"name": f"n{i + 1}", "op": "Relu", "input": [f"n{i}"]} for i in range(3_000)]
    write_meta(logs / "chain.meta", [start, *chain])
    copies = [{"name": f"Mean_{i}", "op": "Mean", "input": ["n0"]} for i in range(300)]
    write_meta(logs / "loop.meta", [start, *copies])
    write_meta(logs / "broken.meta", chain[:1])
    return tensorboard(logs)


def node(tab, name):
    return tab.frame.locator(f"[data-name='{name}']")


def settled(tab):
    tab.frame.wait_for_selector(".graph-canvas[aria-busy=false]")
    return tab


def body(tab, name):
    return node(tab, name).locator(".graph-body")


def details(tab):
    return tab.frame.get_by_label("Details")


def test_blocks_open_and_a_layer_leads_on(server, open_tab):
    tab = settled(open_tab(server, view="graph", run="blocks", step=0))
    expect(tab.frame.locator(".graph-box.group")).to_have_count(12)
    expect(node(tab, "block3…")).to_contain_text("3 layers · 20 params")
    node(tab, "block3…").dblclick()
    node(tab, "block3_dense").click()
    for fact in ("Dense · 20 parameters", "4 × 4", "units", "block2_add", "at step 0"):
        expect(details(tab)).to_contain_text(fact)
    expect(details(tab).locator("canvas")).to_be_visible()
    expect(tab.frame.locator(".graph-shape").first).to_have_text(re.compile(r"^(8|\?)×[14]$"))
    for name, side in {"stem": "upstream", "head": "downstream", "sign": "aside"}.items():
        expect(node(tab, name)).to_have_class(re.compile(side))

    details(tab).get_by_role("button", name="Layer view").click()
    expect(tab.frame.locator("h1")).to_have_text("block3_dense")
    tab.frame.get_by_role("button", name="Show in the graph").click()
    details(tab).get_by_role("button", name="kernel").click()
    expect(tab.page).to_have_url(re.compile(r"view=tensors.*name=block3_dense%2Fkernel"))


def test_moving_the_step_shows_a_nan_spread(server, open_tab):
    tab = settled(open_tab(server, dark=True, view="graph", run="blocks", step=1))
    expect(tab.frame.locator(".graph-toolbar .legend")).to_contain_text("NaN")
    expect(node(tab, "block7…").locator(".graph-value")).to_have_text(re.compile(r"\d"))
    expect(body(tab, "block7…")).not_to_have_css("fill", NAN_COLOUR)
    tab.frame.locator(".graph-svg").press("ArrowRight")
    for name in ("block7…", "block8…", "head"):
        expect(body(tab, name)).to_have_css("fill", NAN_COLOUR)
    expect(body(tab, "block6…")).not_to_have_css("fill", NAN_COLOUR)
    expect(node(tab, "block7…").locator(".graph-finding.error")).to_be_visible()
    node(tab, "block7…").click()
    expect(details(tab)).to_contain_text("Worst memberblock7_root")


def test_pan_zoom_minimap_fit_and_search(server, open_tab):
    tab = settled(open_tab(server, view="graph", run="blocks"))
    minimap, mouse = tab.frame.get_by_label("Minimap"), tab.page.mouse
    at_first = body(tab, "stem").bounding_box()
    expect(minimap).to_be_hidden()
    mouse.move(60, 400)
    mouse.down()
    mouse.move(100, 410, steps=2)
    mouse.up()
    assert body(tab, "stem").bounding_box()["x"] == pytest.approx(at_first["x"] + 40, abs=1)
    mouse.wheel(0, -500)
    expect(minimap).to_be_visible()
    zoomed = body(tab, "stem").bounding_box()
    assert zoomed["width"] > 2 * at_first["width"]
    minimap.click()
    assert body(tab, "stem").bounding_box() != zoomed
    tab.frame.get_by_role("button", name="Fit").click()
    assert body(tab, "stem").bounding_box() == pytest.approx(at_first)

    search = tab.frame.get_by_label("Search the graph")
    search.fill("lambda")
    expect(tab.frame.locator(".graph-box.match")).to_have_attribute("data-name", "block7…")
    search.press("Enter")
    expect(node(tab, "block7_root")).to_be_in_viewport()
    expect(tab.page).to_have_url(re.compile("layer=block7_root"))


def test_a_layer_opens_into_its_ops(server, open_tab):
    tab = settled(open_tab(server, view="graph", run="blocks", layer="block5_dense"))
    expect(details(tab).locator("h2")).to_have_text("block5_dense")
    node(tab, "block5_dense").dblclick()
    for part in ("forward", "gradient", "optimizer"):
        expect(node(tab, part)).to_be_visible()
    tab.frame.get_by_role("button", name="Open all", exact=True).click()
    expect(tab.frame.locator(".graph-box.variable .graph-title")).to_have_text(
        ["block5_dense/kernel", "block5_dense/bias"]
    )
    tab.frame.locator("[data-name^='forward'][data-name$='/MatMul']").click()
    expect(details(tab)).to_contain_text("transpose_aFalse")
    tab.frame.get_by_role("button", name="← Layers").click()
    expect(node(tab, "block5_dense")).to_have_class(re.compile("selected"))


def test_retracing_is_told_and_a_steady_step_is_stored_once(server, open_tab):
    assert len(server.get("graph/outline", run="blocks")["traces"]) == 1
    tab = settled(open_tab(server, view="graph", run="growing"))
    expect(details(tab)).to_contain_text(re.compile(r"retraced 3 times, and the graph grew from"))
    tab.frame.get_by_label("Graph", exact=True).select_option("trace:3")
    expect(tab.frame.locator(".graph-box.variable")).to_contain_text("scale")


def test_the_exported_svg_stands_alone_and_names_stay_text(server, open_tab):
    tab = settled(open_tab(server, view="graph", run="growing"))
    expect(tab.frame.locator(".graph-value").first).to_be_visible()
    with tab.page.expect_download() as download:
        tab.frame.get_by_role("button", name="Export SVG").click()
    elements = list(ElementTree.parse(download.value.path()).iter())
    tags = {element.tag.rpartition("}")[2] for element in elements}
    assert tags <= {"svg", "g", "rect", "path", "text", "circle"}
    texts = [element.text or "" for element in elements]
    assert "growing: Spread of activations at step 3" in texts
    assert any(text.startswith("<img src=x") for text in texts)
    assert not any("var(" in value for element in elements for value in element.attrib.values())


def test_the_page_lays_out_alone_without_a_worker(server, new_page):
    page = new_page()
    page.context.route("**/layout.worker.js", lambda route: route.abort())
    page.goto(server.link(view="graph", run="blocks"))
    expect(page.frame_locator("iframe[src*='layerlens']").locator(".graph-box")).to_have_count(17)


def test_files_show_or_say_why_not(server, open_tab):
    tab = settled(open_tab(server, view="graph", graph="file:chain.meta"))
    assert len(tab.page.workers) == 1
    expect(details(tab)).to_contain_text("3,001 ops")
    tab.frame.get_by_role("button", name="Open all", exact=True).click()
    expect(tab.frame.get_by_role("status")).to_contain_text("the limit is 2,500 at once")

    menu = tab.frame.get_by_label("Graph", exact=True)
    menu.select_option(label="loop.meta")
    expect(tab.frame.locator(".graph-box.copies")).to_contain_text("Mean_0 × 300")
    menu.select_option(label="idle: trace “nothing”, step 0")
    expect(tab.frame.get_by_role("alert")).to_contain_text("This trace is empty")
    menu.select_option(label="broken.meta")
    expect(tab.frame.get_by_role("alert")).to_contain_text("'n1' reads 'n0', which no op produces")


@pytest.mark.parametrize(
    ("route", "params", "status", "cause"),
    [
        ("graph/ops", {}, 400, "Name the graph"),
        ("graph/ops", {"file": "../blocks"}, 404, "no graph file"),
        ("graph/ops", {"run": "blocks", "trace": 9}, 400, "between 0 and 0"),
        ("graph/ops", {"run": "blocks", "layer": "nope"}, 404, "no layer 'nope'"),
        ("graph/op", {"file": "loop.meta", "op": 301}, 400, "between 0 and 300"),
        ("graph/layers", {"run": "nope"}, 404, "no run 'nope'"),
    ],
)
def test_a_bad_request_names_the_cause(server, route, params, status, cause):
    with pytest.raises(HTTPError) as refusal:
        server.get(route, **params)
    with refusal.value as response:
        assert response.code == status
        assert cause in response.read().decode()
