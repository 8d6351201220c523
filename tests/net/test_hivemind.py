"""The remedies for hivemind's traps."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from uuid import uuid4

import pytest

from pulse_p2p.errors import Malformed, NetworkError
from pulse_p2p.limits import MAX_MESSAGE_BURST, MAX_MESSAGE_RATE
from pulse_p2p.net import daemon, hivemind_api
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.throttle import Pacer
from pulse_p2p.records.address import Contact, Endpoint, peer_id_of
from pulse_p2p.records.keys import SigningKey
from tests.support import forks
from tests.support.nodes import LONG, eventually

pytestmark = pytest.mark.slow


def test_importing_it_leaves_a_trainers_settings_alone():
    code = """
import multiprocessing, torch.multiprocessing
from pulse_p2p.net import hivemind_api
before = torch.multiprocessing.get_sharing_strategy()
hivemind_api.load()
assert torch.multiprocessing.get_sharing_strategy() == before
multiprocessing.set_start_method("spawn")
"""
    result = subprocess.run(
        [*forks.prefix("torch"), sys.executable, "-c", code], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_the_reply_to_a_cancelled_call_does_not_kill_the_reader(nodes):
    node = nodes.publisher().node
    control = node.driver.daemon.p2p._client.control
    from hivemind.p2p.p2p_daemon_bindings.utils import write_pbmsg
    from hivemind.proto import p2pd_pb2

    async def replies():
        reader, calls = asyncio.StreamReader(), {uuid4(): asyncio.Future() for _ in range(2)}
        cancelled, waiting = calls.values()
        cancelled.cancel()
        control._pending_calls.update(calls)
        for call in calls:
            reply = p2pd_pb2.PersistentConnectionResponse(
                callId=call.bytes, callUnaryResponse={"response": b"!"}
            )
            await write_pbmsg(SimpleNamespace(write=reader.feed_data, drain=lambda: asyncio.sleep(0)), reply)
        reader.feed_eof()
        await control._read_from_persistent_conn(reader)
        return waiting.result()

    assert asyncio.run_coroutine_threadsafe(replies(), node._loop).result(60) == b"!"


def test_a_daemon_that_hangs_is_replaced(nodes, monkeypatch):
    monkeypatch.setattr(daemon, "_CHECK_TICKS", 1)
    monkeypatch.setattr(daemon, "_HUNG_SECONDS", 0.5)
    driver = nodes.publisher().node.driver
    (first := driver.daemon).process.send_signal(signal.SIGSTOP)
    eventually(lambda: driver.daemon is not first)
    assert first.process.returncode == -signal.SIGKILL


def test_a_start_that_fails_once_is_tried_again(nodes, monkeypatch):
    spawn, extra = daemon._spawn, [[], ["-no-such-flag"]]
    monkeypatch.setattr(daemon, "_spawn", lambda flags, output: spawn(flags + extra.pop(), output))
    assert nodes.publisher().addresses
    assert not extra


def test_the_daemon_does_not_learn_to_shun_a_peer_that_is_away(monkeypatch):
    connect, dials = hivemind_api.connect, []
    monkeypatch.setattr(hivemind_api, "connect", lambda *given: dials.append(given) or connect(*given))
    place, identity = daemon.claim(Endpoint("127.0.0.1", 0)), b"a" * 32
    away = Contact(peer_id_of(SigningKey(identity).public), (place,))

    async def dial():
        async with daemon.run_daemon(b"b" * 32, Endpoint("127.0.0.1", 0), None, accept=False) as own:
            for _ in range(20):
                with pytest.raises(NetworkError):
                    await own.connect(away)
            assert len(dials) == 3
            async with daemon.run_daemon(identity, place, None), asyncio.timeout(LONG):
                while True:  # for the 5 s that the first failure costs
                    with suppress(NetworkError):
                        return await own.connect(away)
                    await asyncio.sleep(0.2)

    hivemind_api.load()
    asyncio.run(dial())


def test_a_daemon_relays_for_nobody():
    async def ask():
        async with (
            daemon.run_daemon(b"a" * 32, daemon.claim(Endpoint("127.0.0.1", 0)), None) as node,
            daemon.run_daemon(b"b" * 32, Endpoint("127.0.0.1", 0), None, accept=False) as stranger,
        ):
            await stranger.connect(node.contact)
            await hivemind_api.open_stream(stranger.p2p, node.contact.id, "/ipfs/ping/1.0.0")
            with pytest.raises(NetworkError):
                await hivemind_api.open_stream(
                    stranger.p2p, node.contact.id, "/libp2p/circuit/relay/0.2.0/hop"
                )

    hivemind_api.load()
    asyncio.run(ask())


def test_no_node_maps_ports_or_calls_public_bootstrap_peers():
    for listen in (Endpoint("0.0.0.0", 1), Endpoint("127.0.0.1", 1)):
        assert {"-natPortMap=0", "-b=0", "-autoRelay=0"} <= set(daemon._flags(listen, [listen]))


@pytest.mark.parametrize(
    ("sent", "error"), [((1 << 31).to_bytes(4, "little"), Malformed), (b"\x09\0\0\0cut", NetworkError)]
)
def test_a_frame_that_is_huge_or_cut_short_is_not_taken_for_a_message(sent, error):
    async def receive():
        reader = asyncio.StreamReader()
        reader.feed_data(sent), reader.feed_eof()
        info = SimpleNamespace(peer_id=SimpleNamespace(to_base58=lambda: "peer"), addr="")
        await Stream(info, reader, None, False).receive()

    with pytest.raises(error):
        asyncio.run(receive())


def test_a_flood_of_messages_is_read_no_faster_than_the_limit(monkeypatch):
    async def flood():
        pacer = Pacer()
        for _ in range(MAX_MESSAGE_BURST + 100 * MAX_MESSAGE_RATE):
            await pacer.take()

    async def sleep(seconds):
        slept.append(seconds)

    slept = []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(flood())
    assert slept[0] == 0 and 50 < slept[-1] <= 100
