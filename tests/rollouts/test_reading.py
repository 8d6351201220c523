"""The audit reads any model a layer at a time, and keeps out of training's way. No swarm takes part."""

import copy
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.live import LiveModel
from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.engines.hf.decoder import Decoder
from pulse_p2p.engines.hf.deferred import Deferred
from pulse_p2p.limits import GIB
from pulse_p2p.records.work import GUMBEL, Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit import room
from pulse_p2p.rollouts.trainer.audit.layered import LayeredModel
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.audit.reader import Reader, Sample
from pulse_p2p.rollouts.trainer.audit.room import CPU, Evicted, Room, Rooms
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch
from tests.support.families import FAMILIES, family_model, nudge
from tests.support.models import logits, tiny_model

CARD = torch.device("cuda", 0)


def published(*models):
    """The description of these versions, a function that reads their tensors, and a count of its calls."""
    versions, reads = {}, Counter()
    for version, model in enumerate(models, 1):
        naming = (live := LiveModel(model)).name(Vetter(), None)
        source = live.cast(naming, Cast())
        versions[version] = {
            spec.name: to_torch(source.read(spec.blocks()[0]), spec.dtype).view(spec.shape).clone()
            for spec in source.layout.tensors
        }

    def read(version, name):
        reads[version, name] += 1
        return versions[version][name]

    manifest = SimpleNamespace(layout=1, files=1)
    info = SimpleNamespace(files=lambda: naming.files, served=source.layout, version=1, manifest=manifest)
    return info, read, reads


def sample(prompt, tokens, *turns):
    stretches = [Stretch(start, "a", version, not start, GUMBEL) for start, version in turns or [(0, 1)]]
    drawn = Part.of(0, range(60, 60 + tokens), [0.0] * tokens)
    return Sample(Row(tuple(range(prompt)), 1, Sampling(tokens)), drawn, stretches)


def gaps(model_at, each, **more):
    found = measure(model_at, each.row, each.whole, each.stretches, **more)
    return [gap for measured in found for gap in measured.reading.gaps.tolist()]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_reads_as_its_whole_model_does(family):
    nudge(later := copy.deepcopy(model := family_model(family)), 0.5)
    info, read, _ = published(model, later)
    layered, samples = (
        LayeredModel(info, read),
        [sample(3, 4), sample(20, 7, (0, 1), (3, 2)), sample(2, 3, (0, 2))],
    )
    jobs = [partial(gaps, layered.at, each, decoder_of=partial(Decoder, piece=16)) for each in samples]
    for each, found in zip(samples, layered.run(jobs, CPU, torch.float32), strict=True):
        assert found == pytest.approx(gaps({1: model, 2: later}.get, each), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_so_does_an_adapter(family, settings):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(family_model(family), config)
    info, read, _ = published(model)
    random, layered = torch.get_rng_state(), LayeredModel(info, read)
    (found,) = layered.run([lambda: logits(layered.at(1))], CPU, torch.float32)
    torch.testing.assert_close(found, logits(model), atol=1e-4, rtol=0)
    assert torch.equal(random, torch.get_rng_state())  # which is the trainer's


def test_one_layer_is_held_at_a_time_and_read_once_for_all_rollouts():
    info, read, reads = published(model := tiny_model(layers=3, tied=False).bfloat16())
    layered, held = LayeredModel(info, read), set()

    def look():
        names = (name for name, each in layered.model.named_parameters() if not isinstance(each, Deferred))
        held.add(frozenset(".".join(name.split(".")[:3]) for name in names))

    assert not reads
    samples = [sample(2 + n, 9) for n in range(6)]
    found = layered.run([partial(gaps, layered.at, each) for each in samples], CPU, torch.float32, look)
    assert found[5] == pytest.approx(gaps(lambda _: model.float(), samples[5]), abs=0.02)
    assert {len(each) for each in held} == {1} and len(held) == 5
    assert {count for (_, name), count in reads.items() if name != "model.norm.weight"} == {1}
    assert all(isinstance(each, Deferred) for each in layered.model.parameters())


def test_a_trainers_other_threads_do_not_notice_that_it_is_built(monkeypatch):
    info, read, _ = published(tiny_model().bfloat16())
    init, seen = transformers.LlamaForCausalLM.__init__, []

    def meanwhile():
        own = tiny_model()
        seen.append((own.dtype, own.device, own.lm_head.weight is own.model.embed_tokens.weight))

    def build(*given):
        monkeypatch.undo()
        (other := threading.Thread(target=meanwhile)).start()
        other.join()
        init(*given)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "__init__", build)
    assert LayeredModel(info, read).served == torch.bfloat16
    assert seen == [(torch.float32, CPU, True)]


