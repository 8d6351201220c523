"""Kills and full disks at every write, flipped bits on disk, and the quota."""

import contextlib
import errno
import functools
import os
import shutil
import stat
from itertools import count

import pytest
import torch

from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.errors import NoRoom
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.follower_store import FollowerStore
from pulse_p2p.store.home import Home
from pulse_p2p.store.restore import restore
from pulse_p2p.versions.author import Author
from pulse_p2p.versions.replica_writer import ReplicaWriter
from tests.support.memory import CREDENTIALS, Swarm
from tests.support.replicas import replica_tensor
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.slow

WRITES = ("open", "pwrite", "fsync", "replace", "link", "unlink", "truncate")
MODEL = 3 * 2 * 40_000


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Kills are simulated by copying the folder, so nothing needs to reach the disk."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@contextlib.contextmanager
def before_each_write(action):
    """Calls it whenever the store is about to change a file."""
    busy = []

    def watched(real):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("pulse_p2p.codec.pool.thread_count", lambda _: 1)
        for name in WRITES:
            patched.setattr(os, name, watched(getattr(os, name)))
        yield


def full_from(first):
    calls = count()

    def fail():
        if next(calls) == first:
            fail.happened = True
            raise OSError(errno.ENOSPC, "No space left on device")

    fail.happened = False
    return fail


def size_of(folder):
    return sum({(s := p.stat()).st_ino: s.st_size for p in folder.rglob("*") if p.is_file()}.values())


@functools.cache
def steps():
    """A first version, patches, and a new layout, which takes a new snapshot."""
    run = Run(tensors=3, rate=1e-4)
    return [run.step(), run.step(), run.step(), run.step() | {"extra": torch.ones(9)}, run.step()]


def start_trainer(folder, quota=None):
    (home := Home(folder)).lock()
    try:
        invite, credentials, key = home.found("name")
    finally:
        home.unlock()
    archive = Archive(folder / "weights", invite.swarm, keeps_origin=True, quota=quota)
    author = Author(credentials, key, archive)
    versions = restore(archive, author.replica).versions
    author.last = versions[-1][0] if versions else None
    return invite, author


def write(author, weights):
    info = author.write(author.capture(TensorSource(weights)), None, {}).info
    author._saver.finish()
    return info


def assert_carries_on(folder, announced, invite, quota):
    again, author = start_trainer(folder, quota)
    assert invite in (None, again)
    info = write(author, weights := Run(tensors=3, seed=5).weights)
    assert info.version > announced
    assert info.manifest.patch or not announced or quota
    replica = start_trainer(folder, quota)[1].replica
    assert_same({name: replica_tensor(replica, name) for name in replica.layout.specs}, weights)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*.key")} == {0o600}


