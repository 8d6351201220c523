"""The real `vllm serve` still gives the recorded replies. With RECORD=1, they are written anew."""

import json
import os
import shlex
import socket
from contextlib import suppress

import httpx2
import pytest

from pulse_p2p.engines.servers.process import Process
from pulse_p2p.engines.servers.vllm import Vllm
from tests.clients import dialect
from tests.support.engines import real_engine
from tests.support.nodes import LONG, eventually

pytestmark = pytest.mark.slow

PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


@pytest.mark.parametrize("model", dialect.REQUESTS)
def test_vllm_replies_as_recorded(request, tmp_path, model):
    real, folder = real_engine(request.config), dialect.save(model, tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    command = [str(real.python / "bin" / "python"), "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "m", "--dtype", "float32"]
    command += ["--enable-scale-out", *shlex.split(real.arguments), *PARSERS * (model == "agent")]
    quiet = Vllm.environment | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo"}
    server = Process(command, lambda _: os.environ | quiet, tmp_path / "log")

    def is_up():
        assert server.is_running, server.last_words()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/health", trust_env=False).is_success

    try:
        eventually(is_up, 10 * LONG)
        replies = {name: dialect.ask(url, *asked) for name, asked in dialect.REQUESTS[model].items()}
    finally:
        server.stop()
    if os.environ.get("RECORD"):
        lines = (
            f"{json.dumps(n)}: {json.dumps(reply)}" for n, reply in (dialect.recorded() | replies).items()
        )
        dialect.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, reply in replies.items():
        dialect.assert_agree(dialect.recorded()[name], reply, name)
