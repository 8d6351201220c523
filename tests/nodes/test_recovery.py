"""Backups, halts, handovers and damaged homes, with real daemons."""

import json
import shutil
import time

import pytest
import torch

import pulse_p2p
from pulse_p2p.monitoring.observer import observe
from pulse_p2p.nodes.trainer.handover import hand_over
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.home import Home
from pulse_p2p.text import parse_size
from tests.support.models import tiny_model
from tests.support.nodes import LONG, LOOPBACK, eventually, neighbours, pulse, serving
from tests.support.weights import Run, assert_same

HERE = Endpoint("127.0.0.1", 0)


def spread(publisher, weights, follower):
    version = publisher.publish(weights).result(LONG)
    eventually(lambda: follower.digest == parts_of(publisher).author.last.manifest.digest.hex())
    assert follower.wait(version, LONG) == version
    return version


def backed_up(nodes, run):
    """A swarm at version 3, whose trainer is stopped, and has a backup from version 1."""
    publisher = nodes.publisher()
    follower = nodes.follower(publisher.invite, "a")
    spread(publisher, run.weights, follower)
    publisher.close(0)
    shutil.copytree(nodes.folder / "trainer", nodes.folder / "backup")
    publisher = nodes.publisher()
    spread(publisher, run.step(), follower), spread(publisher, run.step(), follower)
    publisher.close(0)
    return follower


def test_a_trainer_restored_from_a_backup_takes_a_new_number_though_no_peer_is_online(nodes, monkeypatch):
    monkeypatch.setattr("pulse_p2p.store.numbers._VERSION_NANOSECONDS", 1)  # as if it were weeks old
    (follower := backed_up(nodes, run := Run())).close()
    publisher = nodes.publisher("backup", tuning={"hearing": 0})
    version = publisher.publish(run.step()).result(LONG)
    follower = nodes.follower(publisher.invite, "a")
    assert follower.wait(version, LONG) == version > 3
    assert spread(publisher, run.step(), follower) == version + 1
    assert_same(nodes.weights(follower), run.weights)


def test_a_halt_outlasts_a_restart_and_ends_with_a_handover(nodes, caplog):
    follower = backed_up(nodes, run := Run())
    invite = follower.invite
    follower.close()
    for name in ("network", "signed"):  # as a thief would
        (nodes.folder / "backup" / name).unlink()
    publisher = nodes.publisher("backup")
    for seed in (8, 9):
        publisher.publish(Run(seed=seed).weights).result(LONG)
    follower = nodes.follower(invite, "a", peers=publisher.addresses)
    eventually(
        lambda: parts_of(publisher).core.cache.ledger.conflict and follower.progress().state == "halted"
    )
    with pytest.raises(pulse_p2p.Halted, match="two manifests for version"):
        publisher.publish(run.weights)
    publisher.close(0), follower.close()
    follower = nodes.follower(invite, "a")
    assert (follower.progress().state, follower.version) == ("halted", 3)
    state = eventually(
        lambda: (
            (seen := observe(Invite.parse(follower.invite), [], HERE).state(time.time()))["stale"] and seen
        )
    )
    assert state["halted"]

    done = pulse("handover", "--home", nodes.folder / "backup", "--listen", LOOPBACK, "--json")
    assert json.loads(done.stdout)["epoch"] == 2, done.stderr
    assert spread(nodes.publisher("backup"), run.step(), follower) == 4
    assert_same(nodes.weights(follower), run.weights)


def test_a_swarm_that_is_handed_over_goes_on_with_a_patch_and_the_old_key_is_refused(nodes):
    publisher, run = nodes.publisher(), Run()
    follower = nodes.follower(invite := publisher.invite, "a")
    spread(publisher, run.weights, follower)
    publisher.close(0)
    shutil.copytree(home := nodes.folder / "trainer", nodes.folder / "thief")
    offline = (home / "owner.key").rename(nodes.folder / "offline.key")
    for key, words in [(None, "--owner-key"), (home / "trainer.key", "not this swarm's owner")]:
        with pytest.raises(pulse_p2p.PulseError, match=words):
            hand_over(Home(home), None, key, nodes.folder / "heir", [], HERE)
    hand_over(Home(home), None, offline, nodes.folder / "heir", [], HERE)
    assert not (nodes.folder / "heir" / "owner.key").exists()
    with pytest.raises(pulse_p2p.HomeError, match="handed its swarm over"):
        nodes.publisher()

    spread(nodes.publisher("heir"), run.step(), follower)
    assert nodes.vias("a") == [(1, "full"), (2, "patch")]
    thief = nodes.publisher("thief")
    eventually(lambda: parts_of(thief).core.cache.ledger.epoch == 2)
    with pytest.raises(pulse_p2p.Halted, match="epoch 2"):
        thief.publish(run.weights)
    thief.close(0)
    nodes.follower(invite, "trainer")  # the old home keeps the invite's address alive
    assert nodes.follower(invite, "newcomer").wait(2, LONG) == 2


