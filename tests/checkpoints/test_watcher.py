"""Which checkpoints `pulse publish` takes from a folder, and when. The clock is fake; the files are real."""

import json
import os
import shutil
from concurrent.futures import Future
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.checkpoint import INDEX
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.nodes.folder_publisher import FolderPublisher


class Recorder:
    """Stands in for the publisher: reads each checkpoint's one value."""

    has_files = is_due = True

    def __init__(self, folder, version=0):
        self.version, self.published, self.while_reading = version, [], lambda: None
        self.vetter = Vetter()
        self._folder, self._clock = FolderPublisher(self, folder), count()

    def check(self):
        pass

    def cast(self, specs, files):
        return Cast()

    def publish_source(self, source, step, files, confirm):
        self.while_reading()
        value = int(source.read(source.layout.blocks[0])[0])
        confirm()
        self.published.append((step, value))
        self.files, done = files, Future()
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
def test_a_new_swarm_starts_at_the_highest_step_and_a_resumed_one_at_the_last_written(tmp_path, pattern):
    for step in (100, 9, 20):
        save(tmp_path / pattern.format(step), step)
    assert Recorder(tmp_path).news() == [(100, 100)]
    assert Recorder(tmp_path, version=3).news() == [(20, 20)]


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
    assert caplog.text.count("is a pickle") == 1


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
    assert recorder.news(polls=65) == [(1, 7)]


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

    for step in range(1000):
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
