"""One of vLLM's processes for HTTP. The first runs the node, and all of them label their replies."""

import asyncio
import atexit
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Any

import vllm
from vllm.lora.request import LoRARequest
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.engine.exceptions import EngineDeadError

from pulse_p2p.cli.output import start_logging
from pulse_p2p.engines.servers.hosted import Client, HostedEngine
from pulse_p2p.engines.servers.vllm import Vllm
from pulse_p2p.engines.servers.vllm_ranks import ADAPTER_NAME
from pulse_p2p.errors import Closed, PulseError
from pulse_p2p.in_vllm import settings
from pulse_p2p.in_vllm.following import Following
from pulse_p2p.in_vllm.replies import noting

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


class Frontend:
    def __init__(self, client: Any) -> None:
        settings.check_server(client)
        self._client, self._loop, self._has_version = client, asyncio.get_running_loop(), False
        self._is_up = asyncio.Event()
        self._own = Client(client, self._loop)
        self._tasks: list[asyncio.Task[None]] = []
        self._following: Following | None = None

    async def start(self) -> None:
        start_logging()
        try:
            if self._client.vllm_config.parallel_config._api_process_rank == 0:
                self._following = Following(settings.read(), self._engine())
                await asyncio.wrap_future(self._following.started)
                self._tasks.append(asyncio.create_task(self._exit_with(self._following)))
            self._tasks.append(asyncio.create_task(self._watch()))
            await self._is_up.wait()
            path, *_ = await self._client.collective_rpc("pulse_adapter")
        except BaseException:
            await self.stop()
            raise
        self._wrap(path and LoRARequest(ADAPTER_NAME, Client.adapter_id, path))

    async def stop(self) -> None:
        self._own.is_interrupted = True
        for task in self._tasks:
            task.cancel()
        if self._following:
            await asyncio.to_thread(self._following.close)

    def _engine(self) -> HostedEngine:
        if vllm.__version__ != Vllm.release:
            log.warning("This is vLLM %s; pulse-p2p was written for %s.", vllm.__version__, Vllm.release)
        model, lora = self._client.model_config, self._client.vllm_config.lora_config
        config = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
        return HostedEngine(self._own, config or {}, lora.max_lora_rank if lora else 0)

    def _wrap(self, adapter: LoRARequest | None) -> None:
        """Every API of vLLM's comes down to these two methods."""
        generate, check_health = self._client.generate, self._client.check_health

        def generating(*arguments: Any, lora_request: Any = None, **options: Any) -> Any:
            outputs = generate(*arguments, lora_request=lora_request or adapter, **options)
            # The user's own adapter takes the place of the swarm's, and what it draws is of no version.
            return outputs if lora_request and adapter else noting(outputs)

        async def checking() -> None:
            await check_health()
            if not self._has_version:
                raise EngineDeadError  # the one error for which /health answers 503

        self._client.generate, self._client.check_health = generating, checking

    async def _watch(self) -> None:
        """Through the engine's label, which every process can read."""
        while not self._client.errored:
            with suppress(Exception):  # replicas may be caught between two labels
                self._has_version = (await self._client.get_weight_version()).isdigit()
            if self._has_version:
                self._is_up.set()
            await asyncio.sleep(_LOOK_SECONDS)
        self._is_up.set()  # or `start` would wait for ever, and its next call raises

    async def _exit_with(self, following: Following) -> None:
        """A server whose node has stopped would fall behind unseen, so it ends, and is restarted."""
        try:
            await asyncio.wrap_future(following.ended)
        except Closed:
            pass  # vLLM is ending by itself
        except PulseError as error:
            log.error("%s vLLM will exit.", error)
            atexit.register(_fail, settings.last_words(error))
            signal.raise_signal(signal.SIGTERM)


def _fail(words: str) -> None:
    """After an orderly shutdown, whose status would be 0."""
    print(words, file=sys.stderr, flush=True)
    os._exit(1)
