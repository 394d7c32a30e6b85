"""A real TensorBoard on loopback, and real Chromium to look at it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import Frame, Page, expect

from tests.e2e.serving import PATIENCE_SECONDS, TAB_FRAME, chromium, serving


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def tensorboard():
    """`tensorboard(logdir, *flags)` starts a `Server` that lives until the module ends."""
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(serving(*arguments, **options))


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_SECONDS * 1000 / 3)
    with chromium() as launched:
        yield launched


@pytest.fixture
def new_page(browser):
    """`new_page(dark=False)`. An uncaught error in any of its frames fails the test."""
    contexts, errors = [], []

    def create(dark=False):
        context = browser.new_context(
            viewport={"width": 1440, "height": 900}, color_scheme="dark" if dark else "light"
        )
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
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
        frame = page.wait_for_selector(TAB_FRAME).content_frame()
        frame.wait_for_selector(".app")
        return Tab(page, frame)

    return open_
