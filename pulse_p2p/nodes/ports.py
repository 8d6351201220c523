"""A node's ports for HTTP: the API, and the metrics."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pulse_p2p.limits import MAX_HTTP_CLIENTS, MAX_PAGE_CLIENTS
from pulse_p2p.records.address import Endpoint

if TYPE_CHECKING:
    from pulse_p2p.nodes.node import Node


class Ports:
    """They are taken before the node starts, so that a busy one is an error at once."""

    def __init__(self, stack: ExitStack, metrics: str | int | None, api: str | int | None = None) -> None:
        wanted = {"api": http_endpoint(api), "metrics": http_endpoint(metrics)}
        self._endpoints = {name: endpoint for name, endpoint in wanted.items() if endpoint}
        self._servers = {}
        for name, endpoint in self._endpoints.items():
            from pulse_p2p.net.http import HttpServer

            clients = MAX_HTTP_CLIENTS if name == "api" else MAX_PAGE_CLIENTS
            self._servers[name] = stack.enter_context(HttpServer(endpoint, clients))

    def open(
        self, node: "Node", api: Any = None, metrics: Callable[[], Iterable[Any]] = tuple
    ) -> dict[str, str]:
        """Returns their URLs."""
        if api:
            self._servers["api"].serve(api)
        if endpoint := self._endpoints.get("metrics"):
            from pulse_p2p.monitoring.routes import node_app

            self._servers["metrics"].serve(node_app(endpoint, node.activity, metrics))
        return {name: server.url for name, server in self._servers.items()}


def http_endpoint(given: str | int | None) -> Endpoint | None:
    return None if given is None else Endpoint.parse(str(given), default_host="127.0.0.1")
