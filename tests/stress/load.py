"""Each size that users control, as usual and ten times that, under caps on memory, open files and time.

Each measurement has a process of its own. Its processor time and peak memory count from after its set-up.
"""

import asyncio
import json
import multiprocessing
import re
import resource
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import torch
from safetensors.torch import save_file

import pulse_p2p
from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.checkpoints.watcher import Watcher
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.text import size
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import Nodes, eventually
from tests.support.scene import Scene

MEMORY, OPEN_FILES, SECONDS, MOST_GROWTH = 3 << 30, 1024, 600, 12
LEAST = 0.05, 10**7  # seconds and bytes, below which a difference is noise
_FRESH = multiprocessing.get_context("spawn")


def _trainer(nodes, context=128):
    (model := tiny_model()).config.max_position_embeddings = context
    publisher = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16, api=0)
    publisher.publish(model).result()
    Language.of(parts_of(publisher).gateway.last())
    return publisher


def tensors(nodes, count, measured):
    """A publish, a join and a patch."""
    weights = {f"experts.{n}.weight": torch.randn(64).bfloat16() for n in range(count)}
    follower = nodes.follower((publisher := nodes.publisher()).invite, "a")
    for _ in range(2):  # which loads the kernels
        follower.wait(publisher.publish({"w": torch.randn(64).bfloat16()}).result())
    with measured():
        follower.wait(publisher.publish(weights).result())
        for tensor in weights.values():
            tensor[0] += 1
        follower.wait(publisher.publish(weights).result())


def waiting_requests(nodes, count, measured):
    """They are queued, and then wait for five seconds."""
    publisher = _trainer(nodes)
    with measured():
        for _ in range(count):
            publisher.submit([5], max_tokens=1, timeout=None)
        eventually(lambda: len(parts_of(publisher).gateway._waiting) == count)
        time.sleep(5)


def http_clients(nodes, count, measured):
    """All ask at once, and each is queued or refused. The trainer must then still publish and answer."""
    publisher = _trainer(nodes)
    clients = _FRESH.Process(target=_ask_together, args=(httpx2.URL(publisher.api).port, count))
    with measured():
        clients.start()
        clients.join()
    assert clients.exitcode == 0
    assert publisher.publish(tiny_model(seed=1)).result() == 2
    assert httpx2.get(publisher.api + "/v1/models", trust_env=False).status_code == 200


def _ask_together(port, count):
    """Each process has its own limit of open files, so a client that is refused makes room for the next."""

    async def ask(room):
        async with room:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(
                b'POST /v1/completions HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
            )
            with suppress(TimeoutError, ConnectionError):
                assert b" 503 " in await asyncio.wait_for(reader.readline(), 8) or reader.at_eof()
            writer.close()

    async def all_of_them():
        room = asyncio.Semaphore(OPEN_FILES - 64)
        await asyncio.gather(*(ask(room) for _ in range(count)))

    asyncio.run(all_of_them())


def prompt_length(nodes, count, measured):
    publisher = _trainer(nodes, 1 << 20)
    with measured():
        reply = httpx2.post(
            publisher.api + "/tokenize", json={"prompt": "ab " * (count // 3)}, trust_env=False, timeout=60
        )
    assert reply.json()["count"] >= count // 3


def kept_checkpoints(nodes, count, measured):
    """A minute of idle watching, on a fake clock."""
    for step in range(count):
        (folder := nodes.folder / f"checkpoint-{step}").mkdir()
        save_file({"w": torch.ones(1)}, folder / "model.safetensors")
    (watcher := Watcher(nodes.folder, resumed=False)).ready(0)
    watcher.published(watcher.ready(2)[0])
    with measured():
        assert not any(watcher.ready(3 + turn / 5) for turn in range(300))


def peers_on_the_page(_, count, measured):
    """A minute of the monitor's work: their records every four seconds, and the state every second."""
    scene = Scene()
    with measured():
        for second in range(60):
            scene.now += 1
            for number in range(count * (second % 4 == 0)):
                scene.hear(f"peer {number}", 5)
            assert len(json.loads(json.dumps(scene.state))["peers"]) >= count


CASES = {
    tensors: 2000,
    waiting_requests: 1000,
    http_clients: 110,
    prompt_length: 50_000,
    kept_checkpoints: 100,
    peers_on_the_page: 200,
}


def refusals(nodes):
    """The seconds and the words of each."""
    publisher, found = _trainer(nodes, 8192), {}
    entries = (f'"{n}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}' for n in range(300_000))
    header = f"{{{','.join(entries)}}}".encode()
    (many := nodes.folder / "many.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)

    def over_http(**body):
        content = json.dumps(body)
        url = publisher.api + "/v1/completions"
        return lambda: httpx2.post(url, content=content, trust_env=False, timeout=60).json()["error"][
            "message"
        ]

    for name, ask in {
        "a million floats as a prompt": over_http(prompt=[0.5] * 10**6),
        "a prompt of 5 MB": over_http(prompt="ab " * 1_700_000),
        "a body of 9 MB": over_http(prompt="a" * 9 * 10**6),
        "10,000 stop strings": over_http(prompt="a", stop=["b"] * 10_000),
        "a billion rollouts": lambda: publisher.submit("hi", n=10**9),
        "a file of 300,000 tensors": lambda: Checkpoint(many),
    }.items():
        began = time.monotonic()
        try:
            words = ask()
        except pulse_p2p.InputError as error:
            words = str(error)
        found[name] = time.monotonic() - began, words
    return found


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _capped(case, count=None):
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.alarm(SECONDS)
    cost = []

    @contextmanager
    def measured():
        Path("/proc/self/clear_refs").write_text("5")
        seconds, memory = time.process_time(), _memory("VmRSS")
        yield
        cost[:] = time.process_time() - seconds, _memory("VmHWM") - memory

    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        return case(nodes) if count is None else case(nodes, count, measured) or cost


def _apart(*given):
    with ProcessPoolExecutor(1, _FRESH) as process:
        return process.submit(_capped, *given).result()


def report(only=None):
    failed = []
    for case, usual in list(CASES.items())[only and only - 1 : only]:
        name, costs = case.__name__.replace("_", " "), [_apart(case, count) for count in (usual, 10 * usual)]
        growth = [large / max(small, least) for small, large, least in zip(*costs, LEAST, strict=True)]
        both = "; ".join(
            f"{n * usual:,}: {s:.2f} s, {size(b)}" for n, (s, b) in zip((1, 10), costs, strict=True)
        )
        print(f"{name}. {both}. Times {growth[0]:.1f} and {growth[1]:.1f}.", flush=True)
        failed += [name] * (max(growth) > MOST_GROWTH)
    for name, (seconds, words) in {} if only else _apart(refusals).items():
        print(f"{name}: refused in {seconds:.2f} s. {words}")
        failed += [name] * (seconds >= 1)
    assert not failed, failed
