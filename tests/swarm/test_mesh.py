"""Introductions and places, with production cores under a fake clock."""

from dataclasses import replace
from ipaddress import ip_network
from itertools import combinations
from random import Random
from statistics import mean

import pytest

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_SEEK_BURST, MAX_SEEK_RATE, MAX_UNANSWERED_DIALS, UNANSWERED_SECONDS
from pulse_p2p.records import wire
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.commands import Leave, Meet, Send
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.whereabouts import Route, Whereabouts
from pulse_p2p.swarm.messages import Card, Found, Seek
from pulse_p2p.swarm.sim.network import CONE, SYMMETRIC, Link
from pulse_p2p.swarm.sim.swarm import MBIT, Swarm, bound
from pulse_p2p.swarm.tuning import Tuning

OPEN = Link(20 * MBIT)
HOME, STRICT = (replace(OPEN, dialable=False, router=router) for router in (CONE, SYMMETRIC))
OWN = "11.0.0.1"


def name(number):
    return f"{number:032d}".replace("0", "z")


def card(number, host, *local, tcp_port=0):
    return Card(
        Contact(name(number), tuple(Endpoint(each, 7) for each in local)), Endpoint(host, 7), tcp_port
    )


class Node:
    """One core behind a router at OWN, with a single neighbour, so that it takes up every search."""

    def __init__(self, **tuning):
        self.core, self.now = Core(bytes(32), Tuning(stall=1e9, **tuning), Random(0), is_trainer=False), 100.0
        self.here = Whereabouts(card(5, OWN, "192.168.1.2").local, (ip_network("192.168.1.0/24"),), 7)
        self.core.introductions.here = self.here
        self.link(1, "11.0.0.2")

    def link(self, number, host, seen=OWN, is_udp=False):
        self.core.connected(
            name(number), False, self.now, Route(Endpoint(host, 7), Endpoint(seen, 9), is_udp)
        )

    def poll(self, kind, after=0.0):
        self.now += after
        commands = self.core.poll(self.now)
        return [c for c in commands if isinstance(c.message if isinstance(c, Send) else c, kind)]

    def tell(self, message, sender=1):
        self.core.received(name(sender), messages.decode(messages.encode(message)), self.now)

    def introduce(self, other, after=0.0):
        self.poll(Meet, after)
        self.tell(Seek(1, other, 0, 1))
        return self.poll(Meet)


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "0.0.0.0", "localhost", "example.org"),
        *("169.254.1.1", "224.0.0.1", "255.255.255.255", "192.168.1.1", "10.0.0.1", "2600::1"),
    ],
)
def test_an_introduction_never_leads_to_loopback_or_into_a_private_network(host):
    node = Node()
    assert node.introduce(card(9, host, tcp_port=7)) == []
    (meet,) = node.introduce(card(9, "11.0.0.9", host))
    assert (meet.tcp, meet.udp) == ((), Endpoint("11.0.0.9", 7))


def test_only_a_peer_behind_the_same_router_is_dialled_on_the_local_network():
    (meet,) = Node().introduce(card(9, OWN, "127.0.0.1", "10.0.0.1", "192.168.1.3"))
    assert meet.tcp == (Endpoint("192.168.1.3", 7),)


def test_a_bystander_gets_two_dials_in_two_minutes_whatever_ids_and_ports_are_named():
    node, dials = Node(), []
    for number in range(10, 10 + int(UNANSWERED_SECONDS) - 1):
        dials += node.introduce(card(number, "11.0.0.9", tcp_port=number), after=1)
        node.link(number, "11.0.0.66")  # the liar itself answers under that id
        node.core.disconnected(name(number), node.now)
    assert len(dials) == MAX_UNANSWERED_DIALS
    assert node.introduce(card(9, "11.0.0.9"), after=5)


def test_a_host_that_answers_may_be_dialled_again_and_again():
    node = Node()
    for number in range(10, 20):
        assert node.introduce(card(number, "11.0.0.9"))
        node.link(number, "11.0.0.9", is_udp=True)
        node.core.disconnected(name(number), node.now)


def test_a_flood_of_searches_is_cut_to_the_rate():
    node, passed = Node(neighbours=1), 0
    node.link(2, "11.0.0.3")
    for nonce in range(1000):
        node.tell(Seek(nonce, card(9, "11.0.0.9"), 3, 1))
        passed += len(node.poll(Seek, after=0.01))
    assert passed == pytest.approx(MAX_SEEK_BURST + 10 * MAX_SEEK_RATE, abs=1)


def test_an_answer_counts_once_and_only_from_where_the_search_went():
    node = Node()
    sent = node.poll(Seek)[0]
    node.link(2, "11.0.0.3")
    for sender, nonce, number, dials in ((2, 0, 7, 0), (1, 1, 7, 0), (1, 0, 8, 1), (1, 0, 9, 0)):
        node.tell(Found(sent.message.nonce + nonce, card(number, f"11.0.0.{number}")), sender)
        assert len(node.poll(Meet)) == dials


