"""Interrupted joins, shortcuts and seeds, with real daemons."""

import json
import logging

import pytest
from safetensors.torch import load_file, save_file

from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.address import Contact
from pulse_p2p.records.invite import Invite
from pulse_p2p.swarm.messages import Kind
from tests.support.nodes import LONG, LOOPBACK, eventually, pulse
from tests.support.weights import Run, assert_same

FIXED = {"discover": False}


@pytest.fixture
def run():
    return Run(tensors=16, size=60_000, rate=3e-6)


def fetched(event):
    return event["bytes_from_trainer"] + event["bytes_from_peers"]


def test_a_join_that_is_killed_resumes_and_a_torn_block_is_fetched_again(nodes, run, tmp_path):
    publisher = nodes.publisher()
    publisher.publish(run.weights).result(LONG)
    replica = parts_of(publisher).author.replica
    withheld, copy = {block.key for block in replica.layout.blocks[:4]}, replica.copy
    replica.copy = lambda key: None if key in withheld else copy(key)

    joiner, folder = nodes.process("a", "join", publisher.invite), tmp_path / "a" / "joining"
    eventually(lambda: len(list(folder.glob("*.block"))) == 12)
    for _ in range(3):
        publisher.publish(run.step()).result(LONG)
    eventually((folder / "4.version").exists)
    joiner.stop(kill=True)
    torn = next(folder.glob("*.block"))
    torn.write_bytes(torn.read_bytes()[:1000])
    publisher.publish(run.step()).result(LONG)
    withheld.clear()

    follower = nodes.follower(publisher.invite, "a")
    follower.wait(5, LONG)
    assert_same(nodes.weights(follower), run.weights)
    block = run.weights["layers.0.weight"].nbytes * 0.7
    assert 4 * block < sum(map(fetched, nodes.events["a"])) < 6 * block
    assert nodes.events["a"][0]["via"] == "full"
    eventually(lambda: not folder.exists())


def test_a_restarted_trainer_still_supplies_shortcuts(nodes, run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pulse_p2p")
    save_file(run.weights, tmp_path / "first.safetensors")
    publisher = nodes.publisher()
    for weights in (run.weights, *(run.step() for _ in range(70))):  # so that the snapshot is renewed
        publisher.publish(weights).result(LONG)
    publisher.close()
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a", start_from=tmp_path / "first.safetensors")
    assert follower.wait(71, LONG) == 71
    assert_same(nodes.weights(follower), run.weights)
    assert fetched(nodes.events["a"][0]) < sum(tensor.nbytes for tensor in run.weights.values()) / 10
    assert "is version 1" in caplog.text


def test_limited_nodes_sync(nodes, run):
    publisher = nodes.publisher(max_upload="20Mbit")
    follower = nodes.follower(publisher.invite, "a", max_download=2e6)
    for _ in range(3):
        follower.wait(publisher.publish(run.step()).result(LONG), LONG)
    assert_same(nodes.weights(follower), run.weights)
    assert nodes.events["a"][-1]["total_received"] > sum(map(fetched, nodes.events["a"]))


def test_a_seed_is_the_way_in_when_nobody_can_dial_the_trainer(nodes, run, tmp_path):
    publisher = nodes.publisher(tuning=FIXED)
    invite = Invite.parse(publisher.invite)
    nowhere = Invite(invite.swarm, invite.secret, ()).encode()
    publisher.close()
    seed = nodes.process("seed", "seed", nowhere)
    address = seed.wait("ready")["addresses"][0]
    publisher = nodes.publisher(tuning=FIXED, peers=[address])
    printed = pulse("invite", "--home", tmp_path / "trainer", "--peer", address).stdout
    assert Invite.parse(printed).contacts[0] == Contact.parse(address)

    kinds, work = [], publisher.node.driver._work
    publisher.node.driver._work = lambda command: kinds.append(command.item.kind) or work(command)
    publisher.publish(run.weights).result(LONG)
    follower = nodes.follower(seed.wait("ready")["invite"], "a", tuning=FIXED)
    follower.wait(1, LONG)
    for _ in range(2):
        follower.wait(publisher.publish(run.step()).result(LONG), LONG)
    assert nodes.vias("a") == [(1, "full"), (2, "patch"), (3, "patch")]
    assert (follower._core.traffic.from_trainer, kinds) == (0, [Kind.BLOCK] * 16)
    assert_same(load_file(nodes.export(follower) / "model.safetensors"), run.weights)
    assert seed.wait("fetched", 3)
    assert not list((tmp_path / "seed").rglob("*.safetensors"))

    def roles():
        listed = pulse("status", nowhere, "--peer", address, "--listen", LOOPBACK, "--json").stdout
        return {peer["role"] for peer in json.loads(listed or "{}").get("peers", ())}

    eventually(lambda: "seed" in roles())
    assert seed.stop() == 0
