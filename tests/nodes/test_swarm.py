"""Publishers and followers over real daemons."""

import asyncio
import logging
import os
import signal
from dataclasses import replace

import pytest
import torch

from pulse_p2p import Closed, HomeError, InputError, NetworkError, Publisher
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records import wire
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Grant
from pulse_p2p.swarm.messages import Announce, Kind
from tests.support.nodes import LONG, core_of, eventually, neighbours, only_through, peer_id
from tests.support.weights import Run, assert_same, noise

FIXED = {"discover": False}


@pytest.fixture
def run():
    return Run(tensors=16, size=60_000, rate=3e-5)


def spread(publisher, weights, *followers):
    version = publisher.publish(weights).result(LONG)
    for follower in followers:
        assert follower.wait(version, LONG) == version
    return version


def tamper(node, change):
    """Passes each chunk that the node is about to send through `change(item, data)`."""
    cache, read = core_of(node).cache, core_of(node).cache.read
    cache.read = lambda item: change(item, read(item)) if item.kind == Kind.CHUNK else read(item)


def test_exported_weights_equal_the_trainers_in_every_bit(nodes, run):
    publisher = nodes.publisher()
    followers = [nodes.follower(publisher.invite, name) for name in "ab"]
    for seed in range(4):
        weights = run.step() | {code: noise(dtype, (5, 7), seed) for code, dtype in TORCH_DTYPES.items()}
        weights |= {
            "scalar": torch.tensor(seed),
            "empty": torch.empty(0, 4),
            "large": noise(torch.int64, (600_000,)),
        }
        spread(publisher, weights, *followers)
        assert_same(nodes.weights(followers[seed % 2]), weights)
    assert nodes.vias("a") == nodes.vias("b") == [(1, "full"), (2, "patch"), (3, "patch"), (4, "patch")]
    assert [e["digest"] for e in nodes.events["a"]] == [e["digest"] for e in nodes.events["trainer"]]


def test_the_weights_may_change_as_soon_as_publish_returns(nodes, run):
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a")
    for _ in range(3):
        live = run.step()
        pending = publisher.publish(live)
        for tensor in live.values():
            tensor.zero_()
        follower.wait(pending.result(LONG), LONG)
        assert_same(nodes.weights(follower), run.weights)


def test_volunteers_find_each_other_through_the_dht(nodes):
    publisher = nodes.publisher()
    a, b = (nodes.follower(publisher.invite, name) for name in "ab")
    assert eventually(lambda: neighbours(a) == {peer_id(publisher), peer_id(b)})


def test_a_peer_that_never_talks_to_the_trainer_syncs(nodes, run):
    publisher = nodes.publisher()
    middle = nodes.follower(publisher.invite, "middle")
    far = nodes.follower(only_through(middle), "far", tuning=FIXED)
    for _ in range(3):
        spread(publisher, run.step(), far)
    assert_same(nodes.weights(far), run.weights)
    assert nodes.vias("far") == [(1, "full"), (2, "patch"), (3, "patch")]
    driver = far.node.driver
    connections = asyncio.run_coroutine_threadsafe(driver.daemon.p2p.list_peers(), far.node._loop).result(
        LONG
    )
    assert {str(info.peer_id) for info in connections} == {peer_id(middle)}
    assert far._core.traffic.from_trainer == 0


def test_with_pushes_off_versions_come_from_the_dht(nodes, run):
    publisher = nodes.publisher(tuning={"push": False})
    follower = nodes.follower(publisher.invite, "a", tuning={"push": False})
    heard, received = set(), follower._core.received
    follower._core.received = lambda peer, message, now: (
        heard.add(type(message)),
        received(peer, message, now),
    )
    for _ in range(3):
        spread(publisher, run.step(), follower)
    assert heard and Announce not in heard
    assert nodes.vias("a") == [(1, "full"), (2, "patch"), (3, "patch")]


