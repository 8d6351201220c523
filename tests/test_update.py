"""`Follower.update`, with real models over real daemons."""

import pytest
import torch
import transformers

import cuda_ops
from pulse_p2p import LayoutChanged, WaitTimeout
from tests.support.models import cold_load, logits, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG
from tests.support.weights import assert_same, clone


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


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("tied", [True, False])
def test_logits_after_several_patches_equal_a_cold_load(nodes, pair, tmp_path, monkeypatch, tied, kernel):
    if kernel:
        pytest.importorskip("triton")
    if kernel and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    scatter, scattered = cuda_ops.scatter, []
    monkeypatch.setattr(cuda_ops, "scatter", lambda *a: scattered.append(scatter(*a, kernel=kernel)))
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
    pair[1].wait(pair[0].publish(torch.compile(trainer)).result(LONG), LONG)
    assert_same(nodes.weights(pair[1]), rounded(trainer))
