"""One node's side of the swarm protocol.

The driver reports what happened through the methods below, then calls `poll` and carries out the commands
that it returns. It also calls `poll` a few times a second, which is all the timers that the core needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from pulse_p2p.errors import PeerError, Untrusted
from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.commands import BlockRead, Command, Drop, Holdings, ReadBlock, Result, Send, Warn
from pulse_p2p.protocol.library import Library
from pulse_p2p.protocol.messages import (
    Ack,
    Announce,
    Have,
    Item,
    Kind,
    Message,
    Piece,
    Refuse,
    Request,
    Status,
)
from pulse_p2p.protocol.neighbour import Neighbour
from pulse_p2p.protocol.offers import Offers
from pulse_p2p.protocol.picker import Picker
from pulse_p2p.protocol.planner import Planner
from pulse_p2p.protocol.tuning import Tuning
from pulse_p2p.records.blobs import Ref, hash_of
from pulse_p2p.records.ledger import Conflict
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.version import VersionInfo

_BITMAP_SECONDS = 0.5  # how often a joiner tells its neighbours which blocks it has gained


@dataclass
class Traffic:
    """Bytes of chunks, blocks and records, without framing."""

    from_trainer: int = 0
    from_peers: int = 0
    sent: int = 0


class Core:
    def __init__(self, swarm: bytes, tuning: Tuning, random: Random, *, is_trainer: bool) -> None:
        self.tuning = tuning
        self.is_trainer = is_trainer
        self.library = Library(swarm, tuning.patch_cache)
        self.planner = Planner(self.library, tuning)
        self.neighbours: dict[str, Neighbour] = {}
        self.traffic = Traffic()
        self._offers = Offers(self.library, rationed=is_trainer)
        self._picker = Picker(self.library, random)
        self._out: list[Command] = []
        self._told, self._told_at = self.planner.status, 0.0
        self._pruned = (0, 0)
        self._conflict = 0

    @property
    def head(self) -> Announcement | None:
        return self.library.ledger.get(self.library.ledger.head)

    def hold(self, info: VersionInfo, chunks: Sequence[bytes | None], holdings: Holdings, now: float) -> None:
        """The replica is at this version, which was just published or read from the home folder."""
        self.library.add(info, chunks)
        self.planner.resume(info, holdings, now)

    def announced(self, announcement: Announcement) -> None:
        try:
            self.library.ledger.add(announcement)
        except Conflict as conflict:
            if announcement.version != self._conflict:
                self._conflict = announcement.version
                self._out.append(Warn(f"Keeping the first manifest: {conflict}."))

    def connected(self, peer: str, is_trainer: bool, now: float) -> None:
        self.neighbours[peer] = Neighbour(peer, is_trainer, now)
        self._out.append(Send(peer, self.planner.status))

    def disconnected(self, peer: str, now: float) -> None:
        if neighbour := self.neighbours.pop(peer, None):
            for download in neighbour.downloads.open.values():
                self.planner.progressed(download.item, now)  # the others get their full time to supply it
        self._out = [
            command for command in self._out if not (isinstance(command, Send) and command.peer == peer)
        ]

    def received(self, peer: str, message: Message, now: float) -> None:
        if neighbour := self.neighbours.get(peer):
            neighbour.heard_at = now
            try:
                self._handle(neighbour, message, now)
            except PeerError as error:
                self._drop(peer, str(error), now, dishonest=True)

    def finished(self, result: Result, now: float) -> None:
        if isinstance(result, BlockRead):
            asked = result.command
            neighbour = self.neighbours.get(asked.peer)
            if neighbour and neighbour.uploads.block_read(asked.request, asked.key, result.reply):
                self._out += [Send(asked.peer, Refuse(asked.request))] if result.reply is None else []
        elif isinstance(result, Holdings):
            self.planner.moved(result, now)
        else:
            self.planner.installed(result, now)
            if not result.honest:
                self._drop(result.peer, "it sent a block that fails its hash", now, dishonest=True)

    def poll(self, now: float) -> list[Command]:
        for neighbour in list(self.neighbours.values()):
            waiting = neighbour.downloads.waiting_since if neighbour.downloads.open else now
            if now - min(neighbour.heard_at, waiting) > self.tuning.stall:
                self._drop(neighbour.id, "it stopped answering", now, dishonest=False)
        neighbours = list(self.neighbours.values())
        if not self.is_trainer:
            self._out += self.planner.jobs(neighbours, now)
            self._out += self._picker.pick(self.planner.wants(now), neighbours, now)
        if self._pruned != (state := (self.planner.current, self.library.ledger.head)):
            self._pruned = state
            self.library.prune(self.planner.current)
            self._offers.prune(neighbours)
        tell = self._status_is_due(now)
        for neighbour in neighbours:
            self._speak(neighbour, tell, now)
        commands, self._out = self._out, []
        return commands

    def _status_is_due(self, now: float) -> bool:
        status, told = self.planner.status, self._told
        if (status.version, status.whole) != (told.version, told.whole):
            interval = 0.0
        else:  # an unchanged status shows that this node is alive
            interval = self.tuning.stall / 4 if status == told else _BITMAP_SECONDS
        if now - self._told_at < interval:
            return False
        self._told, self._told_at = status, now
        return True

    def _speak(self, neighbour: Neighbour, status_is_due: bool, now: float) -> None:
        messages: list[Message] = []
        if neighbour.downloads.unacknowledged:
            messages.append(Ack(neighbour.downloads.unacknowledged))
            neighbour.downloads.unacknowledged = 0
        if self.tuning.push and (head := self.head) and head.version > max(neighbour.head, neighbour.version):
            neighbour.head = head.version
            messages.append(Announce(head.raw))
        if status_is_due:
            messages.append(self.planner.status)
        messages += self._offers.news(neighbour, len(self.neighbours))
        for piece in neighbour.uploads.pieces(now):
            self.traffic.sent += len(piece.data)
            messages.append(piece)
        self._out += [Send(neighbour.id, message) for message in messages]
        self._out += [ReadBlock(neighbour.id, *wanted) for wanted in neighbour.uploads.blocks_to_read()]

    def _handle(self, neighbour: Neighbour, message: Message, now: float) -> None:
        match message:
            case Status(version, whole, missing):
                neighbour.version, neighbour.whole, neighbour.missing = (
                    version,
                    whole,
                    bitset.from_bytes(missing),
                )
            case Announce(raw):
                announcement = self.library.ledger.verify(raw)
                neighbour.head = max(neighbour.head, announcement.version)
                self.announced(announcement)
            case Have(version, chunks):
                neighbour.claims(version, bitset.from_bytes(chunks))
            case Request(request, item):
                data = self.library.read(item)
                if data is None and item.kind != Kind.BLOCK:
                    self._out.append(Send(neighbour.id, Refuse(request)))
                else:
                    neighbour.uploads.add(request, item, data)
            case Refuse(request):
                item = neighbour.downloads.refuse(request, now)
                if item.kind == Kind.CHUNK and item.version in neighbour.chunks:
                    neighbour.chunks[item.version] &= ~(1 << item.index)
            case Ack(pieces):
                neighbour.uploads.acknowledged(pieces, now)
            case Piece():
                item, data = neighbour.downloads.add(message, now)
                self.planner.progressed(item, now)
                if neighbour.is_trainer:
                    self.traffic.from_trainer += len(message.data)
                else:
                    self.traffic.from_peers += len(message.data)
                if data is not None:
                    self._accept(neighbour, item, data, now)

    def _accept(self, neighbour: Neighbour, item: Item, data: bytes, now: float) -> None:
        """Nothing is kept, and so nothing is offered to others, before it has been verified."""
        if item.kind == Kind.CHUNK:
            if patch := self.library.patches.get(item.version):
                if Ref.of(data) != patch.info.chunk(item.index):
                    raise Untrusted(f"chunk {item.index} of version {item.version} fails its hash")
                patch.add(item.index, data)
        elif item.kind == Kind.BLOB:
            if hash_of(data) != item.key:
                raise Untrusted("a layout, table or file fails its hash")
            self.library.blobs[item.key] = data
        elif item.kind == Kind.MANIFEST:
            announcement = self.library.ledger.verify(data)
            if announcement.version != item.version:
                raise Untrusted("it sent the manifest of another version")
            self.announced(announcement)
        else:
            self.planner.block_arrived(neighbour, item.key, data, now)

    def _drop(self, peer: str, reason: str, now: float, *, dishonest: bool) -> None:
        self.disconnected(peer, now)
        self._out.append(Drop(peer, reason, dishonest))
