"""The DHT: what it refuses, whom it keeps records on, and whose clock it goes by."""

import asyncio
import json
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import msgpack
import pytest

from pulse_p2p import limits
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.errors import NetworkError
from pulse_p2p.monitoring.observer import observe
from pulse_p2p.net import clock, hivemind_api
from pulse_p2p.net.dht_calls import Calls
from pulse_p2p.net.dht_records import HEAD, PEERS, Records
from pulse_p2p.records import wire
from pulse_p2p.records.address import Contact, Endpoint, peer_id_of
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import Membership, SigningKey
from pulse_p2p.records.peers import PeerRecord
from tests.support.memory import CREDENTIALS, Swarm
from tests.support.nodes import LONG, LOOPBACK, eventually, neighbours, peer_id
from tests.support.weights import Run

pytestmark = pytest.mark.slow

MEMBERS, STRANGERS = (Membership(CREDENTIALS.swarm, secret * 16) for secret in (b"s", b"?"))
IDENTITY, OTHER = SigningKey(b"i" * 32), SigningKey(b"j" * 32)
RECORD = PeerRecord(Contact(peer_id_of(IDENTITY.public), ()), "name", "follower", 1, "synced")


@pytest.fixture(scope="module")
def heads():
    swarm, run = Swarm(), Run(tensors=1, size=100)
    return [swarm.publish(run.step()) and swarm.trainer.core.head.raw for _ in range(2)]


def accepted(writer, key, subkey, value, expiry):
    fields = {"subkey": msgpack.packb(subkey), "value": msgpack.packb(value), "expiration_time": expiry}
    return writer.validate(SimpleNamespace(key=key, **fields))


@pytest.mark.parametrize("kept_by", [MEMBERS, STRANGERS], ids=["a member", "another swarm's node"])
def test_only_members_write_and_only_under_the_key_and_expiry_that_they_signed(heads, kept_by):
    writer, member, outsider = (Records(each, bytes) for each in (kept_by, MEMBERS, Membership(b"", b"")))
    expiry, head, peers, peer = time.time() + 30, member.key(HEAD), member.key(PEERS), RECORD.contact.id
    assert accepted(writer, head, None, member.seal(HEAD, None, heads[0], expiry), expiry)
    record = member.seal_peer(RECORD, IDENTITY, expiry)
    assert writer.takes(member.public_key, peer, record, expiry)
    for key, subkey, value, until in [
        (outsider.public_key, peer, record, expiry),
        (member.public_key, "other", record, expiry),
        (member.public_key, "account", record, expiry),
        (member.public_key, peer, record, expiry + 1),
        (member.public_key, peer, outsider.seal_peer(RECORD, IDENTITY, expiry), expiry),
        (member.public_key, peer, member.seal(PEERS, peer, bytes(limits.MAX_DHT_PEER_BYTES), expiry), expiry),
    ]:
        assert not writer.takes(key, subkey, value, until)
    for key, subkey, value, until in [
        (head, None, heads[0], expiry),
        (head, None, outsider.seal(HEAD, None, heads[0], expiry), expiry),
        (head, None, member.seal(HEAD, None, heads[0], expiry), expiry + 1),
        (head, "subkey", member.seal(HEAD, "subkey", heads[0], expiry), expiry),
        (peers, None, member.seal(PEERS, None, b"", expiry), expiry),
        (peers, peer, record, expiry),
        *(
            (head, None, member.seal(HEAD, None, heads[0], far), far)
            for far in (expiry + limits.MAX_DHT_TTL, float("inf"), float("nan"))
        ),
    ]:
        assert not accepted(writer, key, subkey, value, until)


def test_a_member_can_neither_overwrite_anothers_record_nor_put_an_old_head_back(heads):
    records, expiry, peer = Records(MEMBERS, bytes), time.time() + 30, RECORD.contact.id
    forged = records.seal_peer(replace(RECORD, state="gone"), OTHER, expiry)
    renewed = records.seal(
        PEERS, peer, wire.pack(IDENTITY.sign("peer", wire.pack((RECORD, expiry - 9)))), expiry
    )
    assert not any(records.takes(records.public_key, peer, value, expiry) for value in (forged, renewed))
    values = [
        records.seal(HEAD, None, raw, expiry) for raw in (heads[0], heads[1], heads[0], heads[1][:-1] + b"?!")
    ]
    assert [accepted(records, records.key(HEAD), None, v, expiry) for v in values] == [
        True,
        True,
        False,
        False,
    ]


def test_what_is_kept_for_other_swarms_has_a_cap():
    writer, other, expiry = Records(STRANGERS, bytes), Records(MEMBERS, bytes), time.time() + 600
    big = bytes(limits.MAX_MANIFEST_BYTES)
    swarms = (Records(Membership(b"", bytes([n])), bytes) for n in range(20))
    kept = [
        accepted(writer, each.key(HEAD), None, each.seal(HEAD, None, big, expiry), expiry) for each in swarms
    ]
    assert sum(kept) == limits.MAX_FOREIGN_DHT_BYTES // len(other.seal(HEAD, None, big, expiry))


