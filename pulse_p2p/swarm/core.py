"""One node's side of the swarm protocol.

The driver reports what happened through the methods below, then calls `poll` and carries out the commands
that it returns. It also calls `poll` once `tick` has passed, which is all the timers that the core needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from pulse_p2p.errors import NeedsUpgrade, NewerFormat, PeerError, Untrusted
from pulse_p2p.records.blobs import Ref, hash_of
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import (
    BlockRead,
    Command,
    Drop,
    Fail,
    Fetched,
    Holdings,
    Leave,
    Prepare,
    ReadBlock,
    Result,
    Send,
    Void,
)
from pulse_p2p.swarm.gossip.news import News
from pulse_p2p.swarm.gossip.offers import Offers
from pulse_p2p.swarm.gossip.picker import Picker, Wants, call_off
from pulse_p2p.swarm.gossip.uplink import Uplink
from pulse_p2p.swarm.mesh.introductions import Introductions
from pulse_p2p.swarm.mesh.places import Places
from pulse_p2p.swarm.mesh.whereabouts import Route
from pulse_p2p.swarm.messages import (
    Ack,
    Announce,
    Cancel,
    Crowded,
    Found,
    Have,
    Item,
    Kind,
    Message,
    Offer,
    Piece,
    Refuse,
    Request,
    Seek,
    Status,
)
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.sync import pace
from pulse_p2p.swarm.sync.mirror import Mirror, Stock
from pulse_p2p.swarm.sync.overload import Overload
from pulse_p2p.swarm.sync.planner import Planner
from pulse_p2p.swarm.sync.relay import Relay
from pulse_p2p.swarm.trust import Trust
from pulse_p2p.swarm.tuning import Tuning

_BUSY_TICK, _IDLE_TICK = 0.1, 0.25
_TEND_SECONDS = 0.5


@dataclass
class Traffic:
    """Bytes of chunks, blocks and records; and all bytes on the streams, which the driver counts."""

    from_trainer: int = 0
    from_peers: int = 0
    from_mirror: int = 0
    sent: int = 0
    stream_in: int = 0
    stream_out: int = 0


class Core:
    def __init__(
        self, swarm: bytes, tuning: Tuning, random: Random, *, is_trainer: bool, is_seed: bool = False
    ) -> None:
        self.tuning = tuning
        self.is_trainer = is_trainer
        self.cache = VersionCache(swarm, tuning.patch_cache)
        self.uplink = Uplink()
        self.planner = Planner(self.cache, tuning, prepares=not is_seed)
        self.neighbours: dict[str, Neighbour] = {}
        self.traffic = Traffic()
        self.is_supplying = True  # chunks and blocks
        self.mirror: Mirror | None = None
        self._offers = Offers(self.cache, self.uplink, random, is_trainer=is_trainer)
        self._picker = Picker(self.cache, tuning.patience, random)
        self._news = News(self.cache, tuning)
        self._relay = Relay(self.cache, tuning.stall) if is_seed else None
        self._trust = Trust(self.cache, self.planner, is_trainer=is_trainer)
        self.overload = Overload()
        self.places = Places(tuning, random, is_trainer=is_trainer)
        self.introductions = Introductions(self.places, random)
        self._out: list[Command] = []
        self._wants = Wants()
        self._spoke: list[Neighbour] = []  # since the last poll
        self._sweep_at = self._tend_at = 0.0
        self._pruned = (0, 0)

    @property
    def head(self) -> Announcement | None:
        return self.cache.ledger.get(self.cache.ledger.head)

    @property
    def is_finished(self) -> bool:
        return bool((head := self.head) and head.manifest.is_finished)

    @property
    def tick(self) -> float:
        """Short while chunks are moving, since those that are late wait on the clock."""
        return _BUSY_TICK if self._picker.coming or self.uplink.is_holding else _IDLE_TICK

    def swarm_is_behind(self, now: float) -> bool:
        """For a trainer: whether most peers, as its neighbours see them, lack its last version."""
        reports = [n.settled for n in self._following(self.neighbours.values(), now)]
        return pace.held_by_half(reports, self.planner.current) < self.planner.current

    def hold(self, info: VersionInfo, chunks: Sequence[bytes | None], holdings: Holdings, now: float) -> None:
        """The replica is at this version, which was just published or read from the home folder."""
        self.announced(info.announcement, now)
        self.cache.add(info, chunks)
        self.planner.resume(info, holdings, now)
        self._replan()

    def announced(self, announcement: Announcement, now: float) -> None:
        self._replan()
        head = self.cache.ledger.head
        for command in self._trust.add(announcement, list(self.neighbours.values())):
            if isinstance(command, Drop):
                self.disconnected(command.peer, now)
            self._out.append(command)
        if self.cache.ledger.head > head and (patch := announcement.manifest.patch):
            self.overload.announced(patch.size, now)

    def use_mirror(self, random: Random, *, is_only: bool) -> None:
        self.mirror = Mirror(self.cache, self.planner, self.tuning, random, is_only=is_only)

    def stocked(self, stock: Stock | None, now: float) -> None:
        """What the mirror has, or None while it cannot be read."""
        assert self.mirror is not None
        self.mirror.stocked(stock, now)
        self._replan()

    def mirrored(self, item: Item, data: bytes | None, now: float) -> None:
        """The answer to a `Fetch`, or None if it has failed."""
        assert self.mirror is not None
        is_sound = False
        try:
            if data is not None:
                self.traffic.from_mirror += len(data)
                self.planner.progressed(item, now)
                self._accept(
                    self.mirror.sender, Item(item.kind, key=item.key) if item.is_block else item, data, now
                )
                is_sound = True
        except NeedsUpgrade as error:
            self.outdated(error)
        except PeerError as error:
            self._out += self.mirror.lied(str(error))
        self.mirror.answered(item, now, is_sound=is_sound)
        self._replan()

    def connected(self, peer: str, is_trainer: bool, now: float, route: Route | None = None) -> None:
        """`route` is given if the peer takes part in introductions."""
        self.neighbours[peer] = Neighbour(peer, is_trainer, now)
        self.places.take(peer, is_trainer, route is not None, now)
        self.introductions.connected(peer, route, now)
        self._replan()

    def disconnected(self, peer: str, now: float) -> None:
        if neighbour := self.neighbours.pop(peer, None):
            self._spoke = [other for other in self._spoke if other is not neighbour]
            self.places.free(peer)
            self.introductions.disconnected(peer, now)
            self._replan()
            for download in neighbour.downloads.open.values():
                self.planner.progressed(download.item, now)  # the others get their full time to supply it
        self._out = [
            command for command in self._out if not (isinstance(command, Send) and command.peer == peer)
        ]

    def received(self, peer: str, message: Message, now: float) -> None:
        if neighbour := self.neighbours.get(peer):
            neighbour.heard_at = now
            if neighbour not in self._spoke:
                self._spoke.append(neighbour)
            try:
                self._handle(neighbour, message, now)
            except NeedsUpgrade as error:
                self.outdated(error)
            except PeerError as error:
                self._drop(peer, str(error), now, dishonest=not isinstance(error, NewerFormat))

    def outdated(self, error: NeedsUpgrade) -> None:
        """A key that has been replaced, and may have been stolen, cannot stop the node."""
        if error.epoch >= self.cache.ledger.epoch:
            self._out.append(Fail(error))

    def finished(self, result: Result, now: float) -> None:
        if isinstance(result, Prepare):
            self.planner.is_preparing = False
            return
        self._replan()
        if isinstance(result, BlockRead):
            self.planner.is_suspect |= result.damaged
            self._supply([result])
        elif isinstance(result, Void):
            self.planner.voided()
        elif isinstance(result, Holdings):
            self.planner.moved(result, now)
        else:
            if self._relay:
                self._supply(self._relay.checked(result))
            else:
                self.planner.installed(result, now)
            sender = self.neighbours.get(result.peer)
            is_unchecked = result.shortcut and sender and sender.hops  # a seed cannot check a shortcut
            if not result.honest and self.mirror and result.peer == self.mirror.sender.id:
                self._out += self.mirror.spoiled(result.key, now)
            elif not result.honest and not is_unchecked:
                self._drop(result.peer, "it sent a block that fails its hash", now, dishonest=True)

    def poll(self, now: float) -> list[Command]:
        """Most calls follow a piece or an offer, which need an answer and change no plans."""
        sweep = now >= self._sweep_at
        if sweep:
            self._sweep(now)
        neighbours = list(self.neighbours.values())
        if sweep:
            self._picker.write_off_late(neighbours, now)
        self._out += self._picker.take_offers(self._wants, neighbours, self._spoke, now)
        if sweep:
            self._out += self._picker.pick(self._wants, neighbours, now)
            self._read_blocks(neighbours, now)
        if self._picker.coming:
            self.uplink.expect_chunks(now)
        imminent = self._picker.imminent(neighbours, now)
        for n in neighbours:
            if n.uploads.queue:
                self._out += [Send(n.id, refusal) for refusal in n.uploads.fill(self.cache.read, imminent)]
        pieces = list(self.uplink.pieces(neighbours, now))
        self.traffic.sent += sum(len(piece.data) for _, piece in pieces)
        served = [n for n, _ in pieces]
        offers = self._offers.make(neighbours, served, imminent, now) if self.is_supplying else ()
        sends = [*offers, *(Send(n.id, piece) for n, piece in pieces)]
        self._tell(neighbours if sweep else self._spoke, sends, now)
        commands, self._out, self._spoke = [*self._out, *sends], [], []
        return commands

    def _sweep(self, now: float) -> None:
        if self.mirror and (newest := self.mirror.news()):
            self.announced(newest, now)
        for neighbour in list(self.neighbours.values()):
            waiting = neighbour.downloads.waiting_since if neighbour.downloads.open else now
            if now - min(neighbour.heard_at, waiting) > self.tuning.stall:
                self._drop(neighbour.id, "it stopped answering", now, dishonest=False)
        if self.introductions.here and now >= self._tend_at:
            self._tend_mesh(now)
        neighbours = list(self.neighbours.values())
        self._wants = self._plan(neighbours, now)
        if self._pruned != (state := (self.planner.current, self.cache.ledger.head)):
            self._pruned = state
            self.cache.prune(self.planner.current)
        self._news.prepare(self._status(neighbours, now), now)
        self._sweep_at = now + _BUSY_TICK

    def _tend_mesh(self, now: float) -> None:
        self._tend_at = now + _TEND_SECONDS
        leaving = self.places.to_leave(self.introductions.dial_target, now)
        for peer in leaving or self.places.end_swap(self._spare(), now):
            self.disconnected(peer, now)
            self._out.append(Leave(peer))
        self._out += self.places.give_notice(now)
        self._out += self.introductions.poll(self.planner.starving(now), now)

    def _spare(self) -> Iterator[str]:
        """Neighbours that can punch a hole to another, and have nothing to give or take. Oldest first."""
        here, head = self.introductions.here, self.cache.ledger.head
        if here and not self.is_trainer and self.planner.synced == head:
            for peer, route in here.routes.items():
                neighbour = self.neighbours[peer]
                if (
                    route.is_udp
                    and not neighbour.is_trainer
                    and neighbour.whole
                    and neighbour.version == head
                ):
                    yield peer

    def _replan(self) -> None:
        self._sweep_at = 0.0

    def _plan(self, neighbours: list[Neighbour], now: float) -> Wants:
        ledger, traffic, mirror = self.cache.ledger, self.traffic, self.mirror
        fetched = traffic.from_trainer + traffic.from_peers + traffic.from_mirror
        if self.is_trainer or ledger.conflict:
            return Wants()
        self._out += self.overload.poll(ledger.head, self.planner.synced, fetched, now)
        if self.overload.is_resting:
            self._out += call_off(neighbours, lambda _: True)
            return Wants()
        if mirror:
            self.planner.mirror = mirror.supply(neighbours, now)
        self._out += self.planner.writes(neighbours, self.uplink.rate, now)
        wants = self.planner.wants(now)
        if self._relay:
            self._out += self._relay.checks(now)
            self._relay.add_wants(wants, self.planner.current, neighbours)
        if mirror:
            self._out += mirror.pick(wants, neighbours, now)
        return wants

    def _read_blocks(self, neighbours: list[Neighbour], now: float) -> None:
        for neighbour in neighbours:
            for request, item in neighbour.uploads.blocks_to_read() if neighbour.uploads.queue else ():
                read = ReadBlock(neighbour.id, request, item)
                if (
                    command := self._relay.read(read, self.planner.info, neighbours, now)
                    if self._relay
                    else read
                ):
                    self._out.append(command)
        if self._relay:
            self._supply(self._relay.failed(neighbours))

    def _supply(self, results: Iterable[BlockRead]) -> None:
        for result in results:
            asked = result.command
            neighbour = self.neighbours.get(asked.peer)
            if neighbour and neighbour.uploads.block_read(asked.request, asked.item, result.reply):
                self._out += [Send(asked.peer, Refuse(asked.request))] if result.reply is None else []

    def _following(self, neighbours: Iterable[Neighbour], now: float) -> list[Neighbour]:
        return pace.following(neighbours, now - self.tuning.stall / 3)

    def _status(self, neighbours: list[Neighbour], now: float) -> Status:
        own = self.planner.status
        around = [n.version for n in self._following(neighbours, now)]
        if self._relay:
            own = self._relay.status(own, self.planner.info, neighbours)
        else:
            around.append(own.version)
        settled = min(own.version, pace.held_by_half(around, own.version))
        shortcuts = own.shortcuts or self.planner.start.is_origin
        ledger = self.cache.ledger
        return replace(
            own,
            shortcuts=shortcuts,
            settled=settled,
            rate=self.uplink.rate,
            epoch=ledger.epoch,
            tag=ledger.tag(own.version),
            turn=self.mirror.turn if self.mirror else 0,
        )

    def _tell(self, neighbours: list[Neighbour], sends: list[Send], now: float) -> None:
        """News goes ahead of the offers that depend on it, and of the Ack that declines one."""
        news, coming = self._news, self._picker.coming
        addressed = [command.peer for command in (*self._out, *sends) if isinstance(command, Send)]
        offered = {send.peer for send in sends if isinstance(send.message, Offer)}
        for peer in dict.fromkeys([*addressed, *(neighbour.id for neighbour in neighbours)]):
            neighbour = self.neighbours[peer]
            status, ack = news.status(neighbour, now), neighbour.downloads.acknowledge()
            messages = [
                *news.manifest(neighbour, peer in offered, now),
                status,
                *news.chunks(
                    neighbour, coming, bool(status or ack) or peer in addressed, peer in offered, now
                ),
                ack,
            ]
            self._out += [Send(peer, message) for message in messages if message]

    def _handle(self, neighbour: Neighbour, message: Message, now: float) -> None:
        if isinstance(message, Status):
            neighbour.epoch = message.epoch
        match message:
            case Status() | Have() if self._trust.is_elsewhere(neighbour):
                pass
            case Have():
                self._out += self._trust.compare(neighbour, message.version, message.tag)
                neighbour.claims(message)
            case Ack():
                self.uplink.acknowledged(neighbour, message, now)
            case Piece():
                self._piece(neighbour, message, now)
            case Offer():
                neighbour.downloads.offered(message, now)
            case Request(request, item):
                self._request(neighbour, request, item, now)
            case Status():
                self._out += self._trust.compare(neighbour, message.version, message.tag)
                neighbour.reported(message)
                self._replan()
            case Announce(raw):
                announcement = self.cache.ledger.verify(raw)
                if announcement.manifest.epoch >= self.cache.ledger.epoch:
                    neighbour.head = max(neighbour.head, announcement.version)
                self.announced(announcement, now)
            case Refuse(request):
                download = neighbour.downloads.refuse(request, now)
                self._replan()
                if download.item.kind == Kind.CHUNK and not download.cancelled:
                    neighbour.refused(download.item.version, download.item.index, now)
            case Cancel(request):
                if neighbour.uploads.cancel(request):
                    self._out.append(Send(neighbour.id, Refuse(request)))
            case Seek():
                self._out += self.introductions.sought(neighbour.id, message, now)
            case Found():
                self._out += self.introductions.found(neighbour.id, message, now)
            case Crowded():
                self.places.crowded(neighbour.id, now)
                self.introductions.hurry(now)

    def _request(self, neighbour: Neighbour, request: int, item: Item, now: float) -> None:
        data = self.cache.read(item)
        is_withheld = not self.is_supplying and (item.is_block or item.kind == Kind.CHUNK)
        if is_withheld or (data is None and not item.is_block and neighbour.uploads.offer_of(item) is None):
            self._out.append(Send(neighbour.id, Refuse(request)))
            return
        neighbour.uploads.add(request, item, data, self.uplink.rate, now)
        if item.is_block:
            self._replan()
        elif item.kind == Kind.CHUNK:
            if data:
                self.cache.patches[item.version].uploaded += len(data)
            exchange = neighbour.exchange(item.version)
            exchange.coming, exchange.given = (
                exchange.coming | 1 << item.index,
                exchange.given | 1 << item.index,
            )

    def _piece(self, neighbour: Neighbour, piece: Piece, now: float) -> None:
        download = neighbour.downloads.add(piece, now)
        if neighbour.downloads.has_moved and download.item.kind != Kind.MANIFEST:
            self.planner.progressed(download.item, now)
            if self.mirror and download.item.kind == Kind.CHUNK:
                self.mirror.peers_moved(now)
        if neighbour.is_trainer:
            self.traffic.from_trainer += len(piece.data)
        else:
            self.traffic.from_peers += len(piece.data)
        if piece.last and not download.cancelled:
            self._accept(neighbour, download.item, b"".join(download.parts), now)
            self._out += self._picker.arrived(download, self.neighbours.values(), now)

    def _accept(self, neighbour: Neighbour, item: Item, data: bytes, now: float) -> None:
        """Nothing is kept, and so nothing is offered to others, before it has been verified."""
        if item.kind == Kind.CHUNK:
            if (patch := self.cache.patches.get(item.version)) and patch.lacking >> item.index & 1:
                if Ref.of(data) != patch.info.chunk(item.index):
                    raise Untrusted(f"chunk {item.index} of version {item.version} fails its hash")
                patch.add(item.index, data)
                self._out += [] if patch.lacking else [Fetched(item.version)]
                if patch.wanted and not self._picker.is_asking(item.version):
                    return
        elif item.kind == Kind.BLOB:
            if hash_of(data) != item.key:
                raise Untrusted("a layout, table or file fails its hash")
            self.cache.blobs[item.key] = data
        elif item.kind == Kind.MANIFEST:
            announcement = self.cache.ledger.verify(data)
            if announcement.version != item.version:
                raise Untrusted("it sent the manifest of another version")
            self.announced(announcement, now)
            if self.cache.ledger.get(item.version):
                self.planner.progressed(item, now)
            else:  # it is void, or the manifests that lead to it have yet to come
                neighbour.downloads.rest(item, now)
        elif self._relay:
            self._supply(self._relay.arrived(neighbour, item, data, now))
        else:
            self.planner.block_arrived(neighbour, item, data, now)
        self._replan()

    def _drop(self, peer: str, reason: str, now: float, *, dishonest: bool) -> None:
        self.disconnected(peer, now)
        # While there are two manifests for a version, its hashes prove nothing about anyone.
        self._out.append(Drop(peer, reason, dishonest and not self.cache.ledger.conflict))
