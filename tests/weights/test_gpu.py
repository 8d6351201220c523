"""Between a GPU and the host: on a real one if there is one, and otherwise on a mock. Needs no hivemind."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from benchmark.gpu import cases

import cuda_ops
import pulse_p2p
from cuda_ops import upload
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.codec import checksum
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.errors import MachineError
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.updates import binding, sites
from pulse_p2p.versions.author import Author
from pulse_p2p.weights import gpu_copy
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.feed import Feed
from pulse_p2p.weights.replica import Replica
from tests import ROOT
from tests.support import forks
from tests.support.grid import Grid, MatrixRun
from tests.support.replicas import replica_tensor
from tests.support.weights import Run, assert_same, clone, noise

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture
def driver(monkeypatch):
    """Pins up to `limit` bytes. Without a GPU, a copy that does not block happens as late as it may."""
    state = SimpleNamespace(limit=1 << 40, pinned=0, queued=[])
    empty, copy = torch.empty, torch.Tensor.copy_

    def allocate(*shape, pin_memory=False, **options):
        tensor = empty(*shape, pin_memory=pin_memory and HAS_GPU, **options)
        if pin_memory and state.pinned + tensor.nbytes > state.limit:
            raise RuntimeError("CUDA error: out of memory\nmore words")
        state.pinned += tensor.nbytes * pin_memory
        return tensor

    def queue(target, source, non_blocking=False):
        return state.queued.append([target, source]) if non_blocking else copy(target, source)

    def record_event():
        def synchronize(due=tuple(state.queued)):
            for pair in filter(None, due):
                copy(*pair), pair.clear()

        return SimpleNamespace(synchronize=synchronize)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(upload, "PIECE", 1000)
    if not HAS_GPU:
        monkeypatch.setattr(torch.Tensor, "copy_", queue)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=record_event)
        )
    upload._buffers.cache_clear()
    yield state
    upload._buffers.cache_clear()


def relayed(tensor):
    upload.relay(tensor, target := torch.zeros_like(tensor, device=DEVICE))
    torch.cuda.current_stream(DEVICE).record_event().synchronize()
    return target


def test_uploads_of_any_size_go_through_the_same_small_buffers(driver):
    for count in (0, 1, 500, 501, 30_001):
        assert_same({"w": relayed(tensor := noise(torch.bfloat16, (count,)))}, {"w": tensor})
    assert driver.pinned == 2 * upload.PIECE


def test_a_driver_that_refuses_to_pin_only_makes_uploads_slower(driver):
    driver.limit, tensor = 0, noise(torch.int32, (5000,))
    with pytest.warns(UserWarning, match=r"cannot be pinned \(CUDA error: out of memory\)"):
        assert_same({"w": relayed(tensor)}, {"w": tensor})
        changes = cuda_ops.pack([("w", 0, torch.tensor([1]).int(), torch.tensor([7.0]))], pin=True)
    cuda_ops.scatter(changes, [("w", target := torch.zeros(2, device=DEVICE))])
    assert target.tolist() == [0, 7]


class Trainer:
    """A replica that follows fp32 weights on the device, through a copy there."""

    def __init__(self, wanted=True):
        self.run, self.replica, self.gpu_copy, self.version = (
            Run(3, 3000, 1e-4),
            Replica(),
            gpu_copy.GpuCopy(wanted),
            0,
        )

    def capture(self):
        weights = {name: tensor.to(DEVICE) for name, tensor in self.run.master.items()}
        return self.gpu_copy.capture(TensorSource(weights, Cast("BF16")), self.replica, self.version)

    def commit(self, capture):
        capture.mend()
        self.version += 1
        capture.commit(self.version)
        assert_same({name: replica_tensor(self.replica, name) for name in self.run.master}, self.run.weights)

    def step(self):
        self.run.step()
        self.commit(self.capture())

    @property
    def has_copy(self):
        return bool(self.gpu_copy._blocks)


def test_steps_that_merge_cost_only_their_changes(monkeypatch):
    (trainer := Trainer()).step()
    with monkeypatch.context() as patched:
        for whole_blocks in (Capture, TensorSource):
            patched.setattr(whole_blocks, "read", None)
        patched.delattr("pulse_p2p.codec.change._compare")
        trainer.run.master["layers.0.weight"].neg_()  # so this one is dense
        for _ in range(3):
            trainer.run.step()
            capture = trainer.capture()
    assert not capture.fresh
    trainer.commit(capture)
    assert not capture.fresh


def test_a_copy_of_codes_rounds_as_the_host_does(monkeypatch):
    run, grid = MatrixRun(2, (1500, 3008)), Grid()
    author = Author(Credentials.found(key := SigningKey(bytes(32)), key, "", b""), key, None, True)
    author.is_on_grid = True
    for merged in (1, 1, 2):
        for _ in range(merged):
            expected = grid.served(run.step())
            weights = {name: tensor.to(DEVICE) for name, tensor in run.master.items()}
            capture = author.capture(TensorSource(weights, Cast("BF16")))
        capture.mend()
        author.write(capture, None, {})
        assert_same({name: replica_tensor(author.replica, name) for name in weights}, expected)
        monkeypatch.setattr("pulse_p2p.codec.grid._readable", None)


@pytest.mark.parametrize("seed", range(20))
def test_two_changes_as_one_are_the_difference_of_the_ends(seed):
    random = np.random.default_rng(seed)
    old, middle, new = random.integers(0, 1 + seed % 4, (3, 300), np.uint16)
    both, expected = compare(old, middle).then(compare(middle, new), old), compare(old, new)
    assert (both.positions.tolist(), both.values.tolist()) == (
        expected.positions.tolist(),
        expected.values.tolist(),
    )
    for first, second in (
        (Change(None, middle), compare(middle, new)),
        (compare(old, middle), Change(None, new)),
    ):
        first.then(second, old).write(result := old.copy())
        assert result.tolist() == new.tolist()


@pytest.mark.parametrize("merging", [False, True])
def test_damage_to_the_replica_is_noticed_and_mended(caplog, merging):
    (trainer := Trainer()).step()
    trainer.replica.tensor(trainer.replica.layout.specs["layers.1.weight"])[[5, 77, 900]] ^= 0x100
    if merging:
        trainer.run.step()
        trainer.capture()
    trainer.step()
    assert caplog.text.count("layers.1.weight was damaged") == 1
    trainer.step()
    assert caplog.text.count("damaged") == 1


def test_damage_that_the_copy_can_no_longer_mend_is_not_signed():
    (trainer := Trainer()).step()
    trainer.replica.tensor(trainer.replica.layout.specs["layers.1.weight"])[5] ^= 0x100
    waiting = trainer.capture()
    trainer.run.step()
    trainer.capture()
    with pytest.raises(MachineError, match="damaged"):
        waiting.mend()
    trainer.step()


def test_the_copy_waits_for_the_optimizer_and_yields_to_training(monkeypatch, caplog):
    spare, model = [10**9], 3 * 3000 * 2
    monkeypatch.setattr(gpu_copy, "spare_memory", lambda _: spare[0])
    trainer = Trainer(wanted=None)
    for _ in range(4):  # evaluations
        trainer.commit(trainer.capture())
    trainer.run.step()
    for _ in range(3):  # one step, and evaluations that merge with it
        capture = trainer.capture()
    trainer.commit(capture)
    assert not trainer.has_copy
    trainer.step()
    assert trainer.has_copy
    for spare[0], has_copy in ((model, True), (model - 1, False), (10**9, False)):
        trainer.step()
        assert trainer.has_copy == has_copy
    assert caplog.text.count("GPU memory is short") == 1


def test_a_peak_that_was_reset_still_counts(monkeypatch):
    spares = iter([10**9, 1000, 10**9, 10**9, 10**9])
    monkeypatch.setattr(gpu_copy, "spare_memory", lambda _: next(spares))
    trainer = Trainer(wanted=None)
    for _ in range(5):
        trainer.step()
    assert not trainer.has_copy


@pytest.mark.parametrize("steps_before", [0, 1])
def test_running_out_of_memory_for_the_copy_loses_no_step(monkeypatch, steps_before):
    def full(*_):
        raise torch.OutOfMemoryError

    trainer = Trainer()
    for _ in range(steps_before):
        trainer.step()
    real = TensorSource.on_device
    callers = lambda: {frame.f_code.co_name for frame in (sys._getframe(2), sys._getframe(3))}  # noqa: E731
    monkeypatch.setattr(TensorSource, "on_device", lambda *a: real(*a) if "read" in callers() else full())
    trainer.step()
    assert not trainer.has_copy


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_weights_are_read_as_they_were_at_the_call_on_any_stream():
    old = {str(n): torch.zeros(1 << 22, device=DEVICE) for n in range(8)}
    new, patched = clone(old), {name: tensor + 5 for name, tensor in old.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for tensor in new.values():
            tensor[::100] = 1
        patch = pulse_p2p.diff(old, new)
        torch.cuda._sleep(10**9)
        for tensor in patched.values():
            tensor.zero_()
        pulse_p2p.apply(patched, patch)
    torch.cuda.synchronize()
    assert_same(patched, new)


def test_every_reader_of_a_callers_tensors_waits_for_their_device_first(monkeypatch):
    class Late(torch.Tensor):
        """Seems to be on a GPU to whoever waits, and gets its values only then."""

        @property
        def device(self):
            return torch.device(
                "cuda" if sys._getframe(1).f_globals["__name__"].endswith("devices") else "cpu"
            )

    def late(values):
        queued.append((tensor := torch.full_like(values, -1).as_subclass(Late), values))
        return {"w": tensor}

    queued, old, new = [], torch.zeros(100), torch.arange(100.0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: torch.Tensor.copy_(*queued.pop()))
    patch = pulse_p2p.diff({"w": old}, late(new))
    pulse_p2p.apply(tensors := late(old), patch)
    assert tensors["w"].tolist() == new.tolist()


class Follower:
    """A feed with one module, and a replica whose changes it is given."""

    def __init__(self, size=2_000_000):
        self.model = torch.nn.Linear(size // 1000, 1000, device=DEVICE, dtype=torch.bfloat16)
        self.weights = {name: tensor.cpu().clone() for name, tensor in self.model.state_dict().items()}
        self.replica, self.feed, self.version = Replica(), Feed(), 0
        self.step(0)
        self.feed.copy(self.model, self.replica, 1)

    def step(self, share):
        random = torch.Generator().manual_seed(self.version)
        for tensor in self.weights.values():
            tensor[torch.rand(tensor.shape, generator=random) < share] *= -1
        capture = Capture.take(TensorSource(self.weights), self.replica, self.version)
        intake = self.feed.intake(capture.layout)
        for block in capture.layout.blocks if intake else ():
            change = capture.changes[block.key]
            intake.add([(block, change, checksum.difference(self.replica.read(block), change, block.start))])
        self.version += 1
        capture.commit(self.version)
        self.feed.add(self.version, capture.layout, intake)

    def scattered(self):
        if version := self.feed.scatter(self.model):
            assert version == self.version
            assert_same(self.model.state_dict(), self.weights)
        return bool(version)


def memory_files():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [512 * link.stat().st_blocks for link in links if "memfd:pulse" in os.readlink(link)]


def test_the_backlog_stays_within_its_share_and_is_freed_once_taken(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda-forge's Python
    before, follower = memory_files(), Follower(size=8_000_000)
    for steps, share, fits in (
        (4, 0.01, True),
        (1, 0, True),
        (5, 0.01, False),
        (1, 0.05, False),
        (1, 1, False),
    ):
        for _ in range(steps):
            follower.step(share)
            assert sum(memory_files()) - sum(before) <= 16_000_000 / 8
        assert follower.scattered() == fits
        follower.feed.copy(follower.model, follower.replica, follower.version)
        assert len(memory_files()) <= len(before)


@pytest.mark.parametrize(("spare", "uploads_in_the_pause"), [(10**9, 0), (1000, 2)])
def test_changes_are_uploaded_before_the_pause_if_there_is_room(monkeypatch, spare, uploads_in_the_pause):
    monkeypatch.setattr(binding, "spare_memory", lambda _: spare)
    monkeypatch.setattr(sites, "is_on_host", lambda _: False)
    follower, in_torch, left = Follower(), binding._in_torch, []
    follower.feed.stage = partial(follower.feed._bindings[follower.model].upload, device=DEVICE)
    follower.step(0.01), follower.step(0.01)
    monkeypatch.setattr(binding, "_in_torch", lambda changes: left.append(changes) or in_torch(changes))
    assert follower.scattered() and len(left) == uploads_in_the_pause


def dry_run(case, setup=""):
    """Of the whole job, without the packages that only a node needs."""
    absent = ["fastapi", "hivemind", "miniupnpc", "platformdirs", "pydantic", "starlette", "uvicorn"]
    code = f"import sys, runpy; sys.modules.update(dict.fromkeys({absent}))\n{setup}\n"
    code += "runpy.run_module('benchmark.gpu', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": "scripts", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    command = [*forks.prefix("torch"), sys.executable, "-c", code, "--case", case]
    done = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)
    assert "| every rollout passes |  |  |  | ok |" in done.stdout, done.stdout + done.stderr
    return done.returncode, [line.split(" | ")[0] for line in done.stdout.splitlines() if "FAILED" in line]


@pytest.mark.slow
def test_the_whole_job_runs_in_the_interpreter():
    assert dry_run("experts") == (0, [])


@pytest.mark.slow
def test_the_job_goes_on_after_a_stage_has_failed():
    assert dry_run("int8", "from benchmark.gpu.job import Job; del Job.warm_up") == (1, ["| warm_up"])


@pytest.mark.parametrize(("free", "layers"), [(80e9, 32), (24e9, 6), (12e9, 1)])
def test_the_job_takes_as_many_layers_as_fit_the_card(monkeypatch, free, layers):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    monkeypatch.setattr(cases, "free_memory", lambda: 100e9)
    case = cases.CASES["bf16"].fitted(DEVICE)
    assert (case.shape["num_hidden_layers"], case.has_targets) == (layers, layers == 32)
