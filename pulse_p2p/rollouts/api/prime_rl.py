"""The routes by which prime-rl's orchestrator drives an engine. Only a trainer's API has them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, Protocol

import fastapi
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from pulse_p2p.errors import IncompleteCheckpoint, InputError, MissingCheckpoint
from pulse_p2p.limits import MAX_PATH_CHARS
from pulse_p2p.rollouts.api.fields import Fields
from pulse_p2p.rollouts.api.reading import parse, read

_Name = Annotated[str, Field(min_length=1, max_length=MAX_PATH_CHARS, pattern=r"^[^\x00]*$")]
_QUEUED_AHEAD = 1.25  # of the swarm's places, which the trainer fills so that no round trip is lost


class Folder(Protocol):
    @property
    def is_of_prime_rl(self) -> bool: ...

    def ask(self, path: str) -> Future[int]:
        """For the version that a checkpoint in it becomes."""


@dataclass
class Controls:
    load: Callable[[], tuple[int, int]]  # the API's open requests, and the volunteers' places
    model: str | None  # by which the user named the config and tokenizer
    adapter: str | None = None
    folder: Folder | None = None

    @property
    def names(self) -> list[str]:
        """That clients may look the model up by."""
        return [name for name in (self.model, self.adapter) if name]

    @property
    def defaults(self) -> dict[str, bool]:
        """For token ids: what prime-rl sets its own engines to, and so leaves out of its requests."""
        is_meant = self.folder and self.folder.is_of_prime_rl
        return {"scale_logprobs": True, "span_versions": True} if is_meant else {}


class _Weights(Fields):
    weight_dir: _Name


class _Unloading(Fields):
    lora_name: _Name


class _Adapter(_Unloading):
    harmless = frozenset({"load_inplace"})

    lora_path: _Name


def add_routes(app: fastapi.FastAPI, controls: Controls, context: Callable[[], int | None]) -> None:
    async def publish(path: str) -> Response:
        if controls.folder is None:
            raise InputError("This trainer follows no folder. Start it as `pulse publish FOLDER --api PORT`.")
        try:
            version = await asyncio.wrap_future(controls.folder.ask(path))
        except (MissingCheckpoint, IncompleteCheckpoint) as error:  # it tries again, as a shared disk may lag
            raise HTTPException(404 if isinstance(error, MissingCheckpoint) else 503, str(error)) from None
        return JSONResponse({"status": "ok", "policy_version": version})

    @app.post("/update_weights")
    async def update_weights(http: fastapi.Request) -> Response:
        return await publish(parse(_Weights, await read(http)).weight_dir)

    @app.post("/load_lora_adapter")
    async def load_lora_adapter(http: fastapi.Request) -> Response:
        reply = await publish((body := parse(_Adapter, await read(http))).lora_path)
        controls.adapter = body.lora_name
        return reply

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(http: fastapi.Request) -> Response:
        """A swarm serves one model, so the adapter stays in it until the next version."""
        if parse(_Unloading, await read(http)).lora_name == controls.adapter:
            controls.adapter = None
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        """Under vLLM's names. By these it sizes its load, and without them it sends one request at a time."""
        requests, places = controls.load()
        running = min(requests, int(_QUEUED_AHEAD * places))
        gauges = [("num_requests_running", "", running), ("num_requests_waiting", "", requests - running)]
        gauges += [("cache_config_info", f'{{kv_cache_size_tokens="{places * (context() or 0)}"}}', 1)]
        lines = (f"# TYPE vllm:{name} gauge\nvllm:{name}{labels} {value}\n" for name, labels, value in gauges)
        return PlainTextResponse("".join(lines))
