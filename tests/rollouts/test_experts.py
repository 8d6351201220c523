"""A mixture's routed experts: from the engine, over the channel, and through the audit."""

import base64
import io
import itertools
import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pulse_p2p import InputError, Rollout, WaitTimeout, limits, replay
from pulse_p2p.engines.hf import readers
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.engines.model_config import mixture_of
from pulse_p2p.errors import Malformed, Returned
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.work import ROUTED_EXPERTS, Failure, Mixture, Part, Row, Sampling
from pulse_p2p.rollouts.protocol import MESSAGES, PromptExperts, Ready, Results
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.audit.suspicion import EXPERTS, Scores, Thresholds, judge
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.rollouts.trainer.standing import Standing
from pulse_p2p.rollouts.volunteer.reporter import Reporter, TaskOrder
from tests.support.auditing import PROMPT, generate, record_of
from tests.support.batching import row, run
from tests.support.families import (
    FAMILIES,
    HAS_NEW_TRANSFORMERS,
    family_model,
    needs_new_transformers,
    routed_by,
)
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, serving

MIXTURES = [family for family, settings in FAMILIES.items() if "experts" in str(settings)]
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_hidden_layers": 3}


def mixture(model):
    return mixture_of(model.config.get_text_config())


def read(model, each, draft, experts=None):
    part = draft.part() if experts is None else replace(draft.part(), experts=experts.tobytes())
    ((_, reading),) = measure(lambda _: model, each, part, draft.stretches)
    return reading


@pytest.mark.parametrize("family", MIXTURES)
def test_each_row_gets_the_experts_of_a_plain_pass_and_the_audit_follows_them(family):
    shape = mixture(model := family_model(family))
    arrivals = {row(9, 5, n, first=0, routed_experts=shape): 0 for n in (1, 2)}  # one prompt is read for both
    arrivals |= {row(9, 3, 3, first=0): 0, row(1, 3, 4, routed_experts=shape): 2}
    batcher = Batcher(model, 8)
    if not HAS_NEW_TRANSFORMERS and isinstance(batcher.reader, readers.Apart):
        pytest.skip("with this release of transformers, such a volunteer is not asked for them")
    assert readers.notes_experts(batcher.reader)
    for each, draft in run(batcher, arrivals).items():
        if not each.sampling.routed_experts:
            assert not draft.part().experts
            continue
        expected = routed_by(model, [*each.prompt, *draft.part().tokens[:-1]])
        assert np.array_equal(np.sort(shape.array(draft.part().experts)), expected)
        assert (reading := read(model, each, draft)).is_followed and np.nanmin(reading.leads) > -0.01


@pytest.mark.parametrize(
    "kind", [pytest.param(readers.Together, marks=needs_new_transformers), readers.WithPadding, readers.Apart]
)
def test_a_prompt_in_pieces_and_a_row_that_is_read_again_have_each_position_once(kind, monkeypatch):
    shape = mixture(model := family_model("qwen3_moe"))
    monkeypatch.setattr("pulse_p2p.engines.hf.batcher.reader_for", kind)
    monkeypatch.setattr("pulse_p2p.engines.hf.batcher._CPU_PIECE", 16)
    batcher, each = Batcher(model, 8), row(40, 6, routed_experts=shape)

    def interrupt(step):
        if step in (1, 6):  # within the prompt, and after a few tokens
            batcher._shrink()
        return 1

    part = run(batcher, {row(3, 9, 1): 0, each: 0}, interrupt, [])[each].part()
    expected = routed_by(model, [*each.prompt, *part.tokens[:-1]])
    assert np.array_equal(np.sort(shape.array(part.experts)), expected)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_moe", {"num_experts": 16}), ("deepseek_v3", GROUPED)]
)
def test_following_takes_the_large_gaps_out_and_other_experts_fail(family, settings):
    shape = mixture(model := family_model(family, **settings).bfloat16())
    each = row(40, 48, routed_experts=shape)
    draft, model = run(Batcher(model, 8), {each: 0})[each], model.float()
    honest, experts = read(model, each, draft), shape.array(draft.part().experts)
    unaided = read(model, replace(each, sampling=Sampling(48)), draft)
    assert -0.25 < np.nanmin(honest.leads) < 0  # so rounding has chosen other experts somewhere
    assert np.abs(honest.gaps).max() < np.abs(unaided.gaps).max() / 2
    assert isinstance(judge(Scores(), Thresholds(), honest), Scores)
    for wrong in (np.s_[:, -1], np.s_[2:6]):  # one layer, and a few tokens of the prompt
        (forged := experts.copy())[wrong] = (experts[wrong] + 5) % shape.experts
        reading = read(model, each, draft, forged)
        assert judge(Scores(), Thresholds(), reading, reading)[::2] == (EXPERTS, True)