def on_loop(node, routine):
    return asyncio.run_coroutine_threadsafe(routine, node.node._loop).result(LONG)


def routed_to(node):
    table = node.node.driver.dht._node.protocol.routing_table
    return node.node.call(lambda: {peer.to_base58() for peer in table.peer_id_to_uid})


def test_no_record_is_entrusted_to_a_peer_that_has_only_called_in(nodes):
    publisher = nodes.publisher()
    hidden = nodes.follower(publisher.invite, "hidden", tuning={"discover": False})
    dht = publisher.node.driver.dht
    eventually(lambda: peer_id(hidden) in {record.contact.id for record in on_loop(publisher, dht.peers())})
    assert (routed_to(hidden), routed_to(publisher)) == ({peer_id(publisher)}, set())


def test_an_empty_dictionary_cannot_hide_the_head(nodes):
    protocol = nodes.publisher().node.driver.dht._node.protocol
    from hivemind.dht.storage import DictionaryDHTValue

    assert not protocol._validate_dictionary(b"any key", DictionaryDHTValue())


def test_two_swarms_share_a_dht_and_nothing_else(nodes):
    host, weights = nodes.publisher("host"), Run().weights
    guest = nodes.publisher("guest", peers=host.addresses)
    guest.publish(weights).result(LONG)
    invite = Invite.parse(guest.invite)
    through_the_host = Invite(invite.swarm, invite.secret, (Contact.parse(host.addresses[0]),))
    follower = nodes.follower(through_the_host.encode(), "a")
    assert follower.wait(1, LONG) == 1
    assert not neighbours(host)
    view = observe(Invite.parse(host.invite), [], Endpoint("127.0.0.1", 0))
    assert ([peer.name for peer in view.present(time.time())], view.head) == (["host"], None)


def test_a_minority_cannot_move_the_clock(monkeypatch):
    monkeypatch.setattr(clock, "_offset", 0.0)
    setter, now = clock.Setter(), time.time()
    moves = [
        setter.heard(peer, now + off) for peer, off in [("a", 300), ("liar", -1e9), ("b", 301), ("c", 1e9)]
    ]
    assert moves == [True, False, False, False]
    assert clock.now() - time.time() == pytest.approx(300, abs=5)
    assert hivemind_api.load() and sys.modules["hivemind.dht.node"].get_dht_time() > now + 290


def test_a_slow_answer_is_waited_for_and_moves_no_clock(nodes, monkeypatch):
    async def late(calls, handler, request):
        reply = await answer(calls, handler, request)
        await asyncio.sleep(0.4)
        return reply

    invite, answer, where = Invite.parse(nodes.publisher().invite), Calls.answer, Endpoint("127.0.0.1", 0)
    monkeypatch.setattr(Calls, "answer", late)
    monkeypatch.setattr(clock, "_offset", 0.0)
    for name in ("net.clock.TOLERANCE", "net.dht_calls.QUICK", "monitoring.observer.QUICK"):
        monkeypatch.setattr(f"pulse_p2p.{name}_SECONDS", 0.1)
    assert [peer.name for peer in observe(invite, [], where).present(time.time())] == ["trainer"]
    assert clock._offset == 0
    monkeypatch.setattr("pulse_p2p.net.dht_calls.PATIENT_SECONDS", 0.2)
    with pytest.raises(NetworkError, match="answers too slowly"):
        observe(invite, [], where)


def test_what_a_node_answers_on_the_dht_counts_as_its_upload(nodes):
    publisher = nodes.publisher()
    publisher.publish(Run().weights).result(LONG)
    head = eventually(lambda: observe(Invite.parse(publisher.invite), [], Endpoint("127.0.0.1", 0)).head)
    assert publisher.node.activity().traffic.stream_out == 0
    assert publisher.node.driver.uploaded > len(head.raw) + 2000


def test_nodes_whose_clocks_are_minutes_off_are_seen_find_others_and_sync(nodes, tmp_path):
    publisher = nodes.publisher()
    publisher.publish(Run().weights).result(LONG)
    started = {}
    for name, command, seconds in (("slow", "join", -600), ("fast", "seed", 600)):
        (site := tmp_path / f"site-{name}").mkdir()
        (site / "sitecustomize.py").write_text(
            f"import time; real = time.time; time.time = lambda: real() + {seconds}"
        )
        arguments = [
            command,
            publisher.invite,
            "--home",
            str(tmp_path / name),
            "--listen",
            LOOPBACK,
            "--name",
            name,
        ]
        started[name] = NodeProcess(name, arguments, {"PYTHONPATH": str(site)})
        nodes.callback(started[name].stop)
    started["slow"].wait("synced", 1)
    dht = publisher.node.driver.dht
    eventually(
        lambda: {record.name for record in on_loop(publisher, dht.peers())} == {"trainer", "slow", "fast"}
    )
    assert "s behind the swarm's" in json.dumps(list(started["slow"].log))
