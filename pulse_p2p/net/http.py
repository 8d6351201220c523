"""Serves an ASGI app on a thread of its own."""

import socket
import threading
from typing import Any, Self

import uvicorn
from starlette.responses import JSONResponse
from uvicorn.protocols.http.h11_impl import H11Protocol

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_HTTP_BODY_BYTES, MAX_HTTP_HELD_BYTES, MAX_PAGE_CLIENTS
from pulse_p2p.machine import allow_open_files
from pulse_p2p.net import loop
from pulse_p2p.records.address import Endpoint


class HttpServer:
    """Takes its port at once, so that a busy one is an error before anything else starts."""

    def __init__(self, endpoint: Endpoint, clients: int = MAX_PAGE_CLIENTS) -> None:
        """`clients` may be connected at once, if that leaves half of the process's open files to the rest."""
        self._clients = min(clients, allow_open_files(2 * clients) // 2)
        self._held = 0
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
        most = self._clients

        class Protocol(H11Protocol):
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                if len(self.connections) > most + most // 2:  # too many even to be told so
                    transport.abort()

        async def admit(scope: Any, receive: Any, send: Any) -> None:
            if len(server.server_state.connections) > most:
                await _refuse(f"The limit of {most:,} clients at once is reached.")(scope, receive, send)
            else:
                await self._within_room(app, scope, receive, send)

        config = uvicorn.Config(
            admit,
            http=Protocol,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=lambda: loop.run(server.serve([self._socket])), name="pulse-http", daemon=True
        )
        thread.start()
        self._running = server, thread

    async def _within_room(self, app: Any, scope: Any, receive: Any, send: Any) -> None:
        """A body of unstated length counts as the largest."""
        headers = dict(scope["headers"])
        stated = (
            MAX_HTTP_BODY_BYTES if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        )
        if self._held + (size := min(stated, MAX_HTTP_BODY_BYTES)) > MAX_HTTP_HELD_BYTES:
            reason = f"The open requests have reached the limit of {MAX_HTTP_HELD_BYTES >> 20} MiB."
            await _refuse(reason)(scope, receive, send)
            return
        self._held += size
        try:
            await app(scope, receive, send)
        finally:
            self._held -= size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join()
        self._socket.close()


def _refuse(reason: str) -> JSONResponse:
    error = {"message": f"{reason} Try again later.", "type": "server_error", "param": None, "code": None}
    return JSONResponse({"error": error}, 503, {"Connection": "close", "Retry-After": "1"})
