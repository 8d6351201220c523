"""The OpenAI-compatible HTTP API, in front of anything that generates."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import Closed, EngineError, InputError, PulseError, WaitTimeout
from pulse_p2p.limits import MAX_TOKENIZED
from pulse_p2p.records.layout import DTYPES
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.api import prime_rl, replies
from pulse_p2p.rollouts.api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerateBody,
    TokenizeChat,
    TokenizeText,
)
from pulse_p2p.rollouts.api.reading import parse, read
from pulse_p2p.rollouts.api.replies import ChatReply, GenerateReply, Reply
from pulse_p2p.rollouts.request import Request, Started, Token
from pulse_p2p.rollouts.text.language import Language

T = TypeVar("T")

Answers = AsyncGenerator[Started | Token, None]

_FIRST_VERSION_SECONDS, _PAUSE_SECONDS = 60, 600
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?")


class _MaybeChat(BaseModel):
    messages: object = None


class Backend(Protocol):
    @property
    def model_name(self) -> str: ...

    @property
    def version(self) -> int: ...

    @property
    def info(self) -> VersionInfo | None:
        """A version with the config and tokenizer that requests get now."""

    def obstacle(self) -> str | None:
        """Why it cannot generate now, if it cannot. These words need no key, so they hold nothing private."""

    def answer(self, request: Request) -> Answers:
        """Closing the generator abandons the request."""


def make_app(
    backend: Backend, api_key: str | None, controls: prime_rl.Controls | None = None
) -> fastapi.FastAPI:
    """Only a trainer has `controls`."""

    async def authorise(http: fastapi.Request) -> None:
        if not api_key:
            _refuse_web_pages(http)
        given = http.headers.get("authorization", "").encode("latin-1")
        is_open = not api_key or http.scope["path"] == "/health"
        if not is_open and not hmac.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(authorise)])
    app.add_exception_handler(HTTPException, _failure)
    app.add_exception_handler(PulseError, _failure)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))
    _add_model_routes(app, backend, controls)
    _add_text_routes(app, backend)
    _add_generating_routes(app, backend, controls)
    if controls:
        prime_rl.add_routes(app, controls, lambda: _context(backend))
    return app


def _refuse_web_pages(http: fastapi.Request) -> None:
    """Without a key the API is on loopback, which any page in the user's browser can send to."""
    host = http.headers.get("host", "localhost").lower()
    if not _LOOPBACK.fullmatch(host):  # a site can point its own name at 127.0.0.1
        raise HTTPException(
            421, "Call this API at localhost or 127.0.0.1. For any other name, add --api-key."
        )
    is_own = http.headers.get("origin", f"http://{host}") == f"http://{host}"
    if not is_own or http.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise HTTPException(403, "This API takes no calls from web pages, unless it has an --api-key.")


def _context(backend: Backend) -> int | None:
    with suppress(EngineError):  # it has no config
        return ModelConfig.of(info).context if (info := backend.info) else None
    return None


def _add_model_routes(app: fastapi.FastAPI, backend: Backend, controls: prime_rl.Controls | None) -> None:
    """Those that are not coroutines run on a thread, since reading a config can take seconds."""

    def described() -> dict[str, object]:
        model = {"id": backend.model_name, "object": "model", "created": 0, "owned_by": "pulse-p2p"}
        version = backend.version if backend.info else 0
        return model | {"policy_version": version, "max_model_len": _context(backend)}

    @app.get("/health")
    def health() -> Response:
        if obstacle := backend.obstacle():
            raise HTTPException(503, obstacle)
        return Response()

    @app.get("/v1/models")
    def models() -> Response:
        model, names = described(), dict.fromkeys([backend.model_name, *(controls.names if controls else ())])
        return JSONResponse({"object": "list", "data": [model | {"id": name} for name in names]})

    @app.get("/v1/models/{name:path}")
    def model() -> Response:
        return JSONResponse(described())

    @app.get("/server_info")
    def server_info() -> Response:
        """What trainers look up in vLLM's."""
        code = main_dtype(info.served) if (info := backend.info) else None
        model = {"model": backend.model_name, "max_model_len": described()["max_model_len"]}
        model |= {"dtype": code and f"torch.{DTYPES[code][1]}", "logprobs_mode": "raw_logprobs"}
        return JSONResponse({"vllm_config": {"model_config": model, "lora_config": None}})


