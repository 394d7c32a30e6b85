"""The routes of the Tensors view."""

from collections.abc import Mapping

from tb_layerlens.plugin.context import Context
from tb_layerlens.plugin.routing import Route


class TensorRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def handlers(self) -> Mapping[str, Route]:
        return {}

    def has_content(self) -> bool:
        return False