def test_a_corrupt_chunk_is_refused_and_fetched_elsewhere(nodes, run, caplog):
    publisher = nodes.publisher()
    liar = nodes.follower(publisher.invite, "liar", tuning=FIXED)
    victim = nodes.follower(liar.invite, "victim", tuning=FIXED)
    spread(publisher, run.weights, liar, victim)
    eventually(lambda: len(neighbours(victim)) == 2)
    tamper(liar, lambda item, data: data and data[:-1] + bytes([data[-1] ^ 1]))
    # The trainer holds back from the victim until the liar has been caught, so that the liar is asked.
    make, caught = parts_of(publisher).core._offers.make, lambda: "fails its hash" in caplog.text
    parts_of(publisher).core._offers.make = lambda neighbours, *more: make(
        [n for n in neighbours if n.id == peer_id(liar) or caught()], *more
    )
    spread(publisher, run.step(), victim)
    assert f"Dropped peer {peer_id(liar)}: chunk" in caplog.text
    assert nodes.vias("victim")[-1] == (2, "patch")
    assert neighbours(victim) == {peer_id(publisher)}
    assert_same(nodes.weights(victim), run.weights)


@pytest.mark.parametrize(("lost", "via"), [({3}, "repair"), (range(1000), "full")])
def test_chunks_that_nobody_has_are_made_up_for_with_blocks(nodes, run, lost, via):
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a", tuning={"patience": 3})
    spread(publisher, run.weights, follower)
    tamper(publisher, lambda item, data: None if item.version == 2 and item.index in lost else data)
    spread(publisher, run.step(), follower)
    assert_same(nodes.weights(follower), run.weights)
    assert nodes.vias("a") == [(1, "full"), (2, via)]
    share = nodes.events["a"][-1]["bytes_from_trainer"] / nodes.events["a"][0]["bytes_from_trainer"]
    assert share < 0.4 if via == "repair" else share > 0.9


def test_a_manifest_under_another_key_is_refused(nodes, run, caplog):
    publisher = nodes.publisher()
    rogue = nodes.follower(publisher.invite, "rogue")
    victim = nodes.follower(rogue.invite, "victim")
    spread(publisher, run.weights, rogue, victim)
    eventually(lambda: peer_id(rogue) in neighbours(victim))

    head, key, real = rogue._core.head, SigningKey(b"x" * 32), parts_of(publisher).author._credentials
    manifest = replace(head.manifest, version=7)
    own_grant = key.sign("grant", wire.pack(Grant(1, real.swarm, 1, key.public)))
    raw = wire.pack((1, replace(real, grant=own_grant), key.sign("manifest", wire.pack(manifest))))
    # The rogue believes its forgery, so it pushes it to its neighbours and stores it on the DHT.
    rogue.node.call(lambda: rogue._core.announced(replace(head, raw=raw, manifest=manifest), 0.0))
    eventually(lambda: peer_id(rogue) not in neighbours(victim) | neighbours(publisher))
    assert "not signed by this swarm's key" in caplog.text
    assert spread(publisher, run.step(), victim) == 2
    assert victim._core.head.version == 2


def test_without_the_secret_a_peer_gets_nothing(nodes, run, caplog):
    publisher = nodes.publisher()
    spread(publisher, run.weights)
    stranger = nodes.follower(replace(Invite.parse(publisher.invite), secret=bytes(16)).encode(), "stranger")
    eventually(lambda: "belongs to another swarm" in caplog.text)
    assert stranger._core.head is None
    assert parts_of(publisher).core.traffic.sent == 0


def test_a_peer_joins_while_versions_keep_coming(nodes):
    run = Run(tensors=12, size=1_000_000)
    publisher = nodes.publisher()
    spread(publisher, run.weights)
    follower = nodes.follower(publisher.invite, "a")
    while not follower.version:
        publisher.publish(run.step())
    spread(publisher, run.step(), follower)
    assert_same(nodes.weights(follower), run.weights)


def test_a_peer_joins_while_the_trainer_is_offline(nodes, run):
    publisher = nodes.publisher()
    seeder = nodes.follower(publisher.invite, "seeder")
    spread(publisher, run.weights, seeder)
    spread(publisher, run.step(), seeder)
    publisher.close()
    late = nodes.follower(publisher.invite, "late", peers=seeder.addresses)
    assert late.wait(2, LONG) == 2
    assert_same(nodes.weights(late), run.weights)


