import json

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from tb_layerlens.plugin.context import Context
from tb_layerlens.plugin.plugin import LayerLensPlugin


class PluginClient:
    """The plugin's own WSGI applications, without a socket."""

    def __init__(self, root):
        self.plugin = LayerLensPlugin(Context({"": str(root)}))
        self._app = DispatcherMiddleware(NotFound(), self.plugin.get_plugin_apps())

    def request(self, route, params, **options):
        return Client(self._app).open(f"/{route}", query_string=params, **options)

    def get(self, route, **params):
        response = self.request(route, {**params, "format": "json"})
        assert response.status_code == 200, response.text
        return json.loads(response.data)


@pytest.fixture(scope="session")
def plugin_client():
    """`plugin_client(logdir)`."""
    return PluginClient
