"""A replica that lies on disk, with real weights and the real store, on the network in memory."""

import pytest
import torch

from pulse_p2p.errors import NoRoom
from pulse_p2p.nodes.housing import Housing
from pulse_p2p.records.budget import LEAST_MEMORY, Budget
from pulse_p2p.store.archive import written_for
from pulse_p2p.store.follower_store import FollowerStore
from pulse_p2p.versions.replica_writer import ReplicaWriter
from pulse_p2p.weights import shelf as shelving
from tests.support.grid import Grid, MatrixRun
from tests.support.manifests import qwen3_8b
from tests.support.memory import CREDENTIALS, started
from tests.support.weights import as_module, assert_same

GB = 10**9


def on_disk(swarm, home, name="a", memory=400_000):
    """As `Follower` starts. Making another on the same home is what follows a kill."""
    if name in swarm.peers:
        swarm.isolate(name)
        swarm.peers[name].writer.close()
    peer, store = swarm.add(name), FollowerStore(home, CREDENTIALS.swarm, None)
    peer.memory, peer.store = memory, store
    peer.writer = ReplicaWriter(store, peer._committed, plan=lambda model: Budget(model, peer.memory))
    peer.replica, peer.writer.on_damage = peer.writer.replica, peer.core.planner.suspect
    restored = store.restore(peer.replica)
    for info, chunks in restored.versions:
        peer.core.cache.add(info, chunks)
    if restored.versions:
        peer.core.hold(info, (), peer.writer.resume(info, stored=restored.intact), swarm.now)
    swarm.connect(name, "trainer")
    return peer


@pytest.fixture
def spilled(monkeypatch):
    sizes, write = [], shelving.write_at
    monkeypatch.setattr(shelving, "write_at", lambda *given: sizes.append(given[1].nbytes) or write(*given))
    return sizes


@pytest.mark.parametrize("grid", [Grid, None])
def test_it_follows_feeds_a_model_supplies_joiners_and_writes_only_patches(tmp_path, spilled, grid):
    swarm = started(run := MatrixRun(), grid=grid and grid())
    peer, model = on_disk(swarm, tmp_path), as_module(run.weights)
    swarm.settle()
    assert not peer.replica._arrays and not peer.store.archive.shelf.disk_bytes
    peer.writer.feed.copy(model, peer.replica, 1)
    spilled.clear()
    for version in range(2, 8):
        swarm.publish(run.step())
        swarm.settle()
        assert peer.writer.feed.scatter(model) == version
    assert_same(model.state_dict(), swarm.published[7])
    assert not spilled and peer.store.archive.snapshot()[0] == 1
    joiner = swarm.add("b", "a")
    swarm.settle()
    assert joiner.commits == [(7, "full")]
    again = on_disk(swarm, tmp_path)
    assert again.commits == [(7, "patch")] and not (spilled or again.replica._arrays)


def test_changes_that_outgrow_its_memory_go_into_a_new_snapshot(tmp_path):
    swarm = started(run := MatrixRun(rate=3e-6))
    peer, snapshots = on_disk(swarm, tmp_path, memory=60_000), set()
    shelf = peer.store.archive.shelf
    for _ in range(12):
        swarm.settle()
        snapshots.add(peer.store.archive.snapshot()[0])
        assert shelf.nbytes <= shelf.room < 60_000
        swarm.publish(run.step())
    assert 2 < len(snapshots) < 12 and shelf.disk_bytes < peer.replica.layout.nbytes


def test_a_restart_replays_more_patches_than_it_can_hold(tmp_path, monkeypatch):
    swarm = started(run := MatrixRun())
    on_disk(swarm, tmp_path)
    for _ in range(9):
        swarm.settle()
        manifest = swarm.publish(run.step())
    swarm.settle()
    monkeypatch.setattr(Budget, "cache", 3 * manifest.patch.size)
    again = on_disk(swarm, tmp_path)
    assert again.commits == [(10, "patch")] and 0 < len(again.core.cache.patches) <= 3


def test_a_snapshot_that_is_damaged_or_cut_short_under_it_is_repaired(tmp_path):
    swarm = started(run := MatrixRun())
    peer = on_disk(swarm, tmp_path)
    swarm.settle()
    with peer.store.archive.snapshot()[1].open("r+b") as file:
        file.seek(5000)
        file.write(bytes(100))
        file.truncate(file.seek(-50_000, 2))
    run.master["norm.weight"] += 1
    swarm.publish(run.step())
    swarm.settle()
    assert peer.commits[-1] == (2, "repair")


def test_it_moves_between_memory_and_disk_and_to_another_layout(tmp_path, spilled):
    swarm = started(run := MatrixRun())
    peer = on_disk(swarm, tmp_path, memory=GB)
    swarm.settle()
    for peer.memory in (400_000, GB, 400_000):
        swarm.publish(run.step())
        swarm.settle()
        peer.writer.rehouse()
        assert bool(peer.replica._arrays) == (peer.memory == GB) != peer.store.archive.shelf.is_used
        peer.check(peer.writer.synced)
    assert not spilled
    swarm.publish(
        {"extra": torch.ones(9)} | {name: each for name, each in run.step().items() if "2" not in name}
    )
    swarm.settle()
    assert not peer.replica._arrays and peer.store.archive.shelf.disk_bytes == 9 * 4


@pytest.mark.parametrize(
    ("free", "most", "engine", "is_on_disk"),
    [(28, None, 0, False), (12, None, 0, True), (28, 1, 0, True), (12, 99, 0, False), (28, None, 9, True)],
)
def test_weights_go_to_disk_where_memory_is_short(free, most, engine, is_on_disk):
    housing, manifest = Housing(free * GB, most and most * GB), qwen3_8b(group=32)
    budget = housing.prepare(manifest, engine * GB, 100 * GB)
    assert budget.is_on_disk == is_on_disk
    assert budget.total + budget.backlog + budget.blocks <= min(most or free, free - engine) * GB
    housing.is_resting = True
    assert housing.plan(manifest.model_bytes).total < 1.1 * GB


def test_a_model_that_fits_neither_memory_nor_disk_is_refused():
    with pytest.raises(NoRoom, match=r"8\.70 GB.*need 19\.6 GB.*room for 12\.0 GB"):
        Housing(6 * GB, None).prepare(qwen3_8b(group=32), 0, 12 * GB)


def test_less_memory_means_more_writing():
    written = [written_for(40 * 10**6, Budget(16 * GB, memory)) for memory in (LEAST_MEMORY, GB, 64 * GB)]
    assert written == [16_040_000_000, 2_315_555_555, 120_000_000]