def test_both_ends_resume_from_their_homes(nodes, run):
    publisher = nodes.publisher()
    invite, follower = publisher.invite, nodes.follower(publisher.invite, "a")
    for _ in range(3):
        spread(publisher, run.step(), follower)
    follower.close()
    spread(publisher, run.step())
    publisher.close()

    follower = nodes.follower(invite, "a")
    assert follower.version == 3
    publisher = nodes.publisher()
    assert (publisher.invite, publisher.version) == (invite, 4)
    assert spread(publisher, run.step(), follower) == 5
    assert nodes.vias("a") == [(3, "patch"), (4, "patch"), (5, "patch")]
    assert follower._core.traffic.from_trainer < nodes.events["trainer"][0]["full_bytes"] / 4
    assert_same(nodes.weights(follower), run.weights)


def test_a_changed_layout_costs_only_what_is_lacking(nodes, run):
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a")
    weights = run.weights
    spread(publisher, weights, follower)
    del weights["layers.0.weight"]
    weights |= {"layers.1.weight": weights["layers.1.weight"].view(200, 300), "added": torch.arange(1000)}
    spread(publisher, weights, follower)
    assert_same(nodes.weights(follower), weights)
    assert nodes.events["a"][-1]["bytes_from_trainer"] < weights["layers.1.weight"].nbytes


def test_closing_hands_over_the_last_version(nodes, run):
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a")
    spread(publisher, run.weights, follower)
    pending = publisher.publish(run.step())
    publisher.close()
    assert pending.result(0) == follower.version == 2
    with pytest.raises(Closed):
        publisher.publish(run.weights)
    with pytest.raises(TimeoutError):
        follower.wait(3, timeout=0.1)
    follower.close()
    with pytest.raises(Closed):
        follower.wait(3)


def test_a_daemon_that_dies_is_replaced(nodes, run):
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a")
    spread(publisher, run.weights, follower)
    for node in (follower, publisher):
        daemon = node.node.driver.daemon
        os.kill(daemon.process.pid, signal.SIGKILL)
        eventually(lambda node=node, daemon=daemon: node.node.driver.daemon is not daemon)
        spread(publisher, run.step(), follower)
    assert_same(nodes.weights(follower), run.weights)


def test_a_node_on_loopback_dials_nothing_else(nodes):
    publisher = nodes.publisher()
    daemon, other = publisher.node.driver.daemon, "12D3KooW" + "a" * 44
    near, far = Endpoint("127.0.0.1", 9), Endpoint("192.0.2.7", 9)
    assert daemon.reachable(Contact(other, (far, near))) == Contact(other, (near,))
    assert daemon.reachable(Contact(other, (far, Endpoint("example.org", 9)))) is None
    assert "-natPortMap=0" in daemon.process.args
    assert not any(str(flag).startswith("-dht") for flag in daemon.process.args)


def test_a_home_or_port_that_is_not_free_is_refused(nodes, tmp_path):
    publisher = nodes.publisher()
    with pytest.raises(HomeError, match="in use"):
        nodes.publisher()
    with pytest.raises(NetworkError, match="another port"):
        Publisher(tmp_path / "second", str(Contact.parse(publisher.addresses[0]).endpoints[0]))
    nodes.follower(publisher.invite, "a").close()
    with pytest.raises(HomeError, match="another swarm"):
        nodes.follower(nodes.publisher("second").invite, "a")
    with pytest.raises(HomeError, match="volunteer's home"):
        nodes.publisher("a")


def test_fp32_weights_get_a_warning_and_a_step_back_a_new_line(nodes, caplog):
    publisher = nodes.publisher()
    with caplog.at_level(logging.WARNING):
        for step in (10, 11, 6):
            publisher.publish({"w": torch.full((10,), float(step))}, step=step).result(LONG)
    assert caplog.text.count("--dtype bf16") == 1
    assert [parts_of(publisher).core.cache.manifest(version).line for version in (1, 2, 3)] == [1, 1, 2]
    with pytest.raises(InputError, match="step"):
        publisher.publish({"w": torch.ones(10)}, step=-1)


def test_it_all_works_inside_a_running_event_loop_as_in_a_notebook(nodes, run):
    async def cell():
        publisher = nodes.publisher()
        return spread(publisher, run.weights, nodes.follower(publisher.invite, "a"))

    assert asyncio.run(cell()) == 1
