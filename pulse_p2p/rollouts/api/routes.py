"""The OpenAI-compatible HTTP API, in front of anything that generates."""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Protocol, TypeVar

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from pulse_p2p.errors import Closed, InputError, PulseError, WaitTimeout
from pulse_p2p.limits import MAX_HTTP_BODY_BYTES
from pulse_p2p.rollouts.api import replies
from pulse_p2p.rollouts.api.bodies import ChatBody, CompletionBody, refusal
from pulse_p2p.rollouts.api.replies import Reply
from pulse_p2p.rollouts.requests import Request, Started, Token

T = TypeVar("T")

Answers = AsyncGenerator[Started | Token, None]


class Backend(Protocol):
    @property
    def model_name(self) -> str: ...

    @property
    def version(self) -> int: ...

    def answer(self, request: Request) -> Answers:
        """Closing the generator abandons the request."""


def make_app(backend: Backend, api_key: str | None) -> fastapi.FastAPI:
    async def authorise(http: fastapi.Request) -> None:
        given = http.headers.get("authorization", "").encode("latin-1")
        if api_key and not hmac.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(authorise)])
    app.add_exception_handler(HTTPException, _failure)
    app.add_exception_handler(PulseError, _failure)

    def described() -> dict[str, object]:
        model = {"id": backend.model_name, "object": "model", "created": 0, "owned_by": "pulse-p2p"}
        return model | {"policy_version": backend.version}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [described()]})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return JSONResponse(described())

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await _answer(backend, http, CompletionBody)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: fastapi.Request) -> Response:
        return await _answer(backend, http, ChatBody)

    return app


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, InputError) else 503 if isinstance(error, WaitTimeout | Closed) else 500


def _failure(_: fastapi.Request, error: Exception) -> Response:
    message = error.detail if isinstance(error, HTTPException) else str(error)
    return JSONResponse(replies.error(message, _status(error)), _status(error))


async def _read(http: fastapi.Request, kind: type[CompletionBody | ChatBody]) -> CompletionBody | ChatBody:
    raw = bytearray()
    async for part in http.stream():
        raw += part
        if len(raw) > MAX_HTTP_BODY_BYTES:
            raise HTTPException(413, f"The request is over {MAX_HTTP_BODY_BYTES} bytes.")
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        raise refusal(error) from None


async def _answer(backend: Backend, http: fastapi.Request, kind: type[CompletionBody | ChatBody]) -> Response:
    body = await _read(http, kind)
    answers = backend.answer(body.request())
    started = await _unless_gone(http, anext(answers))
    assert isinstance(started, Started)
    reply = Reply(body, started, backend.model_name)
    if body.stream:
        return StreamingResponse(
            _events(answers, reply, body.stream_options.include_usage), media_type="text/event-stream"
        )

    async def collect() -> None:
        async with aclosing(answers):
            async for token in answers:
                assert isinstance(token, Token)
                reply.add(token)

    await _unless_gone(http, collect())
    return JSONResponse(reply.whole())


async def _unless_gone(http: fastapi.Request, work: Awaitable[T]) -> T:
    """A client that hangs up takes its request with it. Its body has been read, so nothing else can come."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Closed("The client has gone.")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _events(answers: Answers, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(payload: object) -> str:
        return f"data: {json.dumps(payload)}\n\n"

    try:
        async with aclosing(answers):
            async for token in answers:
                if isinstance(token, Started):
                    reply.carry_on(token)
                    continue
                reply.add(token)
                yield event(reply.chunk(token))
        if with_usage:
            yield event(reply.usage_chunk())
    except PulseError as error:
        yield event(replies.error(str(error), _status(error)))
    yield "data: [DONE]\n\n"
