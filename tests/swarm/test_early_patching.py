"""A patch is applied while it arrives, and nobody sees it before it is whole."""

import threading

import pytest

from pulse_p2p.checkpoints.export import SafetensorsWriter
from pulse_p2p.codec import segment
from pulse_p2p.store.follower_store import FollowerStore
from pulse_p2p.store.restore import restore
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.transitions import is_block_of
from tests.support.grid import Grid, MatrixRun
from tests.support.memory import CREDENTIALS, Swarm, started
from tests.support.nodes import LONG
from tests.support.replicas import replica_tensor
from tests.support.weights import Run, as_module, assert_same


def held(replica):
    return {name: replica_tensor(replica, name) for name in replica.layout.served.specs}


@pytest.fixture(params=["bf16", "int8"])
def stuck(request):
    """Peer a has a model, and all of version 2 but the last chunk."""
    grid = Grid() if request.param == "int8" else None
    swarm = started(run := MatrixRun(60, rate=2e-5 if grid else 3e-6), "a", grid=grid, patience=1000)
    peer, model = swarm.peers["a"], as_module(run.weights)
    peer.writer.feed.copy(model, peer.replica, 1)
    read, count = swarm.trainer.core.cache.read, swarm.publish(run.step()).patch.count
    assert count > 1
    swarm.trainer.lose(2, [count - 1])
    swarm.run(1)
    assert 2 in peer.replica.versions.values()

    def finish():
        swarm.trainer.core.cache.read = read
        swarm.isolate("a")
        swarm.connect("a", "trainer")
        swarm.settle()
        assert peer.commits[-1] == (2, "patch")
        assert peer.writer.feed.scatter(model) == 2
        assert_same(model.state_dict(), swarm.published[2])

    return swarm, peer, model, finish


def test_only_the_last_blocks_are_left_for_the_last_chunk(stuck, monkeypatch):
    _, peer, model, finish = stuck
    assert (peer.version, peer.writer.feed.scatter(model)) == (1, 1)
    sizes = zip(peer.replica.layout.blocks, peer.core.cache.info(2).table.segment_sizes, strict=True)
    left = sum(peer.replica.versions[block.key] == 1 for block, size in sizes if size)
    decode, decoded = segment.decode, []
    monkeypatch.setattr(segment, "decode", lambda *given: decoded.append(0) or decode(*given))
    finish()
    assert len(decoded) == left < 60


def test_a_joiner_gets_blocks_of_the_whole_version_before(stuck):
    swarm, peer, _, finish = stuck
    first, joiner = peer.writer.synced, swarm.add("b", "a")
    for block, version, bits in map(peer.replica.copy, first.layout.index):
        assert (version, is_block_of(first, block, bits)) == (1, True)
    swarm.run(3)
    assert joiner.replica.versions
    swarm.connect("b", "trainer")
    finish()


def test_an_export_gets_that_version_too(stuck):
    swarm, peer, _, finish = stuck
    with peer.writer.frozen(0) as info:
        assert info.version == 1
        assert_same(held(peer.replica), swarm.published[1])
    finish()


def test_versions_pass_a_snapshot_that_is_being_written(tmp_path, monkeypatch):
    swarm, run, write, go_on = Swarm(), Run(), SafetensorsWriter.write_all, threading.Event()
    monkeypatch.setattr(
        SafetensorsWriter, "write_all", lambda *args, **named: go_on.wait(LONG) and write(*args, **named)
    )
    swarm.publish(run.weights)
    peer = swarm.add("a", "trainer")
    peer.writer._store = FollowerStore(tmp_path, CREDENTIALS.swarm, None)
    with monkeypatch.context() as patched:
        patched.setattr(peer.writer, "finish_saving", lambda: None)
        swarm.settle()
        for _ in range(3):
            swarm.publish(run.step())
            swarm.settle()
    assert not list(tmp_path.glob("weights/*.safetensors"))
    go_on.set()
    peer.writer.close()
    restored = restore(peer.writer._store.archive, replica := Replica())
    assert restored.intact
    assert [path.name for path in tmp_path.glob("weights/*.safetensors")] == ["1.safetensors"]
    assert_same(held(replica), run.weights)
