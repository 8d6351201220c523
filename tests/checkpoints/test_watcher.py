"""Which checkpoints `pulse publish` takes from a folder, and when. The clock is fake; the files are real."""

import json
import os
import shutil
import time
from concurrent.futures import Future
from itertools import count
from unittest import mock

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file

from pulse_p2p import BadCheckpoint
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.checkpoint import INDEX
from pulse_p2p.checkpoints.gaps import has_gap
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.checkpoints.watcher import Bookmark, written_since
from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
from pulse_p2p.records import wire
from pulse_p2p.store.this_run import ThisRun


class Recorder:
    """Stands in for the publisher: reads each checkpoint's one value."""

    is_due, last = True, mock.Mock()

    def __init__(self, folder, bookmark=None, **options):
        self.published, self.while_reading = [], lambda: None
        self.vetter, self.runs = Vetter(), mock.Mock(current=ThisRun(bookmark=bookmark or Bookmark()))
        self.refuse, self.forgive = mock.Mock(), mock.Mock()
        self._folder, self._clock = FolderPublisher(self, folder, **options), count()

    def check(self):
        pass

    def prepare(self, step, weights, written):
        pass

    def drain(self, polls=12):
        return any(self._folder.drain(next(self._clock)) for _ in range(polls))

    def cast(self, specs, files):
        return Cast()

    def publish(self, source, step, files, confirm, is_outdated, at_once):
        self.while_reading()
        value = int(source.read(source.layout.blocks[0])[0])
        confirm()
        self.published.append((step, value))
        self.files, self.is_outdated, done = files, is_outdated, Future()
        done.set_result(len(self.published))
        return done

    def news(self, polls=4):
        self.published = []
        for _ in range(polls):
            self._folder.poll(next(self._clock))
        return self.published


written = count(10**18, 10**9)


def save(path, value):
    path = path if path.suffix else path / "model.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"w": torch.tensor([value])}, path)
    os.utime(path, ns=(next(written),) * 2)


@pytest.mark.parametrize("pattern", ["checkpoint-{}", "step_{}", "step_{:03}.safetensors", "global_step_{}"])
def test_a_start_takes_the_highest_step_of_those_written_since_the_last_start(tmp_path, pattern):
    def restarted(earlier):
        return Recorder(tmp_path, earlier.runs.took.call_args.args[0])

    for step in (100, 9, 20):
        save(tmp_path / pattern.format(step), step)
    recorder = Recorder(tmp_path)
    assert recorder.news(8) == [(100, 100)]
    assert recorder.drain()
    assert restarted(recorder).news(8) == [(100, 100)]
    for step in (1000, 500):  # as a copy writes them
        save(tmp_path / pattern.format(step), step)
    recorder = restarted(recorder)
    assert recorder.news(8) == [(1000, 1000)]
    assert restarted(recorder).news(8) == [(1000, 1000)]
    save(tmp_path / pattern.format(600), 600)  # a rollback
    assert recorder.news() == restarted(recorder).news() == [(600, 600)]


def test_each_that_appears_or_is_rewritten_is_published_unless_a_newer_one_waits(tmp_path):
    recorder = Recorder(tmp_path)
    assert recorder.news() == []
    save(tmp_path / "step_10", 1)
    assert recorder.news() == [(10, 1)]
    save(tmp_path / "step_11", 2)
    save(tmp_path / "step_12", 3)
    assert recorder.news() == [(12, 3)]
    save(tmp_path / "step_10", 4)
    assert recorder.news() == [(10, 4)]
    (tmp_path / "step_10" / "optimizer.pt").write_bytes(b"")
    save(tmp_path / "tmp-checkpoint-13", 5)
    assert recorder.news() == []


def test_checkpoints_wait_on_disk_while_the_swarm_is_behind(tmp_path):
    recorder = Recorder(tmp_path)
    save(tmp_path / "step_1", 1)
    assert recorder.news(polls=1) == []
    recorder.is_due = False
    save(tmp_path / "step_2", 2)
    assert recorder.news() == []
    recorder.is_due = True
    assert recorder.news() == [(2, 2)]


def test_a_single_file_is_published_again_when_it_is_rewritten(tmp_path):
    save(path := tmp_path / "policy.safetensors", 1)
    recorder = Recorder(path)
    assert recorder.news() == [(None, 1)]
    save(path, 2)
    assert recorder.news() == [(None, 2)]


