"""The plug-in's parts that need no vLLM. `check_stock.py` runs the whole on the real one."""

import json
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from pulse_p2p import EngineError, InputError
from pulse_p2p.engines.servers import hosted, probe
from pulse_p2p.engines.servers.vllm_ranks import lora_rank
from pulse_p2p.errors import Unservable
from pulse_p2p.in_vllm import settings
from pulse_p2p.in_vllm.following import Following
from pulse_p2p.in_vllm.replies import Labelling, noting
from pulse_p2p.records.files import pack_files
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.layout import Layout
from pulse_p2p.swarm.commands import Void
from tests.support.engines import adapted, adapter_step, step
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, LOOPBACK, eventually


class Client(hosted.Client):
    """Notes what vLLM would be told. Each word in `faults` makes one call fail."""

    def __init__(self):
        self.told, self.faults, self.ranks = [], [], 1
        self.queue = Future()
        self.queue.set_result(0.0)

    def time_queue(self, info):
        return self.queue

    def _note(self, word):
        self.told.append(word)
        if word in self.faults:
            self.faults.remove(word)
            raise EngineError("out of memory")

    def pause(self):
        self._note("refuse")

    def hold(self):
        self._note("hold")

    def resume(self):
        self._note("resume")

    def label(self, version):
        self._note(version)

    def _reported(self, method, *_, **__):
        self._note(method.removeprefix("pulse_"))
        return [[]]


class Server:
    def __init__(self, nodes, publisher, trainer):
        self.client, self.publisher = Client(), publisher
        self.engine = hosted.HostedEngine(self.client, trainer.config.to_dict(), 32)
        self.following = Following(settings.read(), self.engine)
        nodes.callback(self.following.close)

    def told(self, trainer, last="resume"):
        """What publishing this leads to."""
        self.client.told.clear()
        self.publisher.publish(trainer).result(LONG)
        eventually(lambda: self.client.told[-1:] == [last])
        return self.client.told


@pytest.fixture
def serve(nodes, monkeypatch):
    publisher = nodes.publisher(files=tiny_tokenizer(), merge=False)
    monkeypatch.setattr(probe, "examine", lambda *_: None)
    monkeypatch.setenv("PULSE_INVITE", publisher.invite)
    monkeypatch.setenv("PULSE_LISTEN", LOOPBACK)
    monkeypatch.setenv("XDG_DATA_HOME", str(nodes.folder / "data"))

    def start(trainer):
        publisher.publish(trainer).result(LONG)
        (server := Server(nodes, publisher, trainer)).following.started.result(LONG)
        return server

    return start


def test_it_never_resumes_on_weights_that_are_not_a_whole_version(serve, monkeypatch):
    server = serve(trainer := tiny_model().bfloat16())
    assert server.told(step(trainer, 0)) == ["hold", "update", 2, "resume"]
    server.client.faults = ["update"]
    assert server.told(step(trainer, 1)) == ["hold", "update", "hold", "reload", 3, "resume"]
    server.client.faults = ["update", "reload"]
    assert server.told(step(trainer, 2), "none") == ["hold", "update", "hold", "reload", "refuse", "none"]
    assert server.told(step(trainer, 3)) == ["hold", "reload", 5, "resume"]

    # A reload that never begins leaves version 5, to which the changes after version 6 must not be added.
    with monkeypatch.context() as full:
        full.setattr(server.client.workspace, "write_model", failing := Mock(side_effect=EngineError("full")))
        trainer.model.norm.weight.data[0] = torch.nan
        server.publisher.publish(trainer).result(LONG)
        eventually(lambda: failing.called)
    assert server.told(step(trainer, 4)) == ["hold", "reload", 7, "resume"]


def test_a_version_that_the_owner_takes_back_is_served_no_more(serve, monkeypatch):
    followers, join = [], Following._join
    monkeypatch.setattr(Following, "_join", lambda own: followers.append(join(own)) or followers[0])
    (server := serve(tiny_model().bfloat16())).client.told.clear()
    followers[0].writer.run(Void())
    eventually(lambda: server.client.told[:2] == ["refuse", "none"])


def test_an_adapter_is_loaded_apart_from_the_model_and_changes_in_memory(serve, nodes):
    server = serve(trainer := adapted(tiny_model().bfloat16()))
    assert server.told(adapter_step(trainer, 1)) == ["hold", "adapt", 2, "resume"]
    assert server.told(step(trainer, 2)) == ["hold", "update", "adapt", 3, "resume"]
    trainer.save_pretrained(nodes.folder / "saved")
    saved = load_file(nodes.folder / "saved" / "adapter_model.safetensors")
    shown = load_file(server.client.workspace.adapter_folder / "adapter_model.safetensors")
    assert shown.keys() == saved.keys()
    assert all(torch.equal(shown[name], saved[name].to(shown[name].dtype)) for name in saved)


def test_servers_on_one_machine_take_a_home_each_and_begin_with_the_newest_version(serve, nodes):
    first, second = serve(trainer := tiny_model().bfloat16()), serve(trainer)
    homes = [server.client.workspace.path.parent for server in (first, second)]
    assert str(homes[1]) == f"{homes[0]}-2"
    first.following.close(), second.following.close()
    again = serve(step(trainer, 0))
    assert again.client.workspace.path.parent == homes[0]
    assert [word for word in again.client.told if isinstance(word, int)] == [3]