class Channel:
    """A volunteer's reporter in front of the trainer's scheduler, with a task for rows of one long prompt."""

    shape = Mixture(48, 8, 128)

    def __init__(self, rows=3, length=9000):
        self.scheduler, self.sizes, self.waits = Scheduler(lambda: Versions(1, 1, lambda _: 1)), [], []
        self.scheduler.connected(Standing("a"), 1.0)
        self.send(Ready(1, 8, abilities=(ROUTED_EXPERTS,)))
        sampling = Sampling(2, routed_experts=self.shape)
        self.bundle = Bundle(tuple(Row((1,) * length, n, sampling) for n in range(rows)), 9, 1)
        self.scheduler.add([self.bundle], 1.0)
        reporter = Reporter(SigningKey(bytes(32)), self.send, lambda: self.waits.append(sum(self.sizes)))
        self.order = TaskOrder(self.scheduler.poll(1.0)[0].message, reporter.report)

    def send(self, message):
        self.sizes.append(len(frame := MESSAGES.encode(message)))
        self.scheduler.received("a", MESSAGES.decode(frame), 1.0)


def test_a_long_prompts_experts_cross_in_small_messages_and_once_for_all_its_rows():
    channel, random = Channel(), np.random.default_rng(0)
    prompt, last = random.bytes(9000 * 384), random.bytes(384)
    prompts = [prompt, prompt, prompt[:-5000] + random.bytes(5000)]
    for number, own in enumerate(prompts):
        channel.order.report([Part.of(number, [1], [-1.0], version=1, experts=own)])
        channel.order.report([Part.of(number, [1], [-1.0], version=1, experts=last, last=True)])
    assert [draft.part().experts for draft in channel.bundle.drafts] == [own + last for own in prompts]
    assert max(channel.sizes) < limits.MAX_RESULT_BYTES / 10 and sum(channel.sizes) < 1.01 * len(prompt)
    assert max(np.diff(channel.waits)) < 300_000


@pytest.mark.parametrize(
    "message",
    [
        PromptExperts(1, 3, 0, b"x"),
        PromptExperts(1, 0, 0, bytes(4 * 384 + 1)),
        Results((1,), (Part.of(0, [1], [-1.0], version=1),), (bytes(64),)),
        Results((1,), (Part.of(0, [1], [-1.0], version=1, experts=bytes(5 * 384)),), (bytes(64),)),
    ],
)
def test_too_few_or_too_many_experts_are_malformed(message):
    with pytest.raises(Malformed, match="experts"):
        Channel(length=4).send(message)


def test_an_expert_that_the_model_lacks_or_one_named_twice_is_impossible():
    def first(*positions):
        return Mixture(1, 2, 300).first_impossible(np.array(positions, "<u2").tobytes())

    assert first([0, 0], [299, 1]) is None
    assert first([0, 1], [300, 1]) == first([0, 1], [7, 7]) == 1


class Meddler(TransformersEngine):
    """Has `change` alter the experts of each part."""

    def __init__(self, change):
        super().__init__(torch.device("cpu"))
        self.change = change

    def step(self):
        for part in (parts := super().step()):
            part.experts = bytes(map(self.change, part.experts))
        return parts


