"""The remedies for hivemind's traps."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4


def test_importing_it_leaves_a_trainers_settings_alone():
    code = """
import multiprocessing, torch.multiprocessing
from pulse_p2p.net import hivemind_api
before = torch.multiprocessing.get_sharing_strategy()
hivemind_api.load()
assert torch.multiprocessing.get_sharing_strategy() == before
multiprocessing.set_start_method("spawn")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_reply_to_a_cancelled_call_does_not_kill_the_reader(nodes):
    node = nodes.publisher()._node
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
