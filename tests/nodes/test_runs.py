"""Which starts resume a home's run, what each keeps, and which numbers it may sign. No node runs."""

import shutil
import time
from types import SimpleNamespace

import pytest

from pulse_p2p import HomeError, InputError
from pulse_p2p.checkpoints.watcher import Bookmark
from pulse_p2p.nodes.trainer.options import PublisherOptions
from pulse_p2p.nodes.trainer.runs import Runs
from pulse_p2p.store.home import Home
from pulse_p2p.store.numbers import Numbers
from pulse_p2p.store.this_run import Protections


class Trainer:
    def __init__(self, path):
        self.home, self.last = Home(path), None

    def start(self, folder=None, *, names_home=True, **options):
        asked = PublisherOptions(self.home.path if names_home else None, source=folder, **options)
        self.runs = Runs(self.home, self.last, asked)
        self.runs.start()
        return self

    def publish(self, *steps, weights=100, written=7, ends=False):
        for step in steps:
            version = self.last.version + 1 if self.last else 1
            if not self.runs.is_settled:
                self.runs.propose(step, weights, written)
                self.runs.settle(version, None)
            manifest = SimpleNamespace(step=step, is_finished=ends, about=self.runs.current.about)
            layout = SimpleNamespace(is_on_grid=self.runs.is_on_grid)
            self.last = SimpleNamespace(version=version, manifest=manifest, layout=layout)
            self.runs.published(self.last)
        self.runs.took(Bookmark(written, written))
        return self.runs.current


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path)


@pytest.mark.parametrize(
    ("before", "after", "step", "weights", "is_new"),
    [
        (None, None, 21, 100, False),
        (None, None, 15, 100, False),  # from a checkpoint
        (None, None, 10, 100, True),
        (None, None, 21, 200, True),
        ("/a", "/a", 20, 100, False),
        ("/a/checkpoint-20", "/a/checkpoint-30", 30, 100, False),
        ("/a", "/a", 5, 100, True),
        ("/a", "/b", 30, 100, True),
    ],
)
def test_a_restart_keeps_the_settings_and_a_new_run_only_the_protections(
    trainer, before, after, step, weights, is_new
):
    trainer.start(before, dtype="fp16", about="Public", approve=True, names_home=False).publish(10, 20)
    if is_new:
        with pytest.raises(HomeError, match=f"For a new invite.*To go on.*--home {trainer.home.path}"):
            trainer.start(after, names_home=False).publish(step, weights=weights)
    run = trainer.start(after, names_home=is_new).publish(step, weights=weights)
    assert (run.number, run.dtype, run.about) == ((2, None, "") if is_new else (1, "F16", "Public"))
    assert run.protections.approve


@pytest.mark.parametrize(("folder", "step", "written"), [(None, 1, 7), (None, None, 7), ("/a", 1, 8)])
def test_the_usual_home_is_refused_unless_the_run_is_seen_to_go_on(trainer, folder, step, written):
    trainer.start(folder, names_home=False).publish(step)
    with pytest.raises(HomeError, match="earlier run"):
        trainer.start(folder, names_home=False).publish(step, written=written)


def test_a_new_run_in_the_same_folder_knows_which_checkpoints_are_the_last_runs(trainer):
    trainer.start("/a").publish(12, ends=True)
    assert trainer.start("/a").runs.current.bookmark == Bookmark(7, 7)
    assert trainer.start("/b").runs.current.bookmark == Bookmark()


def test_a_start_that_publishes_nothing_ends_no_run(trainer):
    trainer.start("/a", about="Public").publish(10)
    trainer.start("/mistyped")
    assert trainer.start("/a").publish(10).about == "Public"


def test_int8_is_named_to_resume_and_a_new_run_is_lossless(trainer, capsys):
    trainer.start("/a", quantize="int8", dtype="bf16").publish(0, 5)
    for start in (lambda: trainer.start("/a"), lambda: trainer.start().publish(6)):
        with pytest.raises(InputError, match=r"--quantize int8.*--quantize none"):
            start()
    trainer.start(quantize="int8", approve=True, audit=0.1).publish(6, ends=True)
    trainer.start().publish(7)
    rounded, guarded = (
        "cast to bfloat16 and rounded to int8",
        "approved volunteers only, and at least 10% of rollouts are",
    )
    unguarded = "anyone who has the invite, and the audit is on"
    assert capsys.readouterr().err.splitlines() == [
        f"Run 1 begins. Weights are {rounded}. Prompts go to {unguarded}.",
        f"Run 1 resumes. Weights are {rounded}. Prompts go to {guarded} audited.",
        f"Run 2 begins. Weights are sent lossless. Prompts go to {guarded} audited.",
    ]


def test_protections_last_until_each_is_switched_off(trainer):
    given = {"approve": True, "require_replay": True, "audit": 0.5, "audit_margin": 2.0}
    trainer.start(**given)
    assert trainer.start().runs.protections == Protections(**given)
    trainer.start(audit=0.0)
    assert trainer.start().runs.protections == Protections(approve=True, require_replay=True)
    trainer.start(approve=False)
    assert trainer.start().runs.protections == Protections(require_replay=True)


def test_each_copy_of_a_home_skips_what_may_have_been_signed_and_a_moved_one_nothing(tmp_path, monkeypatch):
    def used(name, seconds):
        monkeypatch.setattr("pulse_p2p.store.numbers.time", SimpleNamespace(time_ns=lambda: seconds * 10**9))
        return Numbers(Home(tmp_path / name), 3).used

    (tmp_path / "home").mkdir()
    assert used("home", 1) == used("home", 2) == 3
    (tmp_path / "home").rename(tmp_path / "moved")
    assert used("moved", 3) == 3
    time.sleep(0.02)  # a file's times move in steps of up to 10 ms
    for name in ("first", "second"):
        shutil.copytree(tmp_path / "moved", tmp_path / name)
    assert used("first", 5) == used("first", 6) == 2004
    assert used("second", 7) == 4004


def test_a_cast_that_the_first_weights_bring_does_not_begin_the_run_again(trainer, capsys):
    runs = trainer.start("/a", quantize="int8").runs
    runs.propose(1, 100, 7)
    runs.settle(1, "BF16")
    begins, cast = capsys.readouterr().err.splitlines()
    assert begins.startswith("Run 1 begins.") and cast == "Weights are cast to bfloat16 and rounded to int8."
