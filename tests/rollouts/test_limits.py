"""Past a limit, a request is refused by that limit's name, and the node goes on."""

import socket
from contextlib import ExitStack

import httpx2
import pytest
import torch

import pulse_p2p
from pulse_p2p.net.http import HttpServer
from pulse_p2p.records.address import Endpoint
from pulse_p2p.rollouts.api.routes import make_app
from pulse_p2p.rollouts.text.language import Language
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, Nodes, eventually, serving

pytestmark = pytest.mark.slow

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("limits")) as nodes:
        (tokenizer := tiny_tokenizer()).chat_template = ENDLESS
        publisher = nodes.publisher(files=tokenizer, dtype=torch.bfloat16, api=0)
        publisher.publish(tiny_model()).result(LONG)
        serving(publisher, node := nodes.volunteer(publisher.invite, "a"))
        yield publisher, node, str(nodes.client(node.volunteer, None).base_url).removesuffix("/v1/")


@pytest.fixture(params=["trainer", "volunteer"])
def url(swarm, request):
    return swarm[0].api if request.param == "trainer" else swarm[2]


def post(url, path="/v1/completions", **body):
    reply = httpx2.post(url + path, json=body, trust_env=False, verify=False, timeout=LONG)
    return reply.status_code, reply.json().get("error", {}).get("message")


def begin(url, length=100):
    client = socket.create_connection(("127.0.0.1", httpx2.URL(url).port))
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n{" % length
    )
    return client


def test_bodies_that_are_large_within_the_cap(url, monkeypatch):
    tokens, lengths = Language._tokens, []
    monkeypatch.setattr(Language, "_tokens", lambda *given: lengths.append(len(given[1])) or tokens(*given))
    for body, words in [
        ({"prompt": [0.5] * 100_000}, "prompt[0]"),
        ({"prompt": "ab " * 1_000_000}, "over 128 tokens"),
        ({"prompt": [[5]] * 600_000}, "524,288 lists"),
        ({"prompt": [[5]] * 1000}, "128 choices"),
        ({"prompt": '[{\\"' * 600_000}, "over 128 tokens"),
        ({"prompt": "a", "stop": ["b"] * 10_000}, "at most 16"),
        ({"prompt": "a", "logit_bias": {f"x{n}": 1 for n in range(10_000)}}, "1024 entries"),
        ({f"x{n}": 1 for n in range(10_000)}, "256 fields"),
    ]:
        status, message = post(url, **body)
        assert status == 400 and words in message, message
    assert sum(lengths) < 150_000


def test_a_template_that_runs_on_is_ended(url, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.text.sandbox.TEMPLATE_SECONDS", 0.1)
    status, message = post(url, "/v1/chat/completions", messages=[{"role": "user", "content": "a"}])
    assert status == 400 and "ran past the limit of 0.1 s" in message
    assert post(url, prompt="a", max_tokens=1) == (200, None)


def test_a_web_page_cannot_call_an_api_that_has_no_key(url):
    for headers, status in [
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "site.example"}, 421),
        ({"Host": "127.0.0.1.site.example:80"}, 421),
    ]:
        assert (
            httpx2.post(url + "/pause", headers=headers, trust_env=False, timeout=LONG).status_code == status
        )
    reply = httpx2.get(url + "/is_paused", headers={"Host": "localhost:9"}, trust_env=False, timeout=LONG)
    assert reply.json() == {"is_paused": False}


def test_too_many_prompts_or_tensors_are_counted_before_they_are_looked_at(swarm):
    with pytest.raises(pulse_p2p.InputError, match="100,000 rollouts at most"):
        swarm[0].submit([None] * 200_000)
    with pytest.raises(pulse_p2p.InputError, match="300,000 tensors, and the limit"):
        swarm[0].publish(dict.fromkeys(range(300_000)))


def test_a_billion_rollouts_are_refused_at_the_call(swarm):
    with pytest.raises(pulse_p2p.InputError, match="100,000 rollouts at most"):
        swarm[0].submit("hi", n=10**9, timeout=3)


@pytest.mark.parametrize(("clients", "length", "words"), [(40, 100, "40 clients"), (32, 8 << 20, "256 MiB")])
def test_clients_beyond_a_limit_get_503_and_may_hang_up_in_mid_body(swarm, caplog, clients, length, words):
    with HttpServer(Endpoint("127.0.0.1", 0), 40) as server:
        server.serve(make_app(swarm[1].volunteer, None))
        with ExitStack() as stack:
            for _ in range(clients):
                stack.enter_context(begin(server.url, length))
            eventually(lambda: server._held == clients * length)
            status, message = post(server.url, prompt="a")
            assert status == 503 and words in message
        eventually(lambda: not server._held)
        assert post(server.url, prompt="a", max_tokens=1) == (200, None)
    assert "Traceback" not in caplog.text
