"""What a node measures about itself, for its own user and for monitors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from pulse_p2p.limits import HISTORY
from pulse_p2p.records import journal, peers
from pulse_p2p.records.account import Account
from pulse_p2p.records.peers import Arrived, Report
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.core import Core, Traffic
from pulse_p2p.swarm.progress import Progress, progress

_RATE_SECONDS = 10


@dataclass
class Work:
    """A volunteer's engine writes this, from its own thread. A trainer counts what it has accepted."""

    engine: str = ""
    device: str = ""
    serving: int = 0
    rollouts: int = 0
    tokens: int = 0
    accepted: int | None = None  # tokens over the life of the swarm, as the trainer says
    behind: int = 0  # on a trainer, the versions by which each rollout was stale, added up
    rests: str = ""  # why a volunteer does
    takes_prompts: bool = True  # from the trainer


@dataclass(frozen=True)
class Activity:
    progress: Progress
    version: int  # the last that was whole
    head: int
    mirrored: int | None  # the newest version in its mirror, if it has one
    neighbours: int
    is_finished: bool
    traffic: Traffic
    work: Work
    up: float  # bytes a second
    down: float
    tokens: float  # a second


class Telemetry:
    def __init__(self, core: Core) -> None:
        self.work = Work()
        self.patches_sent = 0  # the sum of `uploaded` in all the entries that a trainer has had
        self.account: Callable[[float, float], Account | None] = lambda now, unix: None  # a trainer's
        self.mirrored: Callable[[], int | None] = lambda: core.mirror.last if core.mirror else None
        self._core = core
        self._samples: deque[tuple[float, int, int, int]] = deque(maxlen=_RATE_SECONDS + 1)
        self._heard: dict[int, float] = {}  # when, of the versions that are not here yet
        self._head = 0
        self._synced = core.planner.synced
        self._since = 0  # versions up to this one were out before the node started
        self._arrivals: deque[Arrived] = deque(maxlen=peers.ARRIVALS)
        self._entries: deque[journal.Entry] = deque(maxlen=journal.ENTRIES)

    def observe(self, now: float, unix: float) -> None:
        """Call it whenever the core may have moved, and every second at least."""
        core, head, synced = self._core, self._core.cache.ledger.head, self._core.planner.synced
        if not self._samples or now - self._samples[-1][0] >= 1:
            self._samples.append((now, core.traffic.stream_out, core.traffic.stream_in, self.work.tokens))
            self.entries()
        if head < self._head or synced < self._synced:  # a new epoch has taken versions back
            self._heard, self._head, self._synced = {}, 0, 0
            self._arrivals.clear()
        if not self._since:
            self._since = max((neighbour.version for neighbour in core.neighbours.values()), default=0)
        if head > self._head:
            coming = range(max(self._synced, head - HISTORY) + 1, head + 1)
            self._heard, self._head = {version: self._heard.get(version, now) for version in coming}, head
        if synced > self._synced:
            if core.is_trainer:
                self._enter(synced, unix)
            for version in range(
                max(self._synced or synced, self._since, synced - peers.ARRIVALS) + 1, synced + 1
            ):
                self._arrivals.append(
                    Arrived(version, round(1000 * (now - self._heard.get(version, now))), int(unix))
                )
            self._synced = synced

    def serving(self) -> tuple[int, str]:
        return self.work.serving, self.work.rests

    def activity(self) -> Activity:
        core = self._core
        (began, *before), (now, *after) = (
            (self._samples[0], self._samples[-1]) if self._samples else [(0, 0, 0, 0)] * 2
        )
        rates = [(new - old) / max(now - began, 1) for old, new in zip(before, after, strict=True)]
        traffic, work = replace(core.traffic), replace(self.work)
        versions = core.planner.synced, core.cache.ledger.head, self.mirrored()
        return Activity(
            progress(core), *versions, len(core.neighbours), core.is_finished, traffic, work, *rates
        )

    def report(self) -> Report:
        now, work = (activity := self.activity()).progress, activity.work
        return Report(
            work.serving,
            work.engine,
            work.device[: peers.DEVICE_CHARS],
            now.version,
            now.done,
            now.total,
            bitset.to_bytes(_condensed(now.held, now.count)),
            round(activity.up),
            round(activity.down),
            round(activity.tokens, 1),
            tuple(self._arrivals),
            work.rests,
            work.takes_prompts,
        )

    def entries(self) -> tuple[journal.Entry, ...]:
        for place, entry in enumerate(list(self._entries)):
            if (patch := self._core.cache.patches.get(entry.version)) and patch.uploaded > entry.uploaded:
                self.patches_sent += patch.uploaded - entry.uploaded
                self._entries[place] = replace(entry, uploaded=patch.uploaded)
        return tuple(self._entries)

    def _enter(self, version: int, unix: float) -> None:
        info = self._core.planner.info
        assert info is not None
        manifest = info.manifest
        sizes = manifest.patch.size if manifest.patch else 0, manifest.model_bytes
        self.entries()  # before the patches are pruned
        self._entries.append(
            journal.Entry(version, manifest.step, int(unix), manifest.changed, info.layout.count, *sizes, 0)
        )


def _condensed(held: int, count: int) -> int:
    """A bit for each part of the items, set if all of them are held."""

    def is_held(part: int) -> bool:
        start = part * count // peers.PIECES
        mask = bitset.full(max((part + 1) * count // peers.PIECES - start, 1))
        return held >> start & mask == mask

    return bitset.of(filter(is_held, range(peers.PIECES if count else 0)))