@pytest.fixture
def card(monkeypatch):
    """Of 80 GiB, as torch would report it. Others hold 2."""
    state = SimpleNamespace(allocated=20 * GIB, reserved=24 * GIB, peak=24 * GIB)
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "mem_get_info": lambda _: (78 * GIB - state.reserved, 80 * GIB),
        "memory_allocated": lambda _: state.allocated,
        "memory_reserved": lambda _: state.reserved,
        "max_memory_reserved": lambda _: state.peak,
    }.items():
        monkeypatch.setattr(room.torch.cuda, name, value)
    return state


def test_it_takes_gpu_memory_that_training_has_never_needed_or_has_lent(card):
    def best(rooms):
        return next(rooms.offers(16 * GIB, GIB))

    (rooms := Rooms(None)).published()
    assert best(rooms).device == best(Rooms(CARD)).device == CPU  # no step has shown training's peak yet
    stopgap = best(rooms)
    with rooms.lent():
        borrowed = best(rooms)
        with pytest.raises(Evicted), rooms.using(stopgap):
            pass
    assert borrowed == Room(CARD, 8 * GIB, is_borrowed=True)
    with pytest.raises(Evicted), rooms.using(borrowed):
        pass

    rooms.published()
    card.peak = 70 * GIB
    assert best(rooms) == Room(CARD, 3 * GIB)
    with pytest.raises(Evicted), rooms.using(best(rooms)):
        raise torch.OutOfMemoryError
    assert best(rooms).bytes == 1.5 * GIB
    card.peak = 77 * GIB
    assert best(rooms).bytes < 0


def test_training_goes_on_only_once_its_memory_is_back_and_no_other_thread_can_lend_it(card):
    (rooms := Rooms(None)).published()
    has_begun, order = threading.Event(), []

    def audit():
        with rooms.lent():
            assert next(rooms.offers(GIB, 0)).is_borrowed == bool(order)
        if order:
            with pytest.raises(Evicted), rooms.using(Room(CARD, GIB, is_borrowed=True)) as check:
                has_begun.set()
                try:
                    while True:
                        check()
                finally:
                    order.append("given back")

    (thread := threading.Thread(target=audit)).start()
    thread.join()
    with rooms.lent():
        order.append("lent")
        (thread := threading.Thread(target=audit)).start()
        assert has_begun.wait(60)
    assert order == ["lent", "given back"]


def test_where_a_gpu_runs_out_it_goes_on_in_smaller_pieces_and_at_last_on_the_host(card, monkeypatch):
    info, read, _ = published(model := tiny_model())
    (rooms := Rooms(None)).published()
    run, tried, samples = LayeredModel.run, [], [sample(90, 30)] * 8

    def overfull(layered, jobs, device, *more):
        tried.append((device.type, len(jobs)))
        if device == CARD:
            raise torch.OutOfMemoryError
        return run(layered, jobs, device, *more)

    monkeypatch.setattr(LayeredModel, "run", overfull)
    with rooms.lent():
        found, _ = Reader(SimpleNamespace(tensor=read), rooms, None).read(info, samples)
    assert (tried[0], tried[-2], tried[-1]) == (("cuda", 8), ("cuda", 1), ("cpu", 8))
    assert found[7][0].reading.gaps.tolist() == pytest.approx(gaps(lambda _: model, samples[7]), abs=1e-3)
