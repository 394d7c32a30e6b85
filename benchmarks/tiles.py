"""How fast the Tensors view is on BERT-base, whose embedding has 30,522 × 768 values.

    python -m benchmarks.tiles [FILE]

Without the path of google-bert/bert-base-uncased's `model.safetensors`, downloads it (440 MB).
"""

import random
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

from tests.e2e.serving import TAB_FRAME, chromium, serving

EMBEDDING = "bert.embeddings.word_embeddings.weight"
ROWS, COLUMNS = 30_522, 768
TILE = (128, 64)  # The most that the grid asks for on a 1440 × 900 screen.
TILES = 200

# Times are from the start of the tab's own frame.
CLOCK = """
const shows = async (test) => {
  while (!test()) await new Promise(requestAnimationFrame);
  return performance.now();
};
if (location.search.includes("layerlens")) {
  window.names = shows(() => document.querySelector("button.tensor-line"));
  window.numbers = shows(() => document.querySelector(".tensor-grid td")?.textContent);
  window.histogram = shows(() => document.querySelector(".tensor-histogram canvas"));
}
"""


@contextmanager
def watching_memory(server):
    """Yields a list that fills with the server's resident megabytes."""
    process, done = psutil.Process(server.process.pid), threading.Event()
    samples = [process.memory_info().rss / 1e6]

    def watch():
        while not done.wait(0.01):
            samples.append(process.memory_info().rss / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def milliseconds(server, route, **params):
    address = f"{server.url}data/plugin/layerlens/tensors/{route}?{urlencode(params)}"
    start = time.perf_counter()
    with build_opener(ProxyHandler({})).open(address) as response:
        while response.read(2**20):
            pass
    return (time.perf_counter() - start) * 1000


def first_look(server):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(CLOCK)
        page.goto(server.link(view="tensors", name=EMBEDDING))
        frame = page.wait_for_selector(TAB_FRAME).content_frame()
        frame.wait_for_selector(".app")
        return [frame.evaluate(f"window.{part}") for part in ("names", "numbers", "histogram")]


def tile_times(server, tensor):
    choose = random.Random(0).randrange
    corners = [(choose(ROWS - TILE[0]), choose(COLUMNS - TILE[1])) for _ in range(TILES)]
    return sorted(
        milliseconds(
            server, "tile", **tensor, start=f"{r},{c}", stop=f"{r + TILE[0]},{c + TILE[1]}"
        )
        for r, c in corners
    )


def main():
    if len(sys.argv) > 1:
        path = sys.argv[1]
    else:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("google-bert/bert-base-uncased", "model.safetensors")
    with (
        tempfile.TemporaryDirectory() as logdir,
        serving(logdir, "--layerlens_checkpoints", path) as server,
        watching_memory(server) as memory,
    ):
        names, numbers, histogram = first_look(server)
        source = {"source": server.get("tensors/sources")["checkpoints"][0]["id"], "step": 0}
        tensor = source | {"tensor": EMBEDDING}
        milliseconds(server, "download", **source)  # Waits for every tensor's statistics.
        tiles = tile_times(server, tensor)
        heatmap = milliseconds(server, "tile", **tensor, stride="80,2")
        download = milliseconds(server, "download", **tensor, **{"as": "npy"})
        reference = {f"reference_{key}": value for key, value in source.items()}
        changes = milliseconds(server, "changes", **source, **reference)
    rows = [
        ("List of names on screen, cold server", f"{names:.0f} ms", "1,000 ms"),
        ("First numbers of the embedding on screen", f"{numbers:.0f} ms", ""),
        ("Its histogram on screen", f"{histogram:.0f} ms", ""),
        (f"A tile of {TILE[0]} × {TILE[1]}, median", f"{statistics.median(tiles):.1f} ms", "50 ms"),
        (f"The slowest of {TILES} tiles", f"{tiles[-1]:.1f} ms", "50 ms"),
        ("Heatmap of the whole embedding", f"{heatmap:.0f} ms", ""),
        ("The embedding as `.npy`", f"{download:.0f} ms", ""),
        ("All 110 million values compared with themselves", f"{changes:.0f} ms", ""),
        (
            "Peak growth of the server over all of this",
            f"{max(memory) - memory[0]:.0f} MB",
            "200 MB",
        ),
    ]
    print("| BERT-base in the Tensors view | Measured | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
