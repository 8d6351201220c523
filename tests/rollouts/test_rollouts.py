"""Rollouts from real engines, over real daemons."""

import itertools
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import pulse_p2p
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.errors import Untrusted
from pulse_p2p.net.stream import Hello, Stream, framed
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.nodes.options import GuestOptions
from pulse_p2p.nodes.seed import start_seed
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records import wire
from pulse_p2p.records.keys import Membership, SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.records.work import Row, Sampling, scored
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.rollouts.volunteer.orders import Order
from tests.support.auditing import record_of, seasoned
from tests.support.models import cold_load, logprobs_of, spanning_logprobs, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, Nodes, eventually, only_through, serving

pytestmark = pytest.mark.slow

PROMPT = [40, 41, 42, 43]


class Meddled(TransformersEngine):
    """Passes each step's parts through `meddle`."""

    def __init__(self, meddle):
        super().__init__(torch.device("cpu"))
        self.meddle, self.steps = meddle, itertools.count()

    def step(self):
        return self.meddle(next(self.steps), super().step())


class Paused(Meddled):
    """Stops before it reports its fourth token, until it is let go or the test ends."""

    def __init__(self):
        super().__init__(self._pause)
        self.stopped, self.go = threading.Event(), threading.Event()

    def _pause(self, step, parts):
        if step == 3:
            self.stopped.set()
            self.go.wait(LONG)
        return parts


def trainer(nodes, **options):
    publisher, model = nodes.publisher(dtype=torch.bfloat16, files=tiny_tokenizer(), **options), tiny_model()
    publisher.publish(model, 0).result(LONG)
    return publisher, model


def paused(nodes, publisher):
    volunteer = nodes.volunteer(publisher.invite, "paused", Paused())
    nodes.callback(volunteer.engine.go.set)
    serving(publisher, volunteer)
    return volunteer


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with ExitStack() as stack:
        nodes = stack.enter_context(Nodes(tmp_path_factory.mktemp("rollouts")))
        publisher, _ = trainer(nodes)
        volunteers = [nodes.volunteer(publisher.invite, name) for name in "ab"]
        serving(publisher, *volunteers)
        yield publisher, volunteers, cold_load(nodes.export(volunteers[0].follower)).float()


def test_rollouts_come_in_order_with_their_text_logprobs_and_version(swarm):
    (publisher, volunteers, model), tokenizer = swarm, tiny_tokenizer()
    chat = [{"role": "user", "content": "Hi"}]
    rollouts = publisher.generate(["one", torch.tensor(PROMPT), chat], n=30, max_tokens=8)
    prompts = [tokenizer("one").input_ids, PROMPT, tokenizer("user: Hi\nassistant:").input_ids]
    assert [rollout.prompt_ids for rollout in rollouts] == [ids for ids in prompts for _ in range(30)]
    for rollout in rollouts:
        assert rollout.text == tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
        assert rollout.logprobs == pytest.approx(
            logprobs_of(model, rollout.prompt_ids, rollout.token_ids), abs=0.4
        )
        assert rollout.finish_reason == ("stop" if rollout.token_ids[-1] == 256 else "length")
        assert (rollout.version, rollout.step, rollout.superseded) == (1, 0, False)
    assert len({tuple(rollout.token_ids) for rollout in rollouts}) > 80
    assert {v.id for v in publisher.volunteers if v.tokens_per_second} <= {each.id for each in volunteers}


def test_a_seed_belongs_to_its_rollout(swarm):
    def drawn(seed):
        rollouts = swarm[0].generate(PROMPT, n=3, max_tokens=12, seed=seed, batch_size=1)
        return [rollout.token_ids for rollout in rollouts]

    first, second, third = drawn([5, 6, 5])
    assert first == third != second
    assert drawn(1) == drawn(1) != drawn(2)


def test_a_rollout_ends_at_its_stop_string(swarm):
    (whole,) = swarm[0].generate("one", max_tokens=60, seed=3)
    stop = next(character for character in whole.text[3:] if character.isalnum() and character.isascii())
    (cut,) = swarm[0].generate("one", max_tokens=60, seed=3, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)] != whole.token_ids


