"""Ways for a simulated host to misbehave. Each takes the network and the host."""

from dataclasses import replace
from itertools import count

from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.commands import Send
from pulse_p2p.swarm.messages import Ack, Have, Item, Kind, Offer, Piece, Refuse, Request, Status

_OWN_IDS = 1 << 40


def corrupt(network, host):
    def tamper(peer, message):
        is_data = isinstance(message, Piece) and message.last and message.data
        return (
            replace(message, data=message.data[:-1] + bytes([message.data[-1] ^ 1])) if is_data else message
        )

    host.tamper = tamper


def silent(network, host):
    host.tamper = lambda peer, message: None


def withholding(network, host):
    """Claims every chunk, offers those that it has, and sends none."""

    def tamper(peer, message):
        if isinstance(message, Have) and (patch := host.core.cache.patches.get(message.version)):
            return replace(message, chunks=bitset.to_bytes(bitset.full(patch.info.count)))
        return None if isinstance(message, Piece) else message

    host.tamper = tamper
    _never_waits_for_acks(host)


def trickling(network, host):
    """Sends the first 300 bytes of a reply every few seconds, over and over."""

    def drip(peer, request, left):
        if left and peer in host.core.neighbours and network.hosts.get(host.name) is host:
            network._send(host, network.hosts[peer], [Piece(request, False, bytes(300))])
            network.at(network.now + 4, lambda: drip(peer, request, left - 1))

    def tamper(peer, message):
        if isinstance(message, Piece) and (peer, message.id) not in begun and len(message.data) > 3000:
            begun.add((peer, message.id))
            drip(peer, message.id, len(message.data) // 300)
        return None if isinstance(message, Piece | Refuse) else message

    begun = set()
    host.tamper = tamper
    _never_waits_for_acks(host)


def leeching(network, host):
    """Says that its uplink is huge, so that the trainer favours it, and passes nothing on."""

    def tamper(peer, message):
        if isinstance(message, Status):
            return replace(message, rate=1 << 40)
        return (
            Refuse(message.id)
            if isinstance(message, Piece)
            else None
            if isinstance(message, Offer)
            else message
        )

    host.tamper = tamper
    _never_waits_for_acks(host)


def flooding(network, host):
    """Keeps asking every neighbour for chunks that it has already."""
    core, ids, asking = host.core, count(_OWN_IDS), {}
    received, poll = core.received, core.poll

    def receive(peer, message, now):
        if isinstance(message, Piece | Refuse) and message.id >= _OWN_IDS and peer in core.neighbours:
            downloads = core.neighbours[peer].downloads
            downloads._arrivals += [round(1000 * now)] * isinstance(message, Piece)
            asking[downloads] = asking.get(downloads, 1) - (isinstance(message, Refuse) or message.last)
            core._spoke.append(core.neighbours[peer])
        else:
            received(peer, message, now)

    def poll_and_ask(now):
        commands = poll(now)
        for neighbour in core.neighbours.values():
            patch = core.cache.patches.get(neighbour.version)
            while patch and asking.setdefault(neighbour.downloads, 0) < 16:
                asking[neighbour.downloads] += 1
                item = Item(Kind.CHUNK, neighbour.version, (number := next(ids)) % patch.info.count)
                commands.append(Send(neighbour.id, Request(number, item)))
        return commands

    core.received, core.poll = receive, poll_and_ask


def mistimed(network, host):
    """Says that everything reached it ever later, to shrink its senders' windows."""
    delays = count(0, 50)

    def tamper(peer, message):
        return (
            Ack(tuple(at + next(delays) for at in message.arrivals)) if isinstance(message, Ack) else message
        )

    host.tamper = tamper


def _never_waits_for_acks(host):
    """What it keeps back is never acknowledged, which would stop an honest core from offering more."""
    received, poll = host.core.received, host.core.poll

    def poll_and_forget(now):
        for uploads in (neighbour.uploads for neighbour in host.core.neighbours.values()):
            if now - forgot_at.get(uploads, 0) > 0.5:
                forgot_at[uploads], uploads.in_flight, uploads.offers = now, 0, []
                uploads._flights.clear()
        return poll(now)

    forgot_at = {}
    host.core.received = lambda peer, message, now: isinstance(message, Ack) or received(peer, message, now)
    host.core.poll = poll_and_forget


LIARS = (corrupt, silent, withholding, trickling, leeching, flooding, mistimed)
