"""A process for HTTP, with vLLM's modules mocked."""

import asyncio
import runpy
import sys
from unittest.mock import AsyncMock, Mock

import pytest

from pulse_p2p.cli import output
from pulse_p2p.in_vllm import settings
from tests.support.nodes import LONG


def test_a_start_ends_if_the_engine_dies_before_it_has_a_version(monkeypatch):
    for name in ("", ".lora.request", ".transformers_utils.repo_utils", ".v1.engine.exceptions"):
        monkeypatch.setitem(sys.modules, f"vllm{name}", Mock(LoRARequest=object))
    monkeypatch.setattr(settings, "check_server", Mock())
    monkeypatch.setattr(output, "start_logging", Mock())
    frontend = runpy.run_module("pulse_p2p.in_vllm.frontend")["Frontend"]
    client = Mock(errored=True, collective_rpc=AsyncMock(side_effect=RuntimeError("the engine is dead")))
    client.vllm_config.parallel_config._api_process_rank = 1

    async def start():
        await asyncio.wait_for(frontend(client).start(), LONG)

    with pytest.raises(RuntimeError, match="dead"):
        asyncio.run(start())
