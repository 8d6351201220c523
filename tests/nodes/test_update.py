"""`Follower.update`, with real models over real daemons."""

import sys
from functools import partial

import pytest
import torch
import transformers

import cuda_ops
from pulse_p2p import LayoutChanged, MachineError, WaitTimeout
from pulse_p2p.checkpoints.tensors import TensorSource, to_numpy
from pulse_p2p.codec import checksum
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.updates import sites
from tests.support.models import cold_load, logits, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG
from tests.support.weights import assert_same, bits, clone, noise

INTERPRETING = sys.platform == "linux" and not torch.cuda.is_available()


@pytest.fixture
def pair(nodes):
    publisher = nodes.publisher(dtype=torch.bfloat16, files=tiny_tokenizer())
    return publisher, nodes.follower(publisher.invite, "a")


def step(pair, trainer):
    publisher, follower = pair
    train(trainer, publisher.version)
    return follower.wait(publisher.publish(trainer).result(LONG), LONG)


def rounded(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("route", ["host", "torch", "triton"])
@pytest.mark.parametrize("tied", [True, False])
def test_logits_after_several_patches_equal_a_cold_load(nodes, pair, tmp_path, monkeypatch, tied, route):
    if route == "triton" and not INTERPRETING:
        pytest.skip("needs Triton's interpreter")
    scatter, scattered = sites.Sites.scatter, []
    monkeypatch.setattr(sites.Sites, "scatter", lambda *given: scattered.append(scatter(*given)))
    monkeypatch.setattr(sites, "is_on_host", lambda _: route == "host")
    monkeypatch.setattr(cuda_ops, "scatter", partial(cuda_ops.scatter, kernel=route == "triton"))
    follower, trainer = pair[1], tiny_model(tied=tied)
    tiny_model(tied=tied, seed=1).save_pretrained(tmp_path / "other")
    model = cold_load(tmp_path / "other")
    step(pair, trainer)
    assert follower.update(model) == 1
    first = logits(model)
    for versions_between_updates in (1, 3, 1):
        version = [step(pair, trainer) for _ in range(versions_between_updates)][-1]
        assert follower.update(model) == version
    assert len(scattered) == 5

    trainer.save_pretrained(tmp_path / "trainer-saved")
    assert not torch.equal(logits(model), first)
    assert torch.equal(logits(model), logits(cold_load(tmp_path / "trainer-saved")))
    assert torch.equal(logits(model), logits(cold_load(nodes.export(follower))))
    assert nodes.events["trainer"][0]["full_bytes"] == 2 * sum(p.numel() for p in trainer.parameters())


def test_the_export_is_a_model_folder_in_the_published_dtype(nodes, pair):
    step(pair, tiny_model())
    folder = nodes.export(pair[1])
    assert transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == torch.bfloat16
    assert (
        transformers.AutoTokenizer.from_pretrained(folder)("hi").input_ids == tiny_tokenizer()("hi").input_ids
    )


def test_each_module_is_followed_by_itself_and_cast_to_its_dtype(pair):
    follower, trainer = pair[1], tiny_model()
    wide, narrow = tiny_model(seed=1), tiny_model(seed=2).bfloat16()
    for turn in range(4):
        step(pair, trainer)
        follower.update(wide)
        if turn % 3 == 0:
            follower.update(narrow)
    assert_same(narrow.state_dict(), rounded(trainer))
    assert_same(wide.state_dict(), {name: tensor.float() for name, tensor in rounded(trainer).items()})


def test_a_module_that_was_converted_or_left_far_behind_gets_a_full_copy(pair):
    follower, trainer, model = pair[1], tiny_model(), tiny_model(seed=1).bfloat16()
    step(pair, trainer)
    follower.update(model)
    model.to(torch.float8_e5m2).bfloat16()
    step(pair, trainer)
    follower.update(model)
    assert_same(model.state_dict(), rounded(trainer))
    for seed in range(3, 8):  # everything changes, so the queue of changes overflows
        trainer = tiny_model(seed=seed)
        step(pair, trainer)
    follower.update(model)
    assert_same(model.state_dict(), rounded(trainer))


def test_other_names_shapes_or_ties_are_refused_untouched(pair):
    follower = pair[1]
    with pytest.raises(WaitTimeout):
        follower.update(tiny_model(), timeout=0.1)
    step(pair, tiny_model(tied=False))
    followed = tiny_model(tied=False)
    follower.update(followed)

    def refused(model):
        before = clone(model.state_dict())
        with pytest.raises(LayoutChanged):
            follower.update(model)
        assert_same(model.state_dict(), before)

    for model in (tiny_model(tied=False, layers=1), tiny_model(tied=False, layers=3), tiny_model(tied=True)):
        refused(model)
    step(pair, tiny_model(tied=False, layers=3))
    refused(followed)


def test_a_compiled_model_is_published_under_plain_names(nodes, pair):
    trainer = tiny_model()
    pair[1].wait(pair[0].publish(torch.compile(trainer, backend="eager")).result(LONG), LONG)
    assert_same(nodes.weights(pair[1]), rounded(trainer))


def test_a_scatter_that_goes_wrong_is_caught_by_the_checksum(pair, monkeypatch, caplog):
    follower, trainer, model = pair[1], tiny_model(), tiny_model(seed=1).bfloat16()
    step(pair, trainer)
    follower.update(model)
    step(pair, trainer)
    follower.update(model)
    assert "differs from the replica" not in caplog.text

    scatter = sites.Sites.scatter

    def off_by_a_bit(*given):
        scatter(*given)
        bits(model.model.norm.weight)[6] ^= 1

    monkeypatch.setattr(sites.Sites, "scatter", off_by_a_bit)
    step(pair, trainer)
    assert follower.update(model) == 3
    assert "model.norm.weight differs from the replica" in caplog.text
    assert_same(model.state_dict(), rounded(trainer))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_the_hosts_checksum_is_the_devices_and_follows_a_change(dtype):
    old, new = noise(dtype, (5000,)), noise(dtype, (5000,))
    new[1000::7] = noise(dtype, (5000,), 1)[1000::7]
    before, after = cuda_ops.checksum([old, new])
    old, new = to_numpy(old), to_numpy(new)
    assert (checksum.of(old[:1000], 0) + checksum.of(old[1000:], 1000)) % 2**64 == before != after
    for change in (compare(old[1000:], new[1000:]), Change(None, new[1000:])):
        assert (before + checksum.difference(old[1000:], change, 1000)) % 2**64 == after


def test_with_a_device_copy_only_changes_are_read(nodes, monkeypatch):
    diff, read, changes, reads = cuda_ops.diff, TensorSource.read, TensorSource.changes, []
    monkeypatch.setattr(cuda_ops, "diff", lambda pairs: diff(pairs, kernel=INTERPRETING))
    monkeypatch.setattr(TensorSource, "read", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(TensorSource, "changes", lambda *arguments: reads.append(1) or changes(*arguments))
    publisher = nodes.publisher(dtype=torch.bfloat16, gpu_copy=True)
    pair, trainer = (publisher, nodes.follower(publisher.invite, "a")), tiny_model(layers=1, width=32)

    def reads_in_a_step():
        reads.clear()
        step(pair, trainer)
        count = len(reads)
        assert_same(nodes.weights(pair[1]), rounded(trainer))
        return count

    assert [reads_in_a_step() > 0 for _ in range(3)] == [True, False, False]
    # The copy moves on, and the replica does not.
    with monkeypatch.context() as patched, pytest.raises(MachineError, match="nonexistent"):
        patched.setattr(
            parts_of(publisher).author._archive,
            "save_patch",
            lambda *_, **__: open("/nonexistent/disk").close(),
        )
        step(pair, trainer)
    assert [reads_in_a_step() > 0 for _ in range(2)] == [False, False]
    assert {via for _, via in nodes.vias("a")[1:]} == {"patch"}


def test_a_replica_that_is_damaged_behind_a_device_copy_is_mended_before_it_is_signed(nodes, caplog):
    publisher = nodes.publisher(dtype=torch.bfloat16, gpu_copy=True)
    pair, trainer = (publisher, nodes.follower(publisher.invite, "a")), tiny_model()
    step(pair, trainer)
    replica = parts_of(publisher).author.replica
    replica.tensor(replica.layout.specs["model.norm.weight"])[3] ^= 0x400
    for _ in range(2):
        step(pair, trainer)
        assert_same(nodes.weights(pair[1]), rounded(trainer))
    assert caplog.text.count("model.norm.weight was damaged") == 1
    assert nodes.vias("a")[1:] == [(2, "patch"), (3, "patch")]