def _add_text_routes(app: fastapi.FastAPI, backend: Backend) -> None:
    async def language() -> Language:
        deadline = time.monotonic() + _FIRST_VERSION_SECONDS
        while (info := backend.info) is None:
            if time.monotonic() > deadline:
                raise WaitTimeout("This node has no version yet, and so no tokenizer.")
            await asyncio.sleep(0.1)
        if (found := await asyncio.to_thread(Language.of, info)).tokenizer is None:
            raise InputError("This swarm has no tokenizer.")
        return found

    @app.post("/tokenize")
    async def tokenize(http: fastapi.Request) -> Response:
        is_chat = parse(_MaybeChat, raw := await read(http)).messages is not None
        body = parse(TokenizeChat, raw) if is_chat else parse(TokenizeText, raw)
        prompt, words = body.chat() if isinstance(body, TokenizeChat) else body.prompt, await language()
        ids = await asyncio.to_thread(words.encode, prompt, body.add_special_tokens, MAX_TOKENIZED)
        if len(ids) > (most := max(MAX_TOKENIZED, words.context)):
            raise InputError(f"The prompt has {len(ids):,} tokens, and the limit is {most:,}.")
        pieces = words.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": words.context}
        return JSONResponse(counts | {"tokens": ids, "token_strs": pieces})

    @app.post("/detokenize")
    async def detokenize(http: fastapi.Request) -> Response:
        tokens, words = parse(DetokenizeBody, await read(http)).tokens, await language()
        if max(tokens, default=0) >= words.vocabulary:
            raise InputError(f"tokens: Each must be below {words.vocabulary}.")
        return JSONResponse({"prompt": await asyncio.to_thread(words.decode, tokens, special=True)})


def _add_generating_routes(
    app: fastapi.FastAPI, backend: Backend, controls: prime_rl.Controls | None
) -> None:
    resumed = asyncio.Event()
    resumed.set()

    async def answer(http: fastapi.Request, kind: type[Body], shape: type[Reply]) -> Response:
        body = parse(kind, await read(http))
        request = body.request(http.headers.get("x-session-id"))
        if controls and isinstance(body, GenerateBody):
            given = body.sampling_params.model_fields_set
            defaults: dict[str, Any] = {k: v for k, v in controls.defaults.items() if k not in given}
            request = replace(request, **defaults)
        try:
            if not resumed.is_set():
                await _unless_gone(http, asyncio.wait_for(resumed.wait(), _PAUSE_SECONDS))
        except TimeoutError:
            raise WaitTimeout(f"The API has been paused for {_PAUSE_SECONDS} s. POST to /resume.") from None
        return await _answer(backend, http, body, request, shape)

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await answer(http, CompletionBody, Reply)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: fastapi.Request) -> Response:
        return await answer(http, ChatBody, ChatReply)

    @app.post("/inference/v1/generate")
    async def generate(http: fastapi.Request) -> Response:
        return await answer(http, GenerateBody, GenerateReply)

    @app.post("/pause")
    async def pause() -> Response:
        resumed.clear()
        return JSONResponse({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        resumed.set()
        return JSONResponse({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return JSONResponse({"is_paused": not resumed.is_set()})


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, InputError) else 503 if isinstance(error, WaitTimeout | Closed) else 500


def _failure(_: fastapi.Request, error: Exception) -> Response:
    message = error.detail if isinstance(error, HTTPException) else str(error)
    return JSONResponse(replies.error(message, _status(error)), _status(error))


async def _answer(
    backend: Backend, http: fastapi.Request, body: Body, request: Request, shape: type[Reply]
) -> Response:
    answers = backend.answer(request)
    started = await _unless_gone(http, anext(answers))
    assert isinstance(started, Started)
    reply = shape(body, request, started, backend.model_name)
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
            for chunk in reply.opening():
                yield event(chunk)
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