@pytest.fixture
def swarm(nodes, nobody_is_late):
    publisher = nodes.publisher(files=tiny_tokenizer())
    publisher.publish(model := family_model("qwen3_moe", num_experts=8), 0).result(LONG)
    return SimpleNamespace(publisher=publisher, model=model)


def test_they_come_on_request_signed_and_audited_and_only_from_engines_that_can(nodes, swarm):
    publisher, plain = swarm.publisher, nodes.volunteer(swarm.publisher.invite, "plain")
    serving(publisher, plain)
    plain.engine.abilities -= {ROUTED_EXPERTS}
    worker = parts_of(publisher).gateway.dispatcher.scheduler.workers[plain.id]
    while ROUTED_EXPERTS in worker.abilities:
        generate(publisher, n=1, max_tokens=2)
    assert all(each.audited and each.routed_experts is None for each in generate(publisher))
    with pytest.raises(WaitTimeout, match="no volunteer can follow routed_experts"):
        generate(publisher, routed_experts=True, timeout=0.2)
    with pytest.raises(Exception, match="engine cannot return routed_experts"):
        nodes.client(plain.volunteer).completions.create(
            model="", prompt=PROMPT, extra_body={"routed_experts": True}
        )

    able = nodes.volunteer(publisher.invite, "able")
    for rollout in generate(publisher, routed_experts=True, n=2):
        expected = routed_by(swarm.model, [*PROMPT, *rollout.token_ids[:-1]])
        assert rollout.audited and np.array_equal(np.sort(rollout.routed_experts), expected)
    saved = Rollout(**json.loads(json.dumps(asdict(rollout))))
    assert saved.check_signatures() == [True] and max(replay(swarm.model, saved)) < 0.01
    (forged := saved.routed_experts)[-1, -1, 0] ^= 1
    for packed in (forged, saved.routed_experts[:-1]):
        assert replace(saved, packed_experts=base64.b64encode(packed).decode()).check_signatures() == [False]

    asked = {"model": "", "prompt": PROMPT, "max_tokens": 5}
    more = {"routed_experts": True, "routed_experts_prompt_start": 2, "return_token_ids": True}
    for backend, stream in ((parts_of(publisher).gateway, True), (able.volunteer, False)):
        reply = nodes.client(backend).completions.create(**asked, stream=stream, extra_body=more)
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        expected = routed_by(swarm.model, [*PROMPT, *(n for each in choices for n in each.token_ids)][:-1])
        found = np.load(io.BytesIO(base64.b64decode(choices[-1].routed_experts)))
        assert np.array_equal(np.sort(found), expected[2:])

    publisher.publish(tiny_model(), 1).result(LONG)
    with pytest.raises(InputError, match="not a mixture"):
        generate(publisher, routed_experts=True)


def test_forged_experts_are_never_returned_and_a_rollout_that_moves_has_each_part_signed(nodes, swarm):
    publisher, meddler = swarm.publisher, Meddler(lambda expert: (expert + 1) % 8)
    cheat, honest = (
        nodes.volunteer(publisher.invite, "cheat", meddler),
        nodes.volunteer(publisher.invite, "a"),
    )
    serving(publisher, cheat, honest)
    assert {each.volunteer for each in generate(publisher, routed_experts=True, n=2)} == {honest.id}
    assert record_of(publisher, cheat).failures

    meddler.change = int
    for engine in (meddler, honest.engine):
        engine.step = handing_back(engine)
    (rollout,) = generate(publisher, routed_experts=True, n=1)
    assert rollout.audited and len(rollout.signatures) > 1 and all(rollout.check_signatures())
    expected = routed_by(swarm.model, [*PROMPT, *rollout.token_ids[:-1]])
    assert np.array_equal(np.sort(rollout.routed_experts), expected)


def handing_back(engine):
    """A step with which its cache is full once, after three tokens."""
    step, count = engine.step, itertools.count()
    return lambda: [Failure(each.row, Returned("Full.")) if next(count) == 3 else each for each in step()]