@pytest.mark.parametrize(
    ("prompts", "settings", "words"),
    [
        ([257], {}, "below 257"),
        ([None], {}, "text, token ids or chat messages"),
        ("a", {"max_tokens": 128}, "context of 128"),
        ("a", {"n": 0}, "n: "),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"n": 2, "seed": [1]}, "each of the 2 rollouts"),
        ("a", {"batch_size": 129}, "batch_size"),
        ("a", {"max_staleness": -1}, "max_staleness"),
        ("a", {"timeout": 0}, "timeout"),
    ],
)
def test_a_bad_request_says_why(swarm, prompts, settings, words):
    with pytest.raises(pulse_p2p.InputError, match=words):
        swarm[0].generate(prompts, **{"max_tokens": 2} | settings)


def test_without_volunteers_a_request_waits_says_why_and_times_out(nodes, caplog, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.trainer.dispatcher._QUIET_SECONDS", 0)
    publisher, _ = trainer(nodes)
    with pytest.raises(TimeoutError, match=r"within 0\.2 s: no volunteer is connected"):
        publisher.generate(PROMPT, max_tokens=2, timeout=0.2)
    waiting, hopeless = (publisher.submit(PROMPT, max_tokens=2, min_version=v) for v in (1, 9))
    eventually(lambda: "Rollouts are waiting: no volunteer is connected" in caplog.text)
    nodes.volunteer(publisher.invite, "late")
    assert waiting.result(LONG)[0].version == 1
    publisher.close(0)
    assert isinstance(hopeless.exception(0), pulse_p2p.Closed)


@pytest.mark.parametrize("fault", ["leaves", "hangs"])
def test_a_volunteer_that_fails_midway_costs_a_retry(nodes, fault):
    publisher, _ = trainer(nodes)
    good = nodes.volunteer(publisher.invite, "good")
    publisher.generate(PROMPT, max_tokens=8)  # so that its speed is known
    bad = paused(nodes, publisher)
    pending = publisher.submit(PROMPT, n=64, max_tokens=8, seed=1)
    assert bad.engine.stopped.wait(LONG)
    if fault == "leaves":
        bad.follower.close()
    rollouts = pending.result(LONG)
    assert len(rollouts) == 64
    assert {rollout.volunteer for rollout in rollouts if len(rollout.token_ids) > 3} == {good.id}


def test_a_stream_flows_as_it_is_drawn_and_outlives_its_volunteer(nodes):
    publisher, model = trainer(nodes)
    first, client = paused(nodes, publisher), nodes.client(parts_of(publisher).gateway.for_api(LONG, None))
    seasoned(publisher, first)
    chunks = client.completions.create(
        model="any",
        prompt=PROMPT,
        max_tokens=9,
        seed=1,
        logprobs=0,
        stream=True,
        extra_body={"return_token_ids": True},
    )
    choices = [next(chunks).choices[0] for _ in range(3)]
    first.follower.close()
    second = nodes.volunteer(publisher.invite, "second")
    choices += [chunk.choices[0] for chunk in chunks if chunk.volunteer == second.id]
    tokens = [choice.token_ids[0] for choice in choices]
    assert [choice.finish_reason for choice in choices] == [None] * 8 + ["length"]
    assert "".join(choice.text for choice in choices) == tiny_tokenizer().decode(tokens)
    logprobs = [choice.logprobs.token_logprobs[0] for choice in choices]
    assert logprobs == pytest.approx(logprobs_of(model, PROMPT, tokens), abs=0.4)


def test_a_patch_arrives_during_a_generation_which_stays_on_its_version(nodes):
    publisher, model = trainer(nodes)
    volunteer = paused(nodes, publisher)
    old = cold_load(nodes.export(volunteer.follower)).float()
    options = {"max_tokens": 8, "seed": 1}
    kept, strict = publisher.submit(PROMPT, **options), publisher.submit(PROMPT, max_staleness=0, **options)
    assert volunteer.engine.stopped.wait(LONG)
    train(model, 1, 0.05)
    publisher.publish(model, 1)
    after = publisher.submit(PROMPT, **options)
    assert (volunteer.follower.wait(2, LONG), volunteer.engine.version) == (2, 1)
    volunteer.engine.go.set()
    for pending, version, weights in [(kept, 1, old), (strict, 2, model), (after, 2, model)]:
        (rollout,) = pending.result(LONG)
        assert rollout.version == version
        assert rollout.logprobs == pytest.approx(logprobs_of(weights, PROMPT, rollout.token_ids), abs=0.5)


def spanning(nodes, lie=None):
    """Four tokens of each rollout are drawn on version 1. Then version 2 arrives."""
    publisher, _ = trainer(nodes, audit=1)
    volunteer = paused(nodes, publisher)
    models = {1: cold_load(nodes.export(volunteer.follower)).float()}
    pending = publisher.submit(PROMPT, n=4, max_tokens=24, seed=1, span_versions=True)
    assert volunteer.engine.stopped.wait(LONG)
    if lie:
        volunteer.engine.commit = lambda steps: setattr(volunteer.engine, "_version", steps[-1].version)
    publisher.publish(tiny_model(seed=1), 1)
    volunteer.follower.wait(2, LONG)
    models[2] = cold_load(nodes.export(volunteer.follower)).float()
    volunteer.engine.go.set()
    return publisher, pending, models


def test_a_spanning_rollout_takes_a_version_between_two_tokens_and_keeps_its_cache(nodes):
    _, pending, models = spanning(nodes)
    for rollout in pending.result(LONG):
        assert rollout.token_versions == [1] * 4 + [2] * (len(rollout.token_ids) - 4)
        assert (rollout.version, rollout.step, rollout.audited) == (1, 0, True)
        drawn = models, PROMPT, rollout.token_ids, rollout.token_versions
        assert rollout.logprobs == pytest.approx(spanning_logprobs(*drawn), abs=0.4)
        assert rollout.logprobs != pytest.approx(spanning_logprobs(*drawn, keeps_cache=False), abs=0.8)


def test_a_spanning_rollout_outlasts_the_manifest_of_its_first_version(nodes, monkeypatch):
    publisher, _ = trainer(nodes)
    volunteer = paused(nodes, publisher)
    pending = publisher.submit(PROMPT, max_tokens=8, ignore_eos=True, span_versions=True)
    assert volunteer.engine.stopped.wait(LONG)
    volunteer.follower.wait(publisher.publish(tiny_model(seed=1), 1).result(LONG), LONG)
    monkeypatch.setattr(
        parts_of(publisher).gateway._ledger, "get", {2: parts_of(publisher).gateway._ledger.get(2)}.get
    )
    volunteer.engine.go.set()
    (rollout,) = pending.result(LONG)
    assert (rollout.token_versions, rollout.step) == ([1] * 4 + [2] * 4, 0)


def test_an_audit_finds_a_volunteer_that_only_says_it_took_a_version_midway(nodes, caplog):
    spanning(nodes, lie=True)
    eventually(lambda: "is drawn again: its log-probabilities are not those of version 2" in caplog.text)


@pytest.mark.parametrize("spans", [False, True])
def test_another_volunteer_goes_on_from_the_tokens_that_the_trainer_has(nodes, monkeypatch, spans):
    monkeypatch.setattr("pulse_p2p.limits.MAX_REPORT_SECONDS", 0.0)  # so each token is sent at once
    publisher, model = trainer(nodes, audit=1)
    first = paused(nodes, publisher)
    pending = publisher.submit(PROMPT, max_tokens=12, seed=1, span_versions=spans)
    scheduler = parts_of(publisher).gateway.dispatcher.scheduler
    eventually(lambda: [each.steps for each in scheduler.workers[first.id].assignments.values()] == [3])
    first.follower.close()
    second = nodes.volunteer(publisher.invite, "second")
    (rollout,) = pending.result(LONG)
    assert (rollout.volunteer, rollout.audited, second.volunteer._work.tokens) == (second.id, True, 9)
    assert rollout.logprobs == pytest.approx(logprobs_of(model, PROMPT, rollout.token_ids), abs=0.4)
    assert (rollout.tokens_by_volunteer(), rollout.check_signatures()) == (
        {first.id: 3, second.id: 9},
        [True] * 2,
    )
    assert max(pulse_p2p.replay(model, rollout)) < 0.5
    assert rollout.token_ids == publisher.generate(PROMPT, max_tokens=12, seed=1)[0].token_ids


def test_a_short_rollout_returns_while_a_long_one_runs_beside_it(nodes):
    publisher, _ = trainer(nodes)
    turns = threading.Semaphore(0)
    volunteer = nodes.volunteer(publisher.invite, "a", Meddled(lambda _, parts: turns.acquire() and parts))
    nodes.callback(turns.release, 1000)
    serving(publisher, volunteer)
    long = publisher.submit(PROMPT, max_tokens=100, seed=1)
    turns.release(2)
    eventually(lambda: volunteer.volunteer._work.tokens == 2)
    short = publisher.submit(PROMPT[:2], max_tokens=3, seed=1)
    scheduler = parts_of(publisher).gateway.dispatcher.scheduler
    eventually(lambda: scheduler.workers[volunteer.id].load == 2)
    eventually(lambda: turns.release() or short.done())
    assert not long.done()
    turns.release(1000)
    assert len(long.result(LONG)[0].token_ids) == volunteer.volunteer._work.tokens - 3


def test_rollouts_from_before_a_rollback_are_marked(nodes):
    publisher, model = trainer(nodes)
    publisher.publish(model, 10).result(LONG)
    volunteer = paused(nodes, publisher)
    pending = publisher.submit(PROMPT, max_tokens=8, seed=1)
    assert volunteer.engine.stopped.wait(LONG)
    publisher.publish(tiny_model(seed=1), 6).result(LONG)
    volunteer.engine.go.set()
    marks = [
        (r.step, r.line, r.superseded)
        for r in pending.result(LONG) + publisher.generate(PROMPT, max_tokens=1)
    ]
    assert (marks, publisher.line) == ([(10, 1, True), (6, 2, False)], 2)


def test_where_neither_can_be_dialled_a_seed_passes_on_what_it_cannot_read(nodes, monkeypatch):
    hidden, seen, send = {"discover": False}, [], Switchboard.send

    async def record(board, stream, data):
        seen.append((board._daemon.contact.id, data))
        await send(board, stream, data)

    monkeypatch.setattr(Switchboard, "send", record)
    first = nodes.publisher()
    first.close(0)
    seed = start_seed(
        first.invite, GuestOptions(nodes.folder / "seed", LOOPBACK), nodes, pulse_p2p.Tuning(**hidden)
    )
    publisher, _ = trainer(nodes, peers=seed.addresses, tuning=hidden)
    volunteer = nodes.volunteer(only_through(seed), "a", tuning=hidden)
    # More than one record, and more than the 128 KiB at which libp2p's own relays cut a connection.
    prompts = [[*PROMPT * 30, last] for last in range(256)] + [[*PROMPT * 29, last] for last in range(64)]
    rollouts = publisher.generate(prompts, max_tokens=1, batch_size=128)
    assert [(rollout.prompt_ids, rollout.volunteer) for rollout in rollouts] == [
        (p, volunteer.id) for p in prompts
    ]
    passed = b"".join(data for sender, data in seen if seed.addresses[0].endswith(sender))
    assert len(passed) > 140_000
    assert b"".join(token.to_bytes(4, "little") for token in PROMPT) not in passed


def test_a_volunteer_of_another_protocol_is_named_and_neither_banned_nor_entered(nodes, monkeypatch, caplog):
    class Earlier(Stream):
        def greet(self, membership, own):
            self.write(framed([wire.pack(Hello(1, membership.proof(own.contact.id, self.peer), own))]))

    publisher, _ = trainer(nodes)
    with monkeypatch.context() as patch:
        patch.setattr("pulse_p2p.net.switchboard.Stream", Earlier)
        volunteer = nodes.volunteer(publisher.invite, "a")
        eventually(lambda: f"Peer {volunteer.id} was turned away: it speaks protocol 1" in caplog.text)
        assert "it must upgrade pulse-p2p" in caplog.text and not (publisher.roster or publisher.volunteers)
    assert publisher.generate(PROMPT, max_tokens=1, timeout=LONG)[0].volunteer == volunteer.id


def test_only_the_trainer_can_hand_out_work(monkeypatch):
    owner, key, rogue = (SigningKey(bytes([n]) * 32) for n in range(3))
    credentials = Credentials.found(owner, key, "swarm", b"")
    membership = Membership(credentials.swarm, b"the invite's secret")

    def shake(credentials, key, change=lambda answer: answer):
        caller, called = Handshake(membership), Handshake(membership)
        answer = change(called.answer(caller.call(), credentials, key))
        return caller, called, called.introduced(caller.introduce(answer, rogue, "a"))

    caller, called, introduction = shake(credentials, key)
    assert introduction.identity == rogue.public
    record = called.sending.close(b"task")
    assert caller.receiving.open(record) == b"task"
    replayed = Handshake(membership).answer(Handshake(membership).call(), credentials, key)
    for attack in (
        lambda: caller.receiving.open(record),
        lambda: shake(credentials, rogue),
        lambda: shake(Credentials.found(rogue, rogue, "swarm", b""), rogue),
        lambda: shake(credentials, key, lambda _: replayed),
        lambda: shake(credentials, key, lambda answer: monkeypatch.setattr(wire, "PROTOCOL", 99) or answer),
    ):
        with pytest.raises(Untrusted):
            attack()


LIES = {
    "numbers": (
        lambda _, parts: [replace(part, drawn=scored(part.tokens, [-0.5])) for part in parts],
        "are not those of version 1",
    ),
    "early end": (
        lambda _, parts: [replace(part, last=True) for part in parts],
        "first stop string",
    ),
    "signature": (lambda _, parts: parts, "not signed by the volunteer's key"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_liar_is_set_aside_and_none_of_its_rollouts_is_used(nodes, lie, caplog):
    publisher, _ = trainer(nodes, audit=0.01)
    liar = nodes.volunteer(publisher.invite, "liar", Meddled(LIES[lie][0]))
    serving(publisher, liar)
    if lie == "signature":
        liar.volunteer._client._reporter._key = SigningKey(bytes(32))
    pending = publisher.submit(PROMPT, n=8, max_tokens=8, stop="never", seed=1)
    eventually(lambda: publisher.volunteers[0].set_aside or record_of(publisher, liar).failures >= 8)
    honest = nodes.volunteer(publisher.invite, "honest")
    assert LIES[lie][1] in eventually(lambda: publisher.volunteers[0].set_aside)
    eventually(lambda: "has set this node aside" in caplog.text)
    assert [(r.volunteer, r.audited) for r in pending.result(LONG)] == [(honest.id, True)] * 8


def test_an_audit_uses_the_version_that_a_rollout_was_drawn_on(nodes):
    publisher, model = trainer(nodes, audit=1)
    volunteer = paused(nodes, publisher)
    pending = publisher.submit(PROMPT, n=4, max_tokens=20, seed=1)
    assert volunteer.engine.stopped.wait(LONG)
    for step in (1, 2):
        with torch.no_grad():
            model.model.norm.weight.neg_() if step == 1 else model.model.norm.weight.mul_(0.5)
        publisher.publish(model, step).result(LONG)
    volunteer.engine.go.set()
    rollouts = pending.result(LONG) + publisher.generate(PROMPT, n=4, max_tokens=20, seed=1)
    assert [(rollout.version, rollout.audited) for rollout in rollouts] == [(1, True)] * 4 + [(3, True)] * 4

    volunteer.engine.commit = lambda steps: setattr(volunteer.engine, "_version", steps[-1].version)
    publisher.publish(tiny_model(), 3).result(LONG)
    publisher.submit(PROMPT, n=4, max_tokens=20, seed=1)
    assert "not those of version 4" in eventually(lambda: publisher.volunteers[0].set_aside)
    with pytest.raises(TimeoutError, match="have been set aside"):
        publisher.generate(PROMPT, max_tokens=1, timeout=0.1)


def test_a_model_that_has_diverged_is_an_error_that_says_so(nodes):
    publisher, model = trainer(nodes)
    nodes.volunteer(publisher.invite, "a")
    model.model.norm.weight.data[0] = torch.nan
    publisher.publish(model, 1)
    with pytest.raises(pulse_p2p.EngineError, match="a said: The model's logits are not finite"):
        publisher.generate(PROMPT, max_tokens=2)


def test_a_begun_rollout_that_waits_for_a_place_keeps_its_version(nodes):
    (publisher, model), reports = trainer(nodes), []
    node = paused(nodes, publisher)
    publisher.submit([PROMPT], max_tokens=4, ignore_eos=True)
    assert node.engine.stopped.wait(LONG)
    node.volunteer.take(Order(lambda _: [Row((*PROMPT,), 0, Sampling(1))], 1, reports.append, pinned=True))
    train(model, 0)
    node.follower.wait(publisher.publish(model, 1).result(LONG), LONG)
    node.engine.go.set()
    eventually(lambda: None in reports and node.engine.version == 2)
    assert [part.version for part in reports[0]] == [1]
