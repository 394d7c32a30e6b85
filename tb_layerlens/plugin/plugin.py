"""The plugin as TensorBoard sees it."""

import logging
from importlib import resources
from typing import Any

from tensorboard.plugins import base_plugin

from tb_layerlens.plugin import responses
from tb_layerlens.plugin.context import Context
from tb_layerlens.plugin.graph_routes import GraphRoutes
from tb_layerlens.plugin.routing import Routes
from tb_layerlens.plugin.tensor_routes import TensorRoutes

_STATIC_TYPES = {
    "index.js": "text/javascript; charset=utf-8",
    "layout.worker.js": "text/javascript; charset=utf-8",
    "index.css": "text/css; charset=utf-8",
}


class LayerLensPlugin(base_plugin.TBPlugin):
    plugin_name = "layerlens"

    def __init__(self, context: Context) -> None:
        self._parts: list[Routes] = [TensorRoutes(context), GraphRoutes(context)]

    def get_plugin_apps(self) -> dict[str, Any]:
        static = resources.files("tb_layerlens") / "static"
        apps = {
            f"/static/{name}": responses.static_file((static / name).read_bytes, content_type)
            for name, content_type in _STATIC_TYPES.items()
        }
        for part in self._parts:
            for path, route in part.handlers().items():
                apps[f"/{path}"] = responses.application(route)
        return apps

    def is_active(self) -> bool:
        return any(map(_has_content, self._parts))

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", tab_name="LayerLens")


def _has_content(part: Routes) -> bool:
    try:
        return part.has_content()
    except Exception:  # It would fail TensorBoard's list of all plugins.
        logging.getLogger(__name__).exception("LayerLens could not look for its data.")
        return False
