"""How soon the Graph view shows a first picture of large graphs, in real Chromium.

    python -m benchmarks.graphs [FOLDER]

With a FOLDER, the logs are kept there and used again, and light and dark screenshots are saved.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import tb_layerlens as ll
from tests.e2e.serving import TAB_FRAME, chromium, serving

APPLICATIONS = ("ResNet50", "DenseNet201", "NASNetLarge")
CHAIN_LAYERS = 2_000
OPS = 50_000
SCREEN = {"width": 1440, "height": 900}
PATIENCE_MILLISECONDS = 300_000

# Runs in every frame. The tab's clock starts when its frame starts to load.
CLOCK = """
window.longestTask = 0;
new PerformanceObserver((tasks) => {
  for (const task of tasks.getEntries()) longestTask = Math.max(longestTask, task.duration);
}).observe({ type: "longtask" });
window.drawn = new Promise(async (resolve) => {
  const nextFrame = () => new Promise(requestAnimationFrame);
  while (!document.querySelector(".graph-box")) await nextFrame();
  await nextFrame();
  resolve(performance.now());
});
"""


def log_application(name, folder):
    """One real step. Only the head trains, which gives the same graph much sooner."""
    import keras

    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    images = np.random.default_rng(0).random((2, 32, 32, 3), "float32")
    lens = ll.LayerLens(folder, max_snapshot_bytes=0, trace_nan=False, strict=True)
    model.fit(images, np.arange(2), verbose=0, callbacks=[lens])


def log_chain(folder):
    import tensorflow as tf

    scale = tf.Variable(0.999, name="scale")

    def step(x):
        with tf.GradientTape() as tape:
            for index in range(CHAIN_LAYERS):
                x = ll.tap(f"layer_{index}", x * scale)
            loss = tf.reduce_mean(x)
        scale.assign_sub(1e-9 * tape.gradient(loss, scale))

    with ll.watch(step, folder, max_snapshot_bytes=0, trace_nan=False, strict=True) as watched:
        watched(tf.random.normal((4, 4), seed=0))


def write_ops(path):
    """An unrolled recurrent network with no name scopes: the hardest kind to arrange."""
    meta = MetaGraphDef()

    def add(kind, *inputs):
        nodes = meta.graph_def.node
        return nodes.add(name=f"{kind}_{len(nodes)}", op=kind, input=inputs).name

    state, weights = add("Placeholder"), [add("VariableV2") for _ in range(2)]
    while len(meta.graph_def.node) < OPS:
        gate = add("Sigmoid", add("MatMul", state, weights[0]))
        new = add("Tanh", add("MatMul", state, weights[1]))
        state = add("AddV2", state, add("Mul", gate, new))
    path.write_bytes(meta.SerializeToString())


def write_logs(logs):
    logs.mkdir(parents=True, exist_ok=True)
    for name in APPLICATIONS:
        if not (logs / name).exists():
            log_application(name, logs / name)
    if not (logs / "chain").exists():
        log_chain(logs / "chain")
    write_ops(logs / "ops.meta")


def look(browser, link, theme, screenshot):
    """In a new browser context, so nothing is cached on its side."""
    with browser.new_context(viewport=SCREEN, color_scheme=theme) as context:
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        context.add_init_script(CLOCK)
        page = context.new_page()
        page.goto(link)
        frame = page.wait_for_selector(TAB_FRAME).content_frame()
        frame.wait_for_selector(".graph-box")
        seconds = frame.evaluate("drawn") / 1000
        if screenshot:
            frame.wait_for_selector(".graph-value, .graph-details :text('constants')")
            page.screenshot(path=screenshot)
        return seconds, frame.locator(".graph-box").count(), frame.evaluate("longestTask")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
        logs = (kept or Path(scratch)) / "logs"
        write_logs(logs)
        cases = {name: {"run": name} for name in APPLICATIONS}
        cases[f"chain of {CHAIN_LAYERS:,} layers"] = {"run": "chain"}
        cases[f"{OPS:,} ops"] = {"run": "ResNet50", "graph": "file:ops.meta"}
        print("| Graph | First picture | Second visit | Nodes drawn | Longest task in the page |")
        print("|---|---|---|---|---|")
        with serving(logs) as server, chromium() as browser:
            for name, selection in cases.items():
                link = server.link(view="graph", **selection)
                themes = ("light", "dark")
                looks = [look(browser, link, t, kept and kept / f"{name} {t}.png") for t in themes]
                seconds, nodes, tasks = zip(*looks, strict=True)
                print(
                    f"| {name} | {seconds[0]:.2f} s | {seconds[1]:.2f} s "
                    f"| {nodes[0]} | {max(tasks):.0f} ms |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
