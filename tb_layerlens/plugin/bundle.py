"""The built frontend."""

from importlib import resources

CONTENT_TYPES = {
    "index.js": "text/javascript; charset=utf-8",
    "layout.worker.js": "text/javascript; charset=utf-8",
    "index.css": "text/css; charset=utf-8",
}


def read(name: str) -> bytes:
    return (resources.files("tb_layerlens") / "static" / name).read_bytes()
