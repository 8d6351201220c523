"""A thousand peers' records, through the real keepers and reader, on modelled links and a fake clock."""

import asyncio
import selectors
from collections import Counter
from types import SimpleNamespace

import pytest

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.net import clock
from pulse_p2p.net.dht_calls import Calls
from pulse_p2p.net.dht_keepers import COPIES, KEEPERS, READ, Keepers
from pulse_p2p.net.dht_reader import Reader
from pulse_p2p.net.dht_shelf import CALL, Held, List, Shelf
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.peers import CLOSED, OPEN, PeerRecord

KEY, RECORD_BYTES, HOME_UPLINK = bytes(32), 580, 125_000
EVERYTHING = List(KEY, MAX_KNOWN_PEERS, has_statements=True)


class FakeTime(asyncio.SelectorEventLoop):
    def __init__(self):
        def skip(seconds):
            self.seconds += seconds
            return []

        self.seconds, selector = 1.0, selectors.SelectSelector()
        selector.select = skip
        super().__init__(selector)

    def time(self):
        return self.seconds


def distance(peer):
    return hash_of(peer.encode())


class Node:
    """Signatures are left out; `test_dht.py` has them."""

    distance = staticmethod(distance)

    def __init__(self, crowd, name, max_upload=None):
        self.crowd, self.name, self.is_frozen, self.received = crowd, name, False, 0
        self.link, self.upload, self.table = Throttle(HOME_UPLINK), Throttle(max_upload), {"open-0"}
        self.calls = Calls(self.send, self.upload, Throttle(None))
        self.shelf = Shelf(SimpleNamespace(public_key=KEY, takes=lambda *_: True, peer=self.read))
        self.keepers = Keepers(name, self, self.calls, self.shelf)
        self.reader, self.admit = Reader(self.keepers, self.calls, self.shelf), self.table.add
        crowd[name] = self

    def read(self, peer, *_):
        return PeerRecord(SimpleNamespace(id=peer), "", "", 1, "", None, OPEN if "open" in peer else CLOSED)

    def known(self, count):
        return sorted(self.table, key=distance)[:count]

    async def told_by(self, peer):
        return (await self.calls.ask(peer, "find", b"")).decode().split()

    async def send(self, peer, name, request):
        async def find(_):
            return " ".join(other.known(READ)).encode()

        if not (other := self.crowd.get(peer)):
            raise NetworkError("no answer")
        await asyncio.sleep(1000 if other.is_frozen else 0.05)
        reply = await other.calls.answer(other.shelf.answer if name == CALL else find, request)
        await other.link.take(len(reply) + 400)
        self.received += len(reply)
        return reply

    async def write(self, name=None):
        await self.keepers.store(Held(name or self.name, bytes(RECORD_BYTES), clock.now() + 30))

    async def look(self):
        began, self.received = clock.now(), 0
        await self.reader.read(self.keepers.nearest(READ), EVERYTHING)
        return clock.now() - began


@pytest.fixture
def run(monkeypatch):
    with asyncio.Runner(loop_factory=FakeTime) as runner:
        monkeypatch.setattr(clock, "now", runner.get_loop().time)
        yield runner.run


async def gathered(open_peers, **first):
    """They join one after another through the first. One node then writes for all behind routers."""
    crowd = {}
    for number in range(open_peers):
        node = Node(crowd, f"open-{number}", **first if number == 0 else {})
        await node.write()
    for _ in range(2):
        await asyncio.sleep(61)
        for node in crowd.values():
            await node.write()
        for node in crowd.values():
            await node.keepers.search()
    homes, monitor = Node(crowd, "homes"), Node(crowd, "monitor")
    await homes.keepers.search(), await monitor.keepers.search()
    return crowd, homes, monitor


async def report(homes, numbers):
    async def one(number):
        await asyncio.sleep(number / 100)
        await homes.write(f"home-{number:05}")

    await asyncio.gather(*map(one, numbers))


def homes_on(node):
    return sum("home" in name for name in node.shelf.own())


@pytest.mark.parametrize(("open_peers", "seconds"), [(1, 9), (40, 1.5)])
def test_a_monitor_gets_each_record_once_and_a_joiner_a_sample_of_open_peers(run, open_peers, seconds):
    async def main():
        crowd, homes, monitor = await gathered(open_peers)
        await asyncio.gather(*(node.write() for name, node in crowd.items() if "open" in name))
        await report(homes, range(1000))
        kept = Counter({name: homes_on(node) for name, node in crowd.items() if "open" in name})
        assert kept.total() == 1000 * min(COPIES, open_peers)
        assert open_peers == 1 or (len(+kept) == KEEPERS and max(kept.values()) < 250)
        assert 800 < homes.keepers.crowd() < 1200

        assert await monitor.look() < seconds and homes_on(monitor) == 1000
        assert monitor.received < 1.2 * (1000 + open_peers) * RECORD_BYTES
        await report(homes, range(100))
        await monitor.look()
        assert 100 * RECORD_BYTES < monitor.received < 0.25 * 1000 * RECORD_BYTES

        keeper = crowd[kept.most_common(1)[0][0]]
        await (joiner := Node(crowd, "joiner")).reader.read(
            [keeper.name], List(KEY, 16, has_statements=False)
        )
        assert len(joiner.shelf.own()) == 16 and joiner.received < 11_000
        assert {name for name in keeper.shelf.own() if "open" in name} <= joiner.shelf.own().keys()

    run(main())


def test_frozen_and_dead_keepers_hide_nobody_and_hold_nobody_up(run):
    async def main():
        crowd, homes, monitor = await gathered(20)
        dead, *frozen = homes.keepers.nearest(4)
        del crowd[dead]
        for name in frozen:
            crowd[name].is_frozen = True
        await report(homes, range(200))
        assert sum(homes_on(node) for name, node in crowd.items() if "open" in name) == 200 * COPIES
        assert await monitor.look() < 2 and homes_on(monitor) == 200

    run(main())


def test_a_keeper_answers_within_half_of_its_max_upload_and_is_still_read(run):
    async def main():
        crowd, homes, monitor = await gathered(1, max_upload=12_500)
        keeper, began = crowd["open-0"], clock.now()
        before = keeper.upload.total
        await report(homes, range(50))
        assert await monitor.look() > 3 and homes_on(monitor) == 50
        assert 50 * RECORD_BYTES < keeper.upload.total - before < 0.51 * 12_500 * (clock.now() - began)

    run(main())