def test_a_card_with_no_such_port_is_malformed():
    with pytest.raises(Malformed):
        wire.convert(Card, wire.parse(wire.pack((card(9, OWN).local, Endpoint(OWN, 7), 1 << 16))))


def test_the_public_address_goes_by_the_majority_outside_the_home_and_follows_a_change():
    node = Node()
    node.link(2, "11.0.0.3", is_udp=True), node.link(3, "11.0.0.4", seen="11.0.0.99")
    for number in (11, 12, 13):
        node.link(number, f"192.168.1.{number}", seen="192.168.1.2")
    node.here.open_port = 7
    assert (node.here.card().udp, node.here.reach) == (Endpoint(OWN, 9), "open")
    node.core.disconnected(name(1), node.now), node.core.disconnected(name(2), node.now)
    assert (node.here.card().udp, node.here.reach) == (Endpoint("11.0.0.99", 7), "unknown")


def test_a_node_that_is_full_of_released_peers_still_introduces_a_guest_and_then_lets_it_go():
    node = Node(most_neighbours=3)
    for number in (2, 3):
        node.core.connected(name(number), False, node.now)
    assert not node.core.places.admits(False, can_move=False) and node.core.places.admits(
        False, can_move=True
    )
    node.link(4, "11.0.0.4")
    node.tell(Seek(1, card(4, "11.0.0.4"), 1, 1), sender=4)
    assert [send.peer for send in node.poll(Seek) if send.message.nonce == 1] == [name(1)]
    assert node.poll(Leave, after=29) == [] and node.poll(Leave, after=2) == [Leave(name(4))]


def settled(links, seconds=30, **options):
    swarm = Swarm(OPEN, links, 10**7, **options)
    swarm.network.run(seconds)
    return swarm


def test_a_crowded_node_gives_notice_to_old_neighbours_as_well_as_new():
    node = Node(most_neighbours=96)
    for number in range(10, 105):
        node.link(number, f"11.0.1.{number}")
    asked = {command.peer for command in node.poll(messages.Crowded)}
    assert len(asked) == 32
    assert 8 <= len(asked & {name(number) for number in range(10, 57)}) <= 24


def test_homes_alone_spread_a_patch_without_leaning_on_the_trainer():
    swarm, patch = settled([HOME] * 8, 10), 2 * 10**6
    assert max(swarm.spread(patch)) < 1.5 * bound(patch, OPEN, [HOME] * 8)
    assert swarm.trainer.host.sent < 1.5 * patch


def test_the_trainers_later_copies_go_to_peers_that_few_can_reach():
    swarm = settled([OPEN] * 2 + [HOME] * 11 + [STRICT] * 3, 10)
    swarm.spread(8 * 10**6)
    given = [swarm.trainer.host.core.neighbours[p.host.name].exchange(2).given for p in swarm.followers]
    homes, strict = (mean(chunks.bit_count() for chunks in group) for group in (given[2:13], given[13:]))
    assert strict > homes


def test_the_mesh_heals_without_the_trainer():
    swarm = settled([HOME] * 8, 10)
    swarm.remove(swarm.trainer)
    names = [peer.host.name for peer in swarm.followers]
    for place, one in enumerate(names):
        for other in names[place + 2 :]:  # only a chain is left
            swarm.network.cut(one, other)
    swarm.network.run(30)
    assert min(len(peer.host.core.neighbours) for peer in swarm.followers) >= 6


def test_groups_that_have_filled_each_others_places_mix():
    swarm = Swarm(OPEN, [HOME] * 20, 10**7)
    swarm.remove(swarm.trainer)
    network, names = swarm.network, [peer.host.name for peer in swarm.followers]
    for each in names:
        network.isolate(each)
    for pair in (
        *combinations(names[:10], 2),
        *combinations(names[10:], 2),
        *zip(names[:2], names[10:], strict=False),
    ):
        network.connect(*pair, is_udp=True)
    network.run(40)
    cores = [peer.host.core for peer in swarm.followers]
    assert sum(other in core.neighbours for core in cores[:10] for other in names[10:]) > 15
    assert 8 <= mean(len(core.neighbours) for core in cores) <= 11


@pytest.mark.slow
def test_an_entry_point_lets_go_of_those_who_can_punch_and_keeps_those_who_cannot():
    swarm = settled([HOME] * 110 + [STRICT] * 10, 60, failing_pairs=0.3)
    entry = swarm.trainer.host.core.neighbours
    assert all(peer.host.name in entry for peer in swarm.followers[110:]) and len(entry) <= 18
    assert min(len(peer.host.core.neighbours) for peer in swarm.followers[:110]) >= 6
    assert max(swarm.spread(10**5)) < 10
