"""A real TensorBoard on loopback, and real Chromium to look at it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import Frame, Page, expect, sync_playwright

REPOSITORY = Path(__file__).parents[2]
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PATIENCE_SECONDS = 60

# Viewing must not need TensorFlow, so the server runs where importing it fails.
WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None, tf_keras=None)
from tensorboard.main import run_main
run_main()
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@dataclass
class Server:
    url: str
    process: subprocess.Popen

    def get(self, route, **params):
        """A plugin route's answer as plain JSON; raises `HTTPError` on a refusal."""
        query = urlencode({**params, "format": "json"}, doseq=True)
        address = f"{self.url}data/plugin/layerlens/{route}?{query}"
        with build_opener(ProxyHandler({})).open(address) as response:
            return json.load(response)

    def link(self, **selection):
        parts = (f"&p.layerlens.{key}={quote(str(v), safe='')}" for key, v in selection.items())
        return f"{self.url}#layerlens{''.join(parts)}"


@pytest.fixture(scope="module")
def tensorboard(tmp_path_factory):
    """`tensorboard(logdir, *flags)` starts a `Server` that lives until the module ends."""
    processes = []

    def start(logdir, *flags, program=None, env=None, cwd=REPOSITORY):
        console = tmp_path_factory.mktemp("tensorboard") / "console.txt"
        program = program or [sys.executable, "-c", WITHOUT_TENSORFLOW]
        command = [*map(str, program), "--host=127.0.0.1", "--port=0"]
        command += [f"--logdir={logdir}"] if logdir else []
        with console.open("w") as output:
            process = subprocess.Popen(
                [*command, *map(str, flags)], stdout=output, stderr=output, cwd=cwd, env=env
            )
        processes.append(process)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(r"at (http://127\S+) ", console.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"TensorBoard did not start:\n{console.read_text()}")
            time.sleep(0.05)
        return Server(found[1], process)

    yield start
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.fail("No Chromium on PATH. Install it, or set CHROMIUM to its executable.")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000 / 3)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield launched
        launched.close()


@pytest.fixture
def new_page(browser):
    """`new_page(dark=False)`. An uncaught error in any of its frames fails the test."""
    contexts, errors = [], []

    def create(dark=False):
        context = browser.new_context(
            viewport={"width": 1440, "height": 900}, color_scheme="dark" if dark else "light"
        )
        contexts.append(context)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack or error.message))
        return page

    yield create
    for context in contexts:
        context.close()
    assert errors == []


@dataclass
class Tab:
    page: Page
    """TensorBoard as a whole: for the URL, the mouse and screenshots."""
    frame: Frame
    """The LayerLens tab within it."""


@pytest.fixture
def open_tab(new_page):
    """`open_tab(server, dark=False, view="graph", run=…)` opens that selection by its link."""

    def open_(server, dark=False, **selection):
        page = new_page(dark)
        page.goto(server.link(**selection))
        frame = page.wait_for_selector("iframe[src*='name=layerlens']").content_frame()
        frame.wait_for_selector(".app")
        return Tab(page, frame)

    return open_
