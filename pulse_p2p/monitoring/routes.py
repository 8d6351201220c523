"""The routes of `--web` and `--metrics`. They only read."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from pulse_p2p.errors import PulseError
from pulse_p2p.monitoring import metrics
from pulse_p2p.monitoring.swarm_view import State
from pulse_p2p.monitoring.telemetry import Activity
from pulse_p2p.records.address import Endpoint

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

Page = Callable[[], Response]


def monitor_app(endpoint: Endpoint, state: Callable[[], State]) -> Starlette:
    pages = {f"/{path.name}": _file(path) for path in _STATIC.iterdir() if path.suffix in _TYPES}
    pages["/"] = pages.pop("/index.html")
    pages["/api/state"] = lambda: JSONResponse(state())
    pages["/metrics"] = lambda: Response(metrics.of_swarm(state()), media_type=metrics.CONTENT_TYPE)
    return _app(endpoint, pages)


def node_app(
    endpoint: Endpoint, activity: Callable[[], Activity], more: Callable[[], Iterable[Any]]
) -> Starlette:
    def page() -> Response:
        return Response(metrics.of_node(activity(), more()), media_type=metrics.CONTENT_TYPE)

    return _app(endpoint, {"/metrics": page})


def _file(path: Path) -> Page:
    return lambda: FileResponse(path, media_type=_TYPES[path.suffix])


def _app(endpoint: Endpoint, pages: dict[str, Page]) -> Starlette:
    def route(path: str, page: Page) -> Route:
        def answer(request: Request) -> Response:
            # Any web site could read a loopback port by pointing its own name at 127.0.0.1.
            if endpoint.is_loopback and request.url.hostname not in ("localhost", endpoint.host):
                return PlainTextResponse(f"Ask for this page at localhost or {endpoint.host}.", 421)
            try:
                response = page()
            except PulseError:
                return PlainTextResponse("The node is stopping.", 503)
            response.headers.update(_HEADERS)
            return response

        return Route(path, answer)

    routes = [route(path, page) for path, page in pages.items()]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])
