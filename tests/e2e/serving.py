"""Starts a real TensorBoard on loopback, and real Chromium; for tests and benchmarks."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import sync_playwright

REPOSITORY = Path(__file__).parents[2]
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chromium-headless-shell")
PATIENCE_SECONDS = 60
TAB_FRAME = "iframe[src*='name=layerlens']"

# Viewing must not need TensorFlow, so the server runs where importing it fails.
WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None, tf_keras=None)
from tensorboard.main import run_main
run_main()
"""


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


@contextmanager
def started(command, address_pattern, **options):
    """A server's process, and the address that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        console = Path(folder, "console.txt")
        with console.open("w") as out:
            process = subprocess.Popen([*map(str, command)], stdout=out, stderr=out, **options)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (found := re.search(address_pattern, console.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{console.read_text()}")
                time.sleep(0.05)
            yield process, found[1]
        finally:
            process.terminate()
            process.wait()


@contextmanager
def serving(logdir, *flags, program=None, env=None, cwd=REPOSITORY):
    program = program or [sys.executable, "-c", WITHOUT_TENSORFLOW]
    where = [f"--logdir={logdir}"] if logdir else []
    command = [*program, "--host=127.0.0.1", "--port=0", *where, *flags]
    with started(command, r"at (http://127\S+) ", cwd=cwd, env=env) as (process, url):
        yield Server(url, process)


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        raise RuntimeError("No Chromium on PATH. Install it, or set CHROMIUM to its executable.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
