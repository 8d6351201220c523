"""Adds to each reply the versions that drew it, whichever of vLLM's APIs it is from."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import MutableHeaders

_VERSIONS = ContextVar[set[int]]("versions")  # of the HTTP request that is being answered
_OBJECT, _EVENT = re.compile(rb'\A\{(?=")'), re.compile(rb'^data: \{(?=")', re.MULTILINE)


async def noting(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """vLLM labels a sequence's tokens as it ends."""
    versions = _VERSIONS.get(set())
    async with aclosing(outputs):  # which is how vLLM learns that a client has gone
        async for output in outputs:
            versions.update(int(s.version) for each in output.outputs for s in each.weight_versions or ())
            yield output


class Labelling:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        versions, start, is_stream = set[int](), None, False

        async def labelled(message: Any) -> None:
            nonlocal start, is_stream
            if message["type"] == "http.response.start":
                kind = MutableHeaders(scope=message).get("content-type", "")
                is_stream = kind.startswith("text/event-stream")
                if versions and kind.startswith("application/json"):
                    start = message  # it waits for its length
                    return
            elif versions and (start or is_stream) and (body := message.get("body")):
                fields = f'"policy_version":{min(versions)},"policy_versions":{sorted(versions)},'
                opening = _EVENT if is_stream else _OBJECT
                message = message | {"body": opening.sub(rb"\g<0>" + fields.encode(), body)}
                if start and "content-length" in (headers := MutableHeaders(scope=start)):
                    length = int(headers["content-length"]) + len(message["body"]) - len(body)
                    headers["content-length"] = str(length)
            if start:
                await send(start)
                start = None
            await send(message)

        token = _VERSIONS.set(versions)
        try:
            await self._app(scope, receive, labelled)
        finally:
            _VERSIONS.reset(token)