def test_reading_again_after_updates_takes_a_quarter_of_the_time_at_most(monkeypatch):
    engine, now = hosted.HostedEngine(client := Client(), {}, 0), [0.0]
    monkeypatch.setattr(hosted, "time", SimpleNamespace(monotonic=lambda: now[0]))
    engine._probed, client.queue = Mock(), Future()

    def rests(seconds):
        now[0] = seconds
        return engine.is_resting

    with engine._held(1):
        assert not engine.is_resting
    assert rests(119) and not rests(121)
    client.queue.set_result(10.0)
    assert rests(39) and not rests(41)


def version_of(trainer, adapter=None):
    files = {"config.json": trainer.config.to_json_string().encode()}
    files |= {} if adapter is None else {"adapter_config.json": json.dumps(adapter).encode()}
    return SimpleNamespace(files=lambda: files, files_blob=pack_files(files), served=Layout.of([], {}))


def test_a_server_that_would_compute_other_numbers_from_the_weights_is_refused():
    own = (trainer := tiny_model()).config.to_dict()
    harmless = {"use_cache": False, "dtype": "float16", "pad_token_id": 3, "a_trainers_note": 1}
    hosted.HostedEngine(None, own | harmless, 0).admit(version_of(trainer))
    for other in (
        {"rope_parameters": {"rope_theta": 5.0}},
        {"quantization_config": {}},
        {"model_type": "gemma"},
    ):
        with pytest.raises(Unservable, match=f"its {min(other)} is"):
            hosted.HostedEngine(None, own | other, 0).admit(version_of(trainer))
    lora = {"peft_type": "LORA", "r": 8, "rank_pattern": {"q_proj": 20}}
    with pytest.raises(Unservable, match="--enable-lora --max-lora-rank 32"):
        hosted.HostedEngine(None, own, 16).admit(version_of(trainer, lora))
    for wrong in (lora | {"use_dora": True}, lora | {"r": "8"}, lora | {"r": 513}, {}, []):
        with pytest.raises(Unservable):
            lora_rank(version_of(trainer, wrong))


def test_a_server_whose_ranks_or_caches_are_out_of_reach_is_refused():
    def server(nnodes=1, replicas=2, connector=None):
        ranks = SimpleNamespace(nnodes=nnodes, data_parallel_size_local=2, data_parallel_size=replicas)
        config = SimpleNamespace(parallel_config=ranks, kv_transfer_config=connector, ec_transfer_config=None)
        return SimpleNamespace(model_config=SimpleNamespace(runner_type="generate"), vllm_config=config)

    settings.check_server(server())
    for wrong in (None, server(nnodes=2), server(replicas=4), server(connector=object())):
        with pytest.raises(InputError):
            settings.check_server(wrong)


def test_options_are_the_variables_of_pulse_join(nodes, monkeypatch):
    monkeypatch.delenv("PULSE_INVITE", raising=False)
    with pytest.raises(InputError, match="Set PULSE_INVITE"):
        settings.read()
    (config := nodes.folder / "pulse.toml").write_text('max-upload = "20Mbit"\nengine = "vllm"')
    given = {"INVITE": Invite(bytes(32), bytes(16), ()).encode(), "CONFIG": config, "VERIFY": 1, "METRICS": 9}
    for name, value in given.items():
        monkeypatch.setenv(f"PULSE_{name}", str(value))
    found = settings.read()
    assert (found.options.max_upload, found.options.verify, found.http.metrics) == ("20Mbit", True, "9")
    for name in ("PULSE_MAX_DISK", "PULSE_UPNP"):
        monkeypatch.setenv(name, "plenty")
        with pytest.raises(SystemExit, match=f": {name}"), settings.exiting():
            settings.read()


def test_replies_name_the_versions_that_drew_them_and_nothing_else_changes():
    text = {"text": 'x\ndata: {"a'}

    async def drawn():
        for labels in ([], ["10", "9"]):
            spans = [SimpleNamespace(version=label) for label in labels]
            yield SimpleNamespace(outputs=[SimpleNamespace(weight_versions=spans or None)])

    async def whole(request):
        if request.url.query:
            assert len([output async for output in noting(drawn())]) == 2
        return JSONResponse(text)

    async def events():
        async for _ in noting(drawn()):
            yield f"event: e\ndata: {json.dumps(text)}\n\n"
        yield "data: [DONE]\n\n"

    routes = [
        Route("/", whole),
        Route("/s", lambda _: StreamingResponse(events(), 200, None, "text/event-stream")),
    ]
    client, labelled = TestClient(Labelling(Starlette(routes=routes))), {"policy_version": 9, **text}
    labelled["policy_versions"] = [9, 10]
    reply = client.get("/?draw")
    assert (reply.json(), int(reply.headers["content-length"])) == (labelled, len(reply.content))
    assert client.get("/").json() == text
    *data, done = (line[6:] for line in client.get("/s").text.splitlines() if line.startswith("data: "))
    assert ([*map(json.loads, data)], done) == ([text, labelled], "[DONE]")