def test_with_only_the_owners_key_a_swarm_and_its_volunteers_are_taken_back(nodes):
    thief = nodes.publisher("thief", dtype=torch.bfloat16)
    models = tiny_model(), tiny_model(seed=1)
    volunteer = nodes.volunteer(thief.invite, "a")
    thief.publish(models[0]).result(LONG), serving(thief, volunteer)
    eventually(lambda: observe(Invite.parse(thief.invite), [], HERE).head)
    key = nodes.folder / "thief" / "owner.key"
    hand_over(Home(nodes.folder / "new"), Invite.parse(thief.invite), key, None, [], HERE)
    owner = nodes.publisher("new", dtype=torch.bfloat16)
    owner.publish(models[1])
    assert owner.generate([1], max_tokens=1)[0].version == 2
    eventually(lambda: not thief.volunteers[0].connected)


def test_a_swarm_whose_trainer_has_lost_its_home_is_found_again_through_one_volunteer(nodes):
    publisher, run = nodes.publisher(), Run()
    publisher.publish(run.weights).result(LONG)
    follower = nodes.follower(invite := publisher.invite, "a", tuning={"dht_poll": 1000})
    follower.wait(1, LONG)
    publisher.close(0)
    key, peers = nodes.folder / "trainer" / "owner.key", [Contact.parse(follower.addresses[0])]
    eventually(lambda: observe(Invite.parse(invite), peers, HERE).head)
    hand_over(Home(nodes.folder / "new"), Invite.parse(invite), key, None, peers, HERE)
    assert spread(nodes.publisher("new"), run.step(), follower) == 2
    assert_same(nodes.weights(follower), run.weights)


def test_a_snapshot_whose_records_are_damaged_is_still_used(nodes):
    publisher, run = nodes.publisher(), Run()
    follower = nodes.follower(publisher.invite, "a")
    spread(publisher, run.weights, follower), spread(publisher, run.step(), follower)
    follower.close()
    for blob in (nodes.folder / "a" / "weights").glob("*.blob"):
        blob.write_bytes(b"damaged")
    follower = nodes.follower(publisher.invite, "a")
    follower.wait(2, LONG)
    assert nodes.events["a"][-1]["bytes_from_trainer"] < 80_000
    assert_same(nodes.weights(follower), run.weights)


def test_an_announced_address_leads_the_invite_and_no_name_tells_of_the_machine(nodes):
    publisher = pulse_p2p.Publisher(nodes.folder / "t", LOOPBACK, announce=["example.org", "[2001:db8::1]:7"])
    nodes.callback(publisher.close, 0)
    assert (
        publisher.node.setup.name
        == parts_of(publisher).gateway.model_name
        == f"node-{publisher.addresses[0][-6:]}"
    )
    first, second, own = Invite.parse(publisher.invite).contacts[0].endpoints
    assert (first, second) == (Endpoint("example.org", own.port), Endpoint("2001:db8::1", 7))
    nodes.follower(publisher.invite, "a")  # on loopback, so it dials neither of those
    eventually(lambda: neighbours(publisher))
    with pytest.raises(pulse_p2p.InputError, match=r"--announce .* cannot be dialled"):
        nodes.publisher("other", announce="31337")


def test_an_invite_in_the_wrong_place_is_not_repeated(tmp_path):
    invite = Invite(bytes(32), b"s" * 16, ()).encode()
    failed = pulse("publish", invite, "--home", tmp_path, "--listen", LOOPBACK)
    assert "pulse1-... does not exist" in failed.stderr


def test_sizes_read_as_people_type_them():
    assert list(map(parse_size, ["20GB", "20 GiB", "1.5g", "0", 7])) == [
        20 * 10**9,
        20 << 30,
        15 * 10**8,
        0,
        7,
    ]
    for bad in ("20", "-1GB", "lots", True):
        with pytest.raises(pulse_p2p.InputError):
            parse_size(bad)
