"""Runs a page's examples in the current folder, as a reader would."""

import contextlib
import io
import linecache
import re
import shlex

from tb_layerlens import cli
from tests.docs.pages import USERS_PAGES, blocks

_NUMBER = re.compile(r"(?<!\w)\d[\d.,]*(e[-+]?\d+)?")


def examples_of(page, pytorch=False):
    """PyTorch's are apart, since it does not share a process with TensorFlow in the tests."""
    return [
        block
        for block in blocks(page)
        if _needs_pytorch(page, block) == pytorch
        and not block.comment.startswith(("not run: ", "on "))
        and (block.language == "python" or block.comment == "printed" or _commands(block))
    ]


def pages_with_examples(pytorch=False):
    return [page for page in USERS_PAGES if examples_of(page, pytorch)]


def run_examples(page, names, pytorch=False):
    """`names` is what the page takes as given, and gains what its examples define."""
    printed = io.StringIO()
    for block in examples_of(page, pytorch):
        if block.comment == "printed":
            assert _gist(block.text) in _gist(printed.getvalue()), printed.getvalue()
        elif block.language == "python":
            with contextlib.redirect_stdout(printed):
                _execute(page, block, names)
        for arguments in _commands(block):
            # 1 is an answer: a finding, or a difference.
            assert cli.main(arguments) in (0, 1), f"layerlens {shlex.join(arguments)}"


def run_examples_on(backend, page, names):
    """Those that are marked as for that back end of Keras."""
    for block in blocks(page):
        if block.comment == f"on {backend}":
            _execute(page, block, names)


def _execute(page, block, names):
    # Tracebacks and AutoGraph read the source, and find it at its lines in the page.
    source, path = "\n" * block.line + block.text, f"{page}:{block.line}"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), names)


def _needs_pytorch(page, block):
    mentions_it = block.language == "python" and re.search(r"\btorch\b|ll\.attach", block.text)
    return page.name == "pytorch.md" or bool(mentions_it)


def _commands(block):
    lines = block.text.splitlines() if block.language == "sh" else ()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("layerlens ")]


def _gist(text):
    """Without what differs between machines."""
    return " ".join(_NUMBER.sub("N", text).split())