def test_a_half_written_checkpoint_is_waited_for_by_name(tmp_path, caplog):
    recorder, folder = Recorder(tmp_path), tmp_path / "step_1"
    first, second = (folder / f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    save(first, 7)
    assert (recorder.news(), INDEX in caplog.messages[-1]) == ([], True)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": first.name, "x": second.name}}))
    assert (recorder.news(), f"lacks the shard {second.name}" in caplog.messages[-1]) == ([], True)
    save_file({"x": torch.ones(100)}, second)
    whole = second.read_bytes()
    second.write_bytes(whole[:-1])
    assert (recorder.news(), "cut short" in caplog.messages[-1]) == ([], True)
    second.write_bytes(whole)
    assert recorder.news() == [(1, 7)]


def test_a_checkpoint_that_is_deleted_while_it_is_read_does_no_harm(tmp_path):
    save(tmp_path / "step_1", 1)
    recorder = Recorder(tmp_path)
    recorder.while_reading = lambda: shutil.rmtree(tmp_path / "step_1", ignore_errors=True)
    assert recorder.news() == [(1, 1)]
    save(tmp_path / "step_2", 2)
    assert recorder.news() == [(2, 2)]


def test_a_checkpoint_that_is_rewritten_while_it_is_read_is_read_again(tmp_path):
    save(tmp_path / "step_1", 1)
    recorder, rewrites = Recorder(tmp_path), [2]
    recorder.while_reading = lambda: rewrites and save(tmp_path / "step_1", rewrites.pop())
    assert recorder.news() == [(1, 2)]


def test_a_pickle_is_skipped_and_the_folders_config_goes_with_bare_files(tmp_path, caplog):
    (tmp_path / "config.json").write_text("{}")
    save(tmp_path / "step_1.safetensors", 1)
    (tmp_path / "step_2").mkdir()
    (tmp_path / "step_2" / "pytorch_model.bin").write_bytes(b"PK")
    recorder = Recorder(tmp_path)
    assert recorder.news() == [(1, 1)]
    assert recorder.files == {"config.json": b"{}"}
    assert caplog.text.count("is a pickle") == recorder.refuse.call_count == 1


@pytest.mark.parametrize("order", [(1, 2, 3), (3, 2, 1)])
def test_the_newest_checkpoints_refusal_outlasts_an_older_ones_version_and_a_restart(tmp_path, order):
    for step in order:
        save(tmp_path / f"step_{step}" / ("model.safetensors" if step == 1 else "pytorch_model.bin"), step)
    bookmark = None
    for _ in range(2):
        recorder = Recorder(tmp_path, bookmark)
        assert recorder.news() == [(1, 1)] and recorder.is_outdated
        assert [call.args[0] for call in recorder.refuse.call_args_list] == [3]
        recorder.forgive.assert_not_called()
        bookmark = recorder.runs.took.call_args.args[0]
        assert written_since(tmp_path, bookmark)
    save(tmp_path / "step_4", 4)
    assert recorder.news() == [(4, 4)] and not recorder.is_outdated


def test_the_bookmark_of_files_without_a_date_can_be_read_back(tmp_path):
    for path in (tmp_path / "step_1" / "model.safetensors", tmp_path / "step_3" / "pytorch_model.bin"):
        save(path, 1)
        os.utime(path, ns=(0, 0))  # as a reproducible archive has them
    recorder = Recorder(tmp_path)
    assert recorder.news() == [(1, 1)]
    bookmark = recorder.runs.took.call_args.args[0]
    assert wire.unpack(Bookmark, wire.pack(bookmark)) == bookmark


def test_whatever_is_passed_over_is_mentioned_once(tmp_path, caplog):
    save(tmp_path / "final", 1)
    torch.save({}, tmp_path / "step_1.pt")
    save(tmp_path / "step_2" / "adapter_model.safetensors", 2)
    (tmp_path / "step_2" / "adapter_config.json").write_text("{}")
    assert Recorder(tmp_path).news() == []
    assert [caplog.text.count(words) for words in ("has no step", "is a pickle", "LoRA adapter")] == [1, 1, 1]


def test_a_trainers_own_subfolder_is_followed_beside_a_first_checkpoint(tmp_path):
    save(tmp_path / "checkpoint-0", 1)
    recorder = Recorder(tmp_path)
    assert recorder.news() == [(0, 1)]
    save(tmp_path / "checkpoints_ppo_ray" / "global_step2_hf", 2)
    assert recorder.news() == [(2, 2)]


def test_checkpoints_one_level_down_are_pointed_out(tmp_path, caplog):
    save(tmp_path / "run1" / "checkpoint-1", 1)
    assert Recorder(tmp_path).news(polls=30) == []
    assert caplog.text.count(f"{tmp_path / 'run1'}: it has checkpoints of its own") == 1


def test_a_copy_that_has_its_full_length_and_not_its_content_is_waited_for(tmp_path, caplog):
    (file := tmp_path / "step_1" / "model.safetensors").parent.mkdir()
    save_file({"w": torch.full((1 << 18,), 7)}, file)
    whole, recorder = file.read_bytes(), Recorder(tmp_path)
    os.truncate(file, 1000), os.truncate(file, len(whole))
    assert recorder.news(polls=50) == [] and caplog.text.count("never written") == 1
    file.write_bytes(whole)
    assert recorder.news() == [(1, 7)]
    os.truncate(file, 1000), os.truncate(file, len(whole))
    assert recorder.news(polls=200) == []


@pytest.mark.parametrize("is_sparse", [True, False])
def test_real_zeros_are_told_from_a_copy_that_stalled(tmp_path, is_sparse):
    def found(tensors, *gap):
        data = bytearray(safetensors.torch.save(tensors))
        data[slice(*gap or (0, 0))] = bytes(len(data[slice(*gap or (0, 0))]))
        with (path := tmp_path / "model.safetensors").open("wb") as file:
            for page in (data[at : at + 4096] for at in range(0, len(data), 4096)):
                file.seek(len(page), os.SEEK_CUR) if is_sparse and not any(page) else file.write(page)
            file.truncate()
        return has_gap(path)

    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(100, 100) for name in "abcd"}
    assert found(tensors, 81920, None) and found(tensors, 135168, None) and found(tensors, -80_000, None)
    assert found(tensors, 8192, 24576) == is_sparse  # as a download in several parts leaves it
    tensors["a.weight"][50:], tensors["c.lora_B.weight"] = 0, torch.zeros(100, 100)
    assert not found(tensors)


