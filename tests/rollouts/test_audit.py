"""The audit on a real swarm, with default settings unless a test says otherwise."""

import threading
from dataclasses import replace

import openai
import pytest
import torch

import pulse_p2p
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.work import GUMBEL, scored
from pulse_p2p.rollouts.trainer.audit.layered import LayeredModel
from pulse_p2p.weights.history import History
from tests.support.auditing import PROMPT, Chooser, generate, metrics, record_of, seasoned, trainer
from tests.support.models import tiny_model, train
from tests.support.nodes import LONG, eventually, serving

pytestmark = pytest.mark.slow


class Skewed(TransformersEngine):
    """Reports made-up log-probabilities for the prompts that `is_hard` picks."""

    def __init__(self, is_hard, logprob=-0.01):
        super().__init__(torch.device("cpu"))
        self.is_hard, self.logprob, self.prompts = is_hard, logprob, {}

    def add(self, rows, **options):
        self.prompts |= {number: row.prompt for number, row in rows.items()}
        super().add(rows, **options)

    def step(self):
        return [
            replace(part, drawn=scored(part.tokens, [self.logprob]))
            if self.is_hard(self.prompts[part.row])
            else part
            for part in super().step()
        ]


def stream(client, **more):
    more = {"seed": 1, "extra_body": {"ignore_eos": True, "return_token_ids": True}} | more
    return client.completions.create(model="", prompt=PROMPT, max_tokens=20, stream=True, **more)


def test_nothing_from_a_forger_is_returned_or_streamed_under_any_identity(nodes):
    publisher = trainer(nodes)
    client = nodes.client(parts_of(publisher).gateway.for_api(LONG, None))
    pending, chunks = (
        [publisher.submit(PROMPT, n=2, max_tokens=20, ignore_eos=True, seed=n) for n in range(3)],
        [],
    )
    (reader := threading.Thread(target=lambda: chunks.extend(stream(client, n=2)))).start()
    for number in range(2):
        nodes.volunteer(publisher.invite, f"forger{number}", Chooser())
        eventually(lambda number=number: len(publisher.bans()) > number)
    honest = nodes.volunteer(publisher.invite, "honest")
    reader.join(LONG)
    assert {(r.volunteer, r.audited) for each in pending for r in each.result(LONG)} == {(honest.id, True)}
    assert [chunk.volunteer for chunk in chunks] == [honest.id] * 40
    assert [ban["rollouts"] for ban in publisher.bans()] == [[], []]


def test_the_share_falls_with_a_record_and_one_that_turns_gets_few_past_and_they_are_named(nodes):
    publisher = trainer(nodes)
    cheat = nodes.volunteer(publisher.invite, "cheat", Chooser(cheats=False))
    assert all(rollout.audited for rollout in generate(publisher, n=18, max_tokens=114, seed=1))
    assert 8 < sum(rollout.audited for rollout in generate(publisher, n=52, max_tokens=4, seed=2)) < 32
    assert 0 < sum(rollout.audited for rollout in generate(publisher, n=96, max_tokens=4, seed=3)) < 16

    cheat.engine.cheats = True
    pending = [publisher.submit(PROMPT, max_tokens=20, ignore_eos=True) for _ in range(64)]
    eventually(lambda: record_of(publisher, cheat).failures or publisher.bans())
    nodes.volunteer(publisher.invite, "honest")
    (ban,) = eventually(publisher.bans)
    forged = {each.id for some in pending for each in some.result(LONG) if each.volunteer == cheat.id}
    assert len(forged) < 40 and forged <= set(ban["rollouts"])


def test_a_doubt_has_the_rest_of_its_request_checked_and_a_wild_number_never_passes(nodes):
    publisher = trainer(nodes)
    liar = nodes.volunteer(publisher.invite, "liar", Skewed(lambda _: True))
    seasoned(publisher, liar)
    pending = publisher.submit(PROMPT, n=48, max_tokens=20, ignore_eos=True)
    eventually(lambda: record_of(publisher, liar).failures)
    honest = nodes.volunteer(publisher.invite, "honest")
    assert {rollout.volunteer for rollout in pending.result(LONG)} == {honest.id}
    assert "log-probabilities" in eventually(publisher.bans)[0]["reason"]

    honest.follower.close()
    seasoned(publisher, wild := nodes.volunteer(publisher.invite, "wild", Skewed(lambda _: True, -1e30)))
    pending = publisher.submit(PROMPT, max_tokens=1)
    eventually(lambda: record_of(publisher, wild).failures)
    assert not pending.done()


def test_a_prompt_that_fails_everybody_bans_nobody(nodes, nobody_is_late):
    publisher = trainer(nodes, audit=1)
    both = [nodes.volunteer(publisher.invite, name, Skewed(lambda prompt: prompt[0] == 7)) for name in "ab"]
    serving(publisher, *both)
    assert {rollout.volunteer for rollout in generate(publisher, n=16)} == {each.id for each in both}
    with pytest.raises(
        pulse_p2p.EngineError, match=r"No volunteer's rollout of one prompt passes.*Add another"
    ):
        publisher.generate([7, 8], n=2, max_tokens=20, ignore_eos=True, timeout=LONG)
    assert len(generate(publisher)) == 4 and not any(each.banned for each in publisher.roster)


