"""Serves an ASGI app on a thread of its own."""

import socket
import threading
from typing import Any, Self

import uvicorn

from pulse_p2p.errors import NetworkError
from pulse_p2p.net import loop
from pulse_p2p.records.address import Endpoint


class HttpServer:
    """Takes its port at once, so that a busy one is an error before anything else starts."""

    def __init__(self, endpoint: Endpoint) -> None:
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        try:
            self._socket = socket.create_server((endpoint.host, endpoint.port), family=family)
        except OSError as error:
            reason = str(error.strerror).partition(" (while")[0]
            raise NetworkError(
                f"Cannot serve HTTP on {endpoint}: {reason}. Choose another address."
            ) from None
        self.url = f"http://{Endpoint(endpoint.host, self._socket.getsockname()[1]).from_here}"
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None

    def serve(self, app: Any) -> None:
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=2
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=lambda: loop.run(server.serve([self._socket])), name="pulse-http", daemon=True
        )
        thread.start()
        self._running = server, thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join()
        self._socket.close()