@pytest.mark.parametrize("quota", [None, 3 * MODEL // 2])
def test_a_trainer_that_is_killed_at_any_write_carries_on_and_signs_no_number_twice(tmp_path, quota):
    home, states, announced, invite = tmp_path / "home", [], 0, None

    def as_if_killed():
        if home.exists():
            states.append((shutil.copytree(home, tmp_path / str(len(states))), announced, invite))
            assert quota is None or size_of(home) <= quota

    with before_each_write(as_if_killed):
        invite, author = start_trainer(home, quota)
        for weights in steps():
            announced = write(author, weights).version
    assert len(states) > 60
    for state in states:
        assert_carries_on(*state, quota)


def test_so_does_one_whose_disk_fills_at_any_write(tmp_path):
    for first in count():
        home, announced, invite = tmp_path / str(first), 0, None
        with before_each_write(fail := full_from(first)), contextlib.suppress(OSError):
            invite, author = start_trainer(home)
            for weights in steps():
                announced = write(author, weights).version
        assert_carries_on(home, announced, invite, None)
        if not fail.happened:
            break
    assert first > 60


def test_a_trainer_whose_quota_is_too_small_says_so_with_the_numbers(tmp_path):
    with pytest.raises(NoRoom, match=r"need 3.. kB of disk.*room for 1.. kB.*--max-disk"):
        write(start_trainer(tmp_path, MODEL)[1], steps()[0])


def follower(swarm, name, home, quota=None):
    """As `Follower` starts, but in memory."""
    peer = swarm.add(name)
    home.mkdir(exist_ok=True)
    store = FollowerStore(home, CREDENTIALS.swarm, quota)
    peer.writer = ReplicaWriter(store, peer._committed)
    peer.replica = peer.writer.replica
    restored = store.restore(peer.replica)
    for info, chunks in restored.versions:
        peer.core.cache.add(info, chunks)
    if restored.versions:
        info = restored.versions[-1][0]
        peer.core.hold(info, (), peer.writer.resume(info, stored=restored.intact), swarm.now)
    swarm.connect(name, "trainer")
    return peer


def follow(home, versions, quota=None):
    swarm = Swarm()
    swarm.publish(versions[0])
    peer = follower(swarm, "a", home, quota)
    for weights in versions[1:]:
        swarm.settle(peer), swarm.publish(weights)
    swarm.settle(peer)
    return swarm


def test_a_follower_that_is_killed_at_any_write_fetches_only_what_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_p2p.store.archive._MOST_PATCHES", 2)
    home, states = tmp_path / "home", []
    home.mkdir()
    with before_each_write(lambda: states.append(shutil.copytree(home, tmp_path / str(len(states))))):
        swarm = follow(home, steps())
    stored = [state for state in states if list(state.glob("weights/*.version"))]
    fetched = {}
    for place, state in enumerate(states):
        swarm.settle(peer := follower(swarm, str(place), state))
        swarm.remove(peer.name)
        fetched[state] = peer.received
    patches = sum(patch.info.size for patch in swarm.trainer.core.cache.patches.values())
    assert len(stored) > 20
    assert max(fetched[state] for state in stored) < patches + 3000


def test_a_follower_whose_disk_fills_at_any_write_carries_on_and_stores_again(tmp_path):
    for first in count():
        with before_each_write(fail := full_from(first)):
            swarm = follow(home := tmp_path / str(first), steps())
        swarm.publish(steps()[0]), swarm.settle()
        assert follower(swarm, "again", home).version == 6
        if not fail.happened:
            break
    assert first > 60


@pytest.mark.parametrize(
    ("models", "is_stored"), [(0, False), (1, False), (1.6, True), (2.4, True), (4, True)]
)
def test_a_follower_stays_under_its_quota_at_every_write(tmp_path, caplog, models, is_stored):
    run, sizes = Run(tensors=3, rate=3e-4), []
    with before_each_write(lambda: sizes.append(size_of(tmp_path))):
        swarm = follow(tmp_path, [run.step() for _ in range(30)], int(models * MODEL))
    assert max([*sizes, size_of(tmp_path)]) <= models * MODEL
    assert follower(swarm, "again", tmp_path).version == (30 if is_stored else 0)
    assert caplog.text.count("was not stored") == (not is_stored)


def test_a_version_writes_about_its_patch(tmp_path, monkeypatch):
    run, written, replace = Run(tensors=3), [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda old, new: written.append(os.path.getsize(old)) or replace(old, new)
    )
    swarm = follow(tmp_path, [run.step() for _ in range(100)])
    patch = swarm.trainer.core.head.manifest.patch.size
    assert (sum(written) - MODEL) / 100 < 4 * patch < MODEL / 7  # the rest is snapshots


@pytest.mark.parametrize(
    ("name", "place"),
    [("1.safetensors", -100), ("1.safetensors", 20), ("2.version", -100), ("2.version", 50)],
)
def test_a_flipped_bit_on_disk_costs_a_block_at_most(tmp_path, name, place):
    swarm = follow(tmp_path, steps()[:3])
    data = bytearray((path := tmp_path / "weights" / name).read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    swarm.settle(peer := follower(swarm, "again", tmp_path))
    assert peer.received < MODEL / 3
    assert follower(swarm, "once more", tmp_path).version == 3