def test_a_run_does_not_end_before_its_last_checkpoint(tmp_path):
    save(tmp_path / "checkpoint-1", 1)
    recorder = Recorder(tmp_path)
    assert recorder.drain()
    (staged := tmp_path / "tmp-checkpoint-2").mkdir()
    with pytest.raises(BadCheckpoint, match="tmp-checkpoint-2 has not been published"):
        recorder.drain()
    last = staged.rename(tmp_path / "checkpoint-2")
    with pytest.raises(BadCheckpoint, match="/checkpoint-2 has not been published"):
        recorder.drain()
    save(last, 2)
    whole = (last / "model.safetensors").read_bytes()
    for length in (10, 20, 30):
        (last / "model.safetensors").write_bytes(whole[:length])
        assert not recorder.drain(8)
    with pytest.raises(BadCheckpoint, match=r"Complete it or remove it.*cut short"):
        recorder.drain()
    assert written_since(tmp_path, recorder.runs.took.call_args.args[0]) == last
    (last / "model.safetensors").write_bytes(whole)
    assert recorder.drain() and recorder.published == [(1, 1), (2, 2)]
    assert written_since(tmp_path, recorder.runs.took.call_args.args[0]) is None


def test_the_wait_for_a_tokenizer_is_timed_from_the_first_checkpoint(tmp_path):
    recorder, news = Recorder(tmp_path, takes_text=True), []
    for step in range(5):
        save(tmp_path / f"step_{step}", step)
        os.utime(tmp_path / f"step_{step}" / "model.safetensors", ns=(time.time_ns(),) * 2)
        news.append(recorder.news(polls=6))
    assert news == [[], [], [], [(3, 3)], [(4, 4)]]


def test_a_late_tokenizer_makes_a_version_only_if_it_differs(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.vetter.last_names, recorder.vetter.last_files = frozenset("w"), {"tokenizer.json": b"{}"}
    save(tmp_path / "step_2", 2)
    assert recorder.news() == [(2, 2)]
    (tmp_path / "step_2" / "tokenizer.json").write_text("{}")
    assert recorder.news() == []
    (tmp_path / "step_2" / "tokenizer.json").write_text('{"new": 1}')
    assert recorder.news() == [(2, 2)]


@pytest.mark.parametrize("inside", [".", "actor/huggingface"])
def test_old_checkpoints_are_left_alone_and_a_new_one_is_still_seen_at_once(tmp_path, monkeypatch, inside):
    def save(step):
        (folder := tmp_path / f"global_step_{step}" / inside).mkdir(parents=True, exist_ok=True)
        save_file({"w": torch.tensor([step])}, folder / "model.safetensors")

    for step in range(600, 1000):
        save(step)
    recorder = Recorder(tmp_path)
    assert recorder.news() == [(999, 999)]
    recorder.news()
    with monkeypatch.context() as patched:
        patched.setattr("pulse_p2p.checkpoints.watcher.places", None)
        assert recorder.news(10) == []
    (tmp_path / "global_step_1000").mkdir()
    assert recorder.news(8) == []
    save(1000)
    assert recorder.news() == [(1000, 1000)]
