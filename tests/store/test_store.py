"""The archive in a home folder, written by a real author and read back."""

import os
import stat

import pytest

from pulse_p2p import HomeError
from pulse_p2p.checkpoints import atomic
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.home import Home
from pulse_p2p.store.restore import restore
from pulse_p2p.versions.author import Author
from tests.support.memory import CREDENTIALS, TRAINER
from tests.support.replicas import replica_tensor
from tests.support.weights import Run, assert_same


def start(folder):
    archive = Archive(folder, CREDENTIALS.swarm)
    author = Author(CREDENTIALS, TRAINER, archive)
    restored = restore(archive, author.replica)
    author.last = restored.versions[-1][0] if restored.versions else None
    return author, restored


def write(author, weights, files=None):
    return author.write(author.capture(TensorSource(weights)), None, files or {}).info


def held(author):
    return {name: replica_tensor(author.replica, name) for name in author.replica.layout.specs}


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.fixture
def run(tmp_path):
    run, (author, _) = Run(), start(tmp_path)
    for _ in range(4):
        write(author, run.step(), {"config.json": b"{}"})
    return run


def test_versions_cost_their_patches_and_come_back_whole(tmp_path, run):
    author, restored = start(tmp_path)
    assert restored.intact
    assert_same(held(author), run.weights)
    assert author.last.files() == {"config.json": b"{}"}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.15 * author.last.layout.nbytes


def test_chunks_keep_their_places_after_one_that_was_skipped(tmp_path):
    run, (author, _) = Run(rate=1e-3), start(tmp_path)
    write(author, run.weights)
    written = author.write(author.capture(TensorSource(run.step())), None, {})
    chunks = [written.chunks[0], None, *written.chunks[2:]]
    assert len(chunks) > 2
    archive = Archive(tmp_path, CREDENTIALS.swarm)
    archive.save_records(written.info, chunks)
    assert list(archive.versions())[-1][1] == chunks


def test_the_snapshot_is_renewed_and_the_folder_does_not_grow(tmp_path):
    run, (author, _) = Run(rate=1e-3), start(tmp_path)
    for _ in range(30):
        info = write(author, run.step())
        author._saver.finish()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2 * info.layout.nbytes
    assert_same(held(start(tmp_path)[0]), run.weights)


@pytest.mark.parametrize(("name", "most_lost"), [("1.safetensors", 1), ("3.version", 8)])
def test_a_flipped_bit_loses_blocks_but_never_yields_wrong_ones(tmp_path, run, name, most_lost):
    flip(tmp_path / name, -100)
    author, restored = start(tmp_path)
    assert not restored.intact
    assert 8 - most_lost <= len(author.replica.versions) < 8
    assert write(author, run.step()).version == 5
    author, restored = start(tmp_path)
    assert restored.intact
    assert_same(held(author), run.weights)


def test_a_version_whose_file_is_damaged_is_not_signed_again(tmp_path, run):
    flip(tmp_path / "4.version", 50)
    info = write(start(tmp_path)[0], run.step())
    assert (info.version, info.manifest.patch) == (5, None)
    assert_same(held(start(tmp_path)[0]), run.weights)


@pytest.mark.parametrize("failing", range(4))
def test_a_full_disk_at_any_write_leaves_the_version_before(tmp_path, run, monkeypatch, failing):
    author, before, calls = start(tmp_path)[0], run.weights, iter(range(100))
    other = Run(tensors=3, size=7).weights  # a new layout, new files and a new snapshot

    def fsync(descriptor):
        if next(calls) == 2 * failing:  # each write syncs its file, then its folder
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(atomic.os, "fsync", fsync)
        write(author, other, {"config.json": b"[]"})
    assert_same(held(author), before)
    assert_same(held(start(tmp_path)[0]), before)
    assert write(author, run.step()).version == 5
    assert_same(held(start(tmp_path)[0]), run.weights)


def test_keys_are_private_and_a_damaged_one_is_never_replaced(tmp_path):
    home = Home(tmp_path / "home")
    home.lock()
    invite = home.found("name")[0]
    assert home.found("other")[0] == invite
    for name in ("owner.key", "trainer.key", "swarm"):
        assert stat.S_IMODE((home.path / name).stat().st_mode) == 0o600
    flip(home.path / "trainer.key", 10)
    with pytest.raises(HomeError, match=r"trainer\.key cannot be read"):
        home.found("name")
    (home.path / "trainer.key").unlink()
    with pytest.raises(HomeError, match="lost its trainer"):
        home.found("name")
    home.unlock()


def test_a_config_that_changes_with_each_version_does_not_pile_up(tmp_path):
    run, (author, _) = Run(), start(tmp_path)
    for _ in range(12):
        info = write(author, run.step(), {"config.json": os.urandom(1 << 18)})
        author._saver.finish()
        held_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
        assert held_bytes < 1.6 * info.layout.nbytes + (2 << 18)
    assert start(tmp_path)[0].last.files() == info.files()