def test_an_engine_that_never_passes_is_not_banned_and_the_wait_says_why(nodes, caplog):
    publisher, engine = trainer(nodes, metrics=0), Skewed(lambda _: True)
    engine.name = "another"
    odd = nodes.volunteer(publisher.invite, "odd", engine)
    pending = publisher.submit(PROMPT, n=8, max_tokens=20, ignore_eos=True)
    eventually(lambda: record_of(publisher, odd).failures >= 8)
    honest = nodes.volunteer(publisher.invite, "honest")
    assert {rollout.volunteer for rollout in pending.result(LONG)} == {honest.id}
    assert not any(each.banned for each in publisher.roster) and "is drawn again: its log-prob" in caplog.text
    assert metrics(publisher)["pulse_audit_doubted_total",] >= 8
    honest.follower.close()
    eventually(
        lambda: "fail the audit" in str(publisher.submit(PROMPT, max_tokens=99, timeout=0.3).exception())
    )


def test_a_stream_from_a_volunteer_with_a_record_is_withdrawn_if_it_fails(nodes):
    publisher = trainer(nodes, audit=1)
    seasoned(publisher, nodes.volunteer(publisher.invite, "cheat", Chooser()))
    chunks = stream(nodes.client(parts_of(publisher).gateway.for_api(LONG, None)))
    assert next(chunks).choices[0].token_ids
    with pytest.raises(openai.APIError, match=r"withdrawn.*seed"):
        assert not any(chunk.choices[0].finish_reason for chunk in chunks)


def test_what_cannot_be_replayed_is_taken_only_from_an_approved_volunteer(nodes):
    publisher, engine = trainer(nodes), Chooser()
    engine.abilities -= {GUMBEL}
    volunteer = nodes.volunteer(publisher.invite, "a", engine)
    eventually(lambda: [each for each in publisher.volunteers if each.waits])
    with pytest.raises(
        pulse_p2p.WaitTimeout, match=f"only tokens that it can replay.*approve {volunteer.id}"
    ):
        generate(publisher, timeout=0.3)
    publisher.approve(volunteer.id)
    (rollout,) = generate(publisher, n=1)
    assert not rollout.audited and not publisher.volunteers[0].replays and publisher.roster[0].audits == 1
    with pytest.raises(pulse_p2p.InputError, match="cannot be replayed"):
        pulse_p2p.replay(tiny_model(), rollout)
    publisher.close(0)
    publisher = trainer(nodes, require_replay=True, audit_calibrate=1000)
    eventually(lambda: [each for each in publisher.volunteers if each.waits])


def test_so_is_a_model_that_the_audit_cannot_read_and_switching_it_off_lasts_for_one_start(
    nodes, monkeypatch
):
    monkeypatch.setattr(LayeredModel, "run", lambda *_: 1 / 0)
    publisher = trainer(nodes, audit=0)
    volunteer = nodes.volunteer(publisher.invite, "a")
    assert not any(rollout.audited for rollout in generate(publisher))
    publisher.close(0)
    with pytest.raises(pulse_p2p.EngineError, match=r"audit cannot read this model: ZeroDivision.*--audit 0"):
        generate(publisher := trainer(nodes))
    publisher.approve(volunteer.id)
    assert not any(rollout.audited for rollout in generate(publisher))


@pytest.mark.parametrize("kept", ["on disk", "nowhere"])
def test_a_rollout_that_spans_many_versions(nodes, monkeypatch, kept):
    """Without them it is read with the oldest that is left. If that is too far off, it is drawn again."""
    monkeypatch.setattr("pulse_p2p.weights.history.history_bytes", lambda _: 0)
    if kept == "nowhere":
        monkeypatch.setattr("pulse_p2p.store.archive.Archive.spare", lambda *_: 0)
    publisher, model, turns = trainer(nodes, merge=False), tiny_model(), threading.Semaphore(0)
    volunteer = nodes.volunteer(publisher.invite, "a")
    step, volunteer.engine.step = volunteer.engine.step, lambda: turns.acquire() and step()
    nodes.callback(turns.release, 1000)
    for rate in (1e-5, 3e-2):
        pending = publisher.submit(PROMPT, max_tokens=12, ignore_eos=True, span_versions=True)
        for number in range(4):
            turns.release(2)
            eventually(lambda: not turns._value)
            train(model, number, rate)
            volunteer.follower.wait(publisher.publish(model).result(LONG), LONG)
        assert bool(parts_of(publisher).rollouts.auditor.history._filed) == (kept == "on disk")
        eventually(lambda pending=pending: turns.release() or pending.done())
        while turns.acquire(blocking=False):
            pass
        (rollout,) = pending.result()
        is_drawn_again = kept == "nowhere" and rate > 1e-3
        assert (len(set(rollout.token_versions)) == 1) == is_drawn_again
        assert rollout.audited == (kept == "on disk" or is_drawn_again)
    assert not parts_of(publisher).rollouts.auditor.verdicts.doubted
    publisher.publish(model).result(LONG)
    eventually(lambda: not parts_of(publisher).author.replica._undos)


def test_versions_are_published_while_the_auditor_reads_an_older_one(nodes, monkeypatch):
    publisher, tensor = trainer(nodes, merge=False), History.tensor
    is_reading, go = threading.Event(), threading.Event()

    def slowly(history, version, name):
        if "layers.1" in name:
            is_reading.set()
            go.wait(LONG)
        return tensor(history, version, name)

    monkeypatch.setattr(History, "tensor", slowly)
    nodes.callback(go.set)
    nodes.volunteer(publisher.invite, "a")
    pending = publisher.submit(PROMPT, max_tokens=40, seed=1)
    assert is_reading.wait(LONG)
    assert publisher.publish(tiny_model(seed=1), 1).result(LONG) == 2
    go.set()
    assert [(each.version, each.audited) for each in pending.result(LONG)] == [(1, True)]
