"""The real `vllm serve` with our plug-in. `scripts/check-engines.sh vllm-stock` runs it."""

import copy
import json
import os
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil
import pytest
import torch

from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support.engines import NOISE, PROMPT, adapted, adapter_step, model, real_engine, step
from tests.support.mirrors import web_server
from tests.support.models import logprobs_of, tiny_tokenizer
from tests.support.nodes import LONG, LOOPBACK, Nodes, eventually

pytestmark = pytest.mark.slow

LONG_PROMPT = list(range(40, 240))  # it fills a block of the prefix cache, which on a CPU has 128 tokens
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PULSE_LISTEN": LOOPBACK}


def long_model():
    trainer = model()
    trainer.config.max_position_embeddings = 512
    return trainer


def assert_gone(processes):
    _, left = psutil.wait_procs(processes, 10)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


class Stock:
    """A trainer, and a server that starts on other weights than any of the trainer's."""

    def __init__(self, nodes, real, trainer, arguments="", *, publishing=None, earlier=(), **variables):
        self.folder, self.models = nodes.folder, {}
        self.publisher = nodes.publisher(files=tiny_tokenizer(), merge=False, **publishing or {})
        for each in (*earlier, trainer):
            self.send(each)
        step(long_model(), 99).save_pretrained(self.folder / "model")
        tiny_tokenizer().save_pretrained(self.folder / "model")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        variables = {
            "VLLM_PLUGINS": "pulse_p2p,pulse_cpu",
            "PULSE_INVITE": self.publisher.invite,
            "PULSE_JSON": "1",
            "VLLM_CPU_SIM_MULTI_NUMA": "0",  # with any value, replicas may share a NUMA node
            "XDG_DATA_HOME": str(self.folder / "data"),
            "PYTHONPATH": str(Path(__file__).parents[1] / "support" / "standins" / "beside"),
            "FAULT": str(self.folder / "fault"),
        } | variables
        command = [real.python / "bin" / "vllm", "serve", self.folder / "model", "--served-model-name", "m"]
        command += shlex.split(f"--host 127.0.0.1 --port {port} --api-key key {real.arguments} {arguments}")
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | QUIET | ON_LOOPBACK | variables,
                stdout=log,
                stderr=log,
            )
        nodes.callback(self.kill)
        self.http = nodes.enter_context(
            httpx2.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers={"Authorization": "Bearer key"},
                trust_env=False,
                timeout=LONG,
            )
        )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def kill(self):
        print(self.log[-8000:])
        if self.process.poll() is None:
            for each in [self.process, *psutil.Process(self.process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.wait()

    def send(self, trainer):
        self.trainer = trainer
        self.models[self.publisher.publish(trainer).result(LONG)] = copy.deepcopy(trainer).float()

    def publish(self, trainer):
        """Returns how the server took it."""
        self.send(trainer)
        return self.serving()

    def serving(self):
        def via():
            assert self.process.poll() is None
            events = map(json.loads, re.findall(r'\{"event": "serving".*\}', self.log))
            return next((e["via"] for e in events if e["version"] == self.publisher.version), None)

        found = eventually(via, 5 * LONG)
        eventually(lambda: self.health() == 200)
        return found

    def health(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/health").status_code

    def complete(self, prompt=LONG_PROMPT, **options):
        body = {"model": "m", "prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | {"return_token_ids": True} | options)

    def gap(self, choice, version, tokens=slice(None)):
        expected = logprobs_of(self.models[version], choice["prompt_token_ids"], choice["token_ids"])
        gaps = torch.tensor(expected) - torch.tensor(choice["logprobs"]["token_logprobs"])
        return gaps[tokens].abs().max().item()

    def assert_right(self, version=None):
        version, reply = version or self.publisher.version, self.complete().json()
        assert (reply["policy_version"], reply["policy_versions"]) == (version, [version])
        assert self.gap(reply["choices"][0], version) < NOISE
        return reply["choices"][0]

    def assert_right_across_updates(self, change):
        """Each token is what its version makes of the text before it, with no cache of an earlier one."""
        with ThreadPoolExecutor(3) as pool:
            pending = [
                pool.submit(self.complete, PROMPT, max_tokens=200, seed=seed, return_weight_versions=True)
                for seed in range(3)
            ]
            while not all(each.done() for each in pending):
                assert self.publish(change(self.trainer, len(self.models))) == "sparse"
        replies = [each.result().json() for each in pending]
        assert any(len(reply["policy_versions"]) > 1 for reply in replies)
        for reply in replies:
            spans = (choice := reply["choices"][0])["weight_versions"]
            assert len(choice["token_ids"]) == spans[-1]["end"] == 200
            assert [int(span["version"]) for span in spans] == reply["policy_versions"]
            for span in spans:
                assert self.gap(choice, int(span["version"]), slice(span["start"], span["end"])) < 2 * NOISE

    def last_words(self):
        assert self.process.wait(5 * LONG) == 1
        (words,) = re.findall("Error from pulse-p2p: (.*)", self.log)
        assert "Traceback" not in self.log
        return words


@pytest.fixture(scope="module")
def real(request):
    return real_engine(request.config)


@pytest.fixture(scope="class")
def stock(real, tmp_path_factory):
    arguments = "--worker-extension-cls faulty_worker.Extension --load-format dummy"
    with Nodes(tmp_path_factory.mktemp("stock")) as nodes:
        stock = Stock(nodes, real, long_model(), f"{arguments} --enable-prompt-tokens-details")
        eventually(lambda: stock.process.poll() is not None or stock.health(), 5 * LONG)
        stock.assert_right()  # its very first reply
        yield stock


class TestOneServer:
    def test_updates_are_sparse_and_leave_no_prefix_cache(self, stock):
        for seed in range(3):
            before = stock.assert_right()
            assert stock.complete().json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert stock.publish(step(stock.trainer, seed)) == "sparse"
            assert not (stock.complete().json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens")
            assert stock.gap(before, stock.publisher.version) > 2 * NOISE
        stock.assert_right()
        assert not list(stock.folder.glob("data/*/*/engine/model/*.safetensors"))

    def test_requests_run_on_through_updates(self, stock):
        stock.assert_right_across_updates(step)

    @pytest.mark.parametrize("stream", [False, True])
    def test_every_api_names_the_version(self, stock, stream):
        messages = [{"role": "user", "content": "hi"}]
        for route, body in {
            "/v1/completions": {"prompt": ["a", "b"], "n": 2, "max_tokens": 3},
            "/v1/chat/completions": {"messages": messages, "max_tokens": 3},
            "/v1/messages": {"messages": messages, "max_tokens": 3},
            "/v1/responses": {"input": "hi", "max_output_tokens": 3},
        }.items():
            reply = stock.http.post(route, json={"model": "m", "stream": stream} | body)
            last = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)[-1] if stream else reply.text
            assert json.loads(last)["policy_version"] == stock.publisher.version, route

    def test_the_development_routes_stay_off_and_the_invite_out_of_the_log(self, stock):
        for route in ("/pause", "/resume", "/collective_rpc", "/update_weights", "/update_weight_version"):
            assert stock.http.post(route, json={}).status_code == 404
        assert stock.publisher.invite not in stock.log

    def test_a_half_written_update_is_reloaded_before_any_token_is_drawn(self, stock):
        (stock.folder / "fault").write_text("once")
        with ThreadPoolExecutor(1) as pool:
            taken = pool.submit(stock.publish, step(stock.trainer, 50))
            while not taken.done():
                reply = stock.complete(max_tokens=1).json()
                eventually(lambda: reply["policy_version"] in stock.models)  # noqa: B023
                assert stock.gap(reply["choices"][0], reply["policy_version"]) < NOISE
        assert taken.result() == "reload"
        stock.assert_right()

    def test_with_no_whole_version_it_answers_503_until_it_has_one(self, stock):
        (stock.folder / "fault").write_text("always")
        stock.send(step(stock.trainer, 51))
        eventually(lambda: stock.health() == 503)
        assert stock.complete().status_code == 503
        (stock.folder / "fault").unlink()
        assert stock.publish(step(stock.trainer, 52)) == "reload"
        stock.assert_right()
        assert stock.publish(step(stock.trainer, 53)) == "sparse"
        stock.assert_right()

    def test_another_model_is_passed_over(self, stock):
        version, trainer = stock.publisher.version, stock.trainer
        stock.send(model(layers=3))
        eventually(lambda: "its num_hidden_layers is 2, and the swarm's 3" in stock.log)
        stock.assert_right(version)
        stock.publish(step(trainer, 54))
        stock.assert_right()

    def test_it_ends_with_its_node(self, stock):
        children = psutil.Process(stock.process.pid).children(recursive=True)
        assert any("p2pd" in child.name() for child in children)
        stock.process.terminate()
        assert stock.process.wait(LONG) == 0
        assert_gone(children)


def test_it_follows_a_mirror_alone_from_its_newest_version_and_through_a_rollback(nodes, real):
    port, _ = nodes.enter_context(web_server(bucket := nodes.folder / "bucket"))
    mirror = {"mirror": bucket.as_uri(), "mirror_only": True, "public_mirror": f"http://127.0.0.1:{port}"}
    *earlier, trainer = (step(long_model(), seed) for seed in range(4))
    stock = Stock(nodes, real, trainer, publishing=mirror, earlier=earlier, PULSE_MIRROR_ONLY="1")
    eventually(lambda: stock.process.poll() is not None or stock.health(), 5 * LONG)
    stock.assert_right(4)  # its very first reply
    children = psutil.Process(stock.process.pid).children(recursive=True)
    assert not any("p2pd" in child.name() for child in children)
    assert stock.publish(step(trainer, 5)) == "sparse"
    before = stock.assert_right()
    stock.models[parts_of(stock.publisher).roll_back(2).version] = stock.models[2]
    assert stock.serving() == "sparse"
    stock.assert_right(6)
    assert stock.gap(before, 6) > 2 * NOISE


def test_an_adapter_is_followed_through_a_mirror(nodes, real):
    url, arguments = (nodes.folder / "bucket").as_uri(), "--enable-lora --max-lora-rank 32"
    mirror, variables = {"mirror": url, "mirror_only": True}, {"PULSE_MIRROR": url, "PULSE_MIRROR_ONLY": "1"}
    stock = Stock(nodes, real, adapted(long_model()), arguments, publishing=mirror, **variables)
    stock.serving()
    before = stock.assert_right()
    assert stock.publish(adapter_step(stock.trainer, 1)) == "sparse"
    assert stock.gap(before, 2) > 2 * NOISE
    stock.assert_right(2)
    stock.models[parts_of(stock.publisher).roll_back(1).version] = stock.models[1]
    assert stock.serving() == "sparse"
    assert stock.assert_right(3)["token_ids"] == before["token_ids"]


@pytest.mark.parametrize(
    "arguments", ["", "--tensor-parallel-size 2 --api-server-count 2", "--data-parallel-size 2"]
)
def test_an_adapter_is_followed_under_the_models_own_name(nodes, real, arguments):
    stock = Stock(nodes, real, adapted(long_model()), f"--enable-lora --max-lora-rank 32 {arguments}")
    stock.serving()
    stock.http.headers["Connection"] = "close"  # so that each of its processes gets some requests
    for change in (adapter_step, adapter_step, step):  # the last changes the base too
        before, *_ = [stock.assert_right() for _ in range(3)]
        assert stock.publish(change(stock.trainer, stock.publisher.version)) == "sparse"
        assert stock.gap(before, stock.publisher.version) > 2 * NOISE
    stock.assert_right_across_updates(adapter_step)


def test_an_adapter_that_vllm_would_apply_in_part_is_refused(nodes, real):
    arguments = "--enable-lora --max-lora-rank 32 --lora-target-modules down_proj"
    assert "would leave out" in Stock(nodes, real, adapted(long_model()), arguments).last_words()


def test_a_node_that_stops_ends_the_server(nodes, real):
    stock = Stock(nodes, real, long_model(), "--middleware faulty_node.middleware")
    stock.serving()
    stock.assert_right()
    children = psutil.Process(stock.process.pid).children(recursive=True)
    (stock.folder / "fault").touch()
    assert "The disk has failed" in stock.last_words()
    assert_gone(children)


def test_a_bad_variable_stops_it_before_it_loads_a_model(nodes, real):
    stock = Stock(nodes, real, long_model(), PULSE_MAX_DISK="plenty")
    assert stock.last_words().startswith("PULSE_MAX_DISK")
