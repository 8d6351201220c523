"""A multi-turn tool environment of verifiers, on `pulse publish --api`. For scripts/check-clients.sh."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import ROOT
from tests.support.agent import agent_folder
from tests.support.nodes import LONG, Nodes

pytestmark = pytest.mark.slow

BIN = ROOT / "build" / "clients" / "verifiers" / "bin"
# One forwards chats. The other is for training: it renders them itself, and sends token ids.
CLIENTS = {"eval": [], "train": ["--client.renderer.name", "qwen3"]}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("verifiers")) as nodes:
        model = shutil.copytree(agent_folder(), nodes.folder / "model")
        ready = nodes.process("trainer", "publish", model, "--api", 0, "--api-key", "key").wait("ready")
        nodes.process("a", "serve", ready["invite"], "--device", "cpu").wait("serving")
        yield ready["api"]


@pytest.mark.parametrize("client", CLIENTS)
def test_every_episode_calls_the_tool_and_answers(api, tmp_path, client):
    command = [BIN / "vf-eval", "colours", "-m", agent_folder(), "-r", "2", "-o", tmp_path, "--no-rich"]
    command += [
        "--no-push",
        "--env.agent.runtime.type",
        "subprocess",
    ]  # by default, both use its makers' cloud
    command += [
        "--env.agent.harness.id",
        "null",
        "--sampling.temperature",
        "0",
        "--sampling.max-tokens",
        "40",
    ]
    command += ["--client.type", client, "--client.base-url", f"{api}/v1", "--client.api-key-var", "KEY"]
    paths = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parent)}
    environment = os.environ | paths | {"KEY": "key", "DO_NOT_TRACK": "1"}
    subprocess.run([*command, *CLIENTS[client]], env=environment, cwd=tmp_path, timeout=5 * LONG, check=True)
    (results,) = tmp_path.rglob("traces.jsonl")
    traces = [trace for line in results.read_text().splitlines() for trace in json.loads(line)["traces"]]
    assert [trace["rewards"]["used_the_tool"]["score"] for trace in traces] == [1.0] * 4
