"""A swarm as a monitor sees it, put together from DHT records. docs/monitoring.md describes the result.

There are two sources. The trainer signs the newest manifest and a journal of its versions, so those are
facts. Each peer's record is only its own word, and the view marks it so. A record's age tells how long its
peer has been silent, which is the only way to learn that a peer has died.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.monitoring.remembered import FORMAT, SAMPLES, VERSIONS, Remembered, Spread
from pulse_p2p.monitoring.run_view import RunView
from pulse_p2p.records import journal, peers
from pulse_p2p.records.address import Contact, merge
from pulse_p2p.records.journal import Journal
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.peers import GONE, TRAINER, Arrived, PeerRecord, Report
from pulse_p2p.swarm import bitset
from pulse_p2p.text import plain

State = dict[str, Any]

# Peers report every 10 s, and a monitor looks every 2 to 4 s. With the page's delay, gone shows within 30 s.
_STALE_SECONDS, _GONE_SECONDS, _FORGOTTEN_SECONDS = 16, 23, 600
_CLOCK_SECONDS = 6  # that two peers' clocks may differ by
_CONNECTING_SECONDS = 30  # an entry point that is down takes 20 to say so
_REMEMBERED_PEERS = 64
_SAMPLE_SECONDS = 5
_DENSE_SHARE = 0.2  # of the full size; an RL step takes under 0.02
_BEHIND = 3  # versions
_CARRYING = 2.5  # times a patch that the trainer has sent; with peers that reach each other it is under 1.7
_REACHES = (peers.OPEN, peers.PUNCHED, peers.CLOSED)

NO_VOLUNTEERS = "No volunteer is online. Each runs `pulse serve` with the invite."
FETCHING = ("joining", "resyncing", "patching")
SELF_REPORTED = (
    *("name", "role", "version", "serving", "lag", "state", "progress", "pieces"),
    *("engine", "device", "up", "down", "tokens_per_second", "addresses", "reach"),
    *("target", "target_progress"),
)


@dataclass
class _Peer:
    record: PeerRecord
    stamp: float  # when it wrote the record, by its own clock
    heard_at: float
    arrivals: dict[int, Arrived] = field(default_factory=dict)

    @property
    def report(self) -> Report:
        return self.record.report or Report()


class SwarmView:
    def __init__(self, began: float = -math.inf) -> None:
        """For a while after `began`, finding nobody means only that the monitor is still connecting."""
        self.run, self._began = RunView(), began
        self._spreads: dict[int, Spread] = {}
        self._contacts: tuple[Contact, ...] = ()
        self.head: Announcement | None = None
        self.reachable: dict[str, bool] = {}  # as the monitor has found by dialling
        self._peers: dict[str, _Peer] = {}
        self._entries: dict[int, journal.Entry] = {}
        self._lags: deque[tuple[int, float | None, int | None]] = deque(maxlen=SAMPLES)

    def announced(self, head: Announcement) -> None:
        if self.head is None or head.order > self.head.order:
            if self.head and head.manifest.epoch != self.head.manifest.epoch:
                self._entries = {v: e for v, e in self._entries.items() if v <= head.grant.last_version}
                self._spreads = {v: each for v, each in self._spreads.items() if v in self._entries}
            self.head = head

    def read(self, account: Journal) -> None:
        if self.head and account.epoch == self.head.manifest.epoch:
            entries = self._entries | {entry.version: entry for entry in account.entries}
            self._entries = dict(sorted(entries.items())[-VERSIONS:])

    def heard(self, record: PeerRecord, stamp: float, now: float) -> None:
        """Silence is timed by this clock alone, once a peer has been seen to write."""
        peer = self._peers.get(record.contact.id)
        if peer is None:
            heard_at = min(stamp + _CLOCK_SECONDS - 1, now)
            self._peers[record.contact.id] = peer = _Peer(record, stamp, heard_at)
        elif stamp > peer.stamp:
            if self._silence(peer, now) == GONE:
                self.reachable.pop(record.contact.id, None)
            peer.record, peer.stamp, peer.heard_at = record, stamp, now
        arrivals = peer.arrivals | {arrival.version: arrival for arrival in peer.report.arrivals}
        peer.arrivals = dict(list(arrivals.items())[-VERSIONS:])

    def slept(self, seconds: float, now: float) -> None:
        """This process did not run for so long, so it cannot have heard anyone."""
        self._began = now
        for peer in self._peers.values():
            peer.heard_at = min(peer.heard_at + seconds, now)

    def recall(self, remembered: Remembered, swarm: bytes) -> None:
        with suppress(PeerError):
            self.head = Announcement.verify(remembered.head, swarm)
        self._contacts, self._entries = remembered.peers, {each.version: each for each in remembered.entries}
        self._spreads = {each.version: each for each in remembered.spreads}
        self.run.add(remembered.periods)

    def remembered(self, now: float) -> Remembered:
        dialable = [record.contact for record in self.present(now) if self.reachable.get(record.contact.id)]
        self._contacts = merge(*sorted(dialable, key=lambda each: each.id), *self._contacts)[
            :_REMEMBERED_PEERS
        ]
        history = tuple(self._entries.values()), tuple(self._spreads.values()), self.run.periods
        return Remembered(FORMAT, self.head.raw if self.head else b"", self._contacts, *history)

    def present(self, now: float) -> list[PeerRecord]:
        return [peer.record for peer in self._peers.values() if self._silence(peer, now) != GONE]

    def state(self, now: float) -> State:
        self._forget(now)
        manifest = self.head.manifest if self.head else None
        listed = [self._describe(peer, now) for peer in self._peers.values()]
        listed.sort(key=lambda p: (p["state"] == GONE, p["role"] != TRAINER, p["name"], p["id"]))
        present = [peer for peer in listed if peer["state"] != GONE]
        lags = [p["lag"] for p in present if p["lag"] is not None and p["role"] != TRAINER]
        if now - self._lags[-1][0] >= _SAMPLE_SECONDS if self._lags else lags:
            self._lags.append((int(now), statistics.median(lags) if lags else None, max(lags, default=None)))
        others = [
            (p, self._silence(p, now) == GONE) for p in self._peers.values() if p.record.role != TRAINER
        ]
        state = {
            "version": manifest.version if manifest else 0,
            "step": manifest.step if manifest else None,
            "digest": manifest.digest.hex() if manifest else None,
            "epoch": manifest.epoch if manifest else None,
            "name": plain(self.head.swarm_name) if self.head else None,
            "full_bytes": manifest.model_bytes if manifest else None,
            "stale": all(peer["role"] != TRAINER for peer in present),
            "halted": any(peer["state"] == "halted" for peer in present),
            "time": now,
            "self_reported": SELF_REPORTED,
            "peers": listed,
            "versions": self._versions(others),
            "connecting": not present and now - self._began < _CONNECTING_SECONDS,
            **self.run.state(manifest),
            "lag": [{"time": at, "median": median, "most": most} for at, median, most in self._lags],
        }
        return state | {"warnings": list(_warnings(state, present, lags))}

    def _versions(self, others: list[tuple[_Peer, bool]]) -> list[State]:
        """Peers forget how long a version took, and are forgotten, so the best figures are kept."""
        versions, earlier, self._spreads = [], self._spreads, {}
        for entry in self._entries.values():
            version, known = _spread(entry, others), earlier.get(entry.version)
            if version["all_seconds"] is not None and version["reached"] >= (known.reached if known else 0):
                known = Spread(*(version[each.name] for each in fields(Spread)))
            if known:
                self._spreads[entry.version] = known
            versions.append(version | asdict(known) if known and not version["waiting"] else version)
        return versions

    def _silence(self, peer: _Peer, now: float) -> str | None:
        if peer.record.state == GONE or now - peer.heard_at > _GONE_SECONDS:
            return GONE
        return "stale" if now - peer.heard_at > _STALE_SECONDS else None

    def _forget(self, now: float) -> None:
        recent = sorted(self._peers.items(), key=lambda item: item[1].heard_at)[-2 * MAX_KNOWN_PEERS :]
        self._peers = {key: peer for key, peer in recent if now - peer.heard_at < _FORGOTTEN_SECONDS}
        self.reachable = {key: answer for key, answer in self.reachable.items() if key in self._peers}

    def _describe(self, peer: _Peer, now: float) -> State:
        record, report, head = peer.record, peer.report, self.head.version if self.head else 0
        silence, version = self._silence(peer, now), report.serving or record.version
        state = "serving" if record.state == "synced" and report.serving else plain(record.state)
        is_whole = record.version >= head > 0
        is_fetching = report.total > 0 and (report.target >= head or record.state in ("joining", "resyncing"))
        pieces = bitset.full(peers.PIECES) if is_whole else bitset.from_bytes(report.pieces) * is_fetching
        if record.state == "synced" and record.version < head:
            state = "patching" if is_fetching else "behind"
        state = plain(report.rests) if report.rests and state in ("synced", "waiting") else state
        is_quiet = silence == GONE
        return {
            "id": record.contact.id,
            "name": plain(record.name),
            "role": plain(record.role),
            "version": record.version,
            "serving": report.serving or None,
            "lag": max(head - version, 0) if version else None,
            "state": silence or state,
            "progress": 1.0 if is_whole else min(report.done / report.total, 1.0) if is_fetching else 0.0,
            "target": report.target if report.total else None,
            "target_progress": min(report.done / report.total, 1.0) if report.total else None,
            "last_seen": int(peer.heard_at),
            "pieces": f"{pieces:0{peers.PIECES}b}"[::-1],
            "reachable": None if is_quiet else self.reachable.get(record.contact.id),
            "reach": record.reach if record.reach in _REACHES and not is_quiet else None,
            "engine": plain(report.engine) or None,
            "device": plain(report.device) or None,
            "up": 0 if is_quiet else report.up,
            "down": 0 if is_quiet else report.down,
            "tokens_per_second": 0.0 if is_quiet or not 0 <= report.tokens < 1e9 else report.tokens,
            "silent_seconds": round(max(now - peer.heard_at, 0), 1),
            "addresses": record.contact.addresses,
        }


def _spread(entry: journal.Entry, others: list[tuple[_Peer, bool]]) -> State:
    """Among the peers that held an earlier version, and have not left without this one."""
    times, waiting = [], 0
    for peer, is_gone in others:
        if arrival := peer.arrivals.get(entry.version):
            # One that was cut off heard of the version late, which only the clocks can show.
            times.append(
                float(max(arrival.milliseconds / 1000, arrival.at - entry.published - _CLOCK_SECONDS))
            )
        elif 0 < peer.record.version < entry.version and not is_gone:
            waiting += 1
    times.sort()
    half = math.ceil((len(times) + waiting) / 2)
    return {
        "version": entry.version,
        "step": entry.step,
        "published": entry.published,
        "changed": min(entry.changed / max(entry.elements, 1), 1.0) if entry.patch_bytes else None,
        "patch_bytes": entry.patch_bytes,
        "full_bytes": entry.full_bytes,
        "reached": len(times),
        "waiting": waiting,
        "half_seconds": times[half - 1] if 0 < half <= len(times) else None,
        "all_seconds": times[-1] if times and not waiting else None,
        "trainer_upload_bytes": entry.uploaded if entry.patch_bytes else None,
    }


def _warnings(state: State, present: list[State], lags: list[int]) -> Iterator[str]:
    if state["connecting"] or state["finished"]:
        return
    if not present:
        yield "No peer answers. The swarm's entry points may be down, or this machine offline."
    elif state["stale"]:
        yield "Stale: the trainer is silent. Peers go on seeding."
    if present and all(peer["role"] in (TRAINER, peers.SEED) for peer in present):
        yield NO_VOLUNTEERS
    if state["halted"]:
        yield "Halted: peers have seen two manifests for one version. Their logs have the proof."
    banned = {each["id"] for each in state["volunteers"] if each["banned"]}
    if (serving := {peer["id"] for peer in present if peer["engine"]}) and serving <= banned:
        yield "Every volunteer that is online is banned. See `pulse volunteers`."
    before, last = [None, None, *state["versions"]][-2:]
    is_step = not (before and last and _is_another_run(before, last))
    if last and is_step and (share := last["patch_bytes"] / max(last["full_bytes"], 1)) >= _DENSE_SHARE:
        yield (
            f"Patches are dense: version {last['version']} took {share:.0%} of the full size."
            " A lower learning rate helps, and for fp32 weights --dtype bf16."
        )
    if (times := _trainer_load(state["versions"])) >= _CARRYING:
        yield (
            f"The trainer is carrying the swarm: it sends each patch {times:.1f} times, because too few peers"
            " reach each other. Ask volunteers to run `pulse doctor`, or add a `pulse seed`."
        )
    if lags and (lag := statistics.median_low(lags)) >= _BEHIND:
        yield (
            f"The swarm is falling behind: most peers lack {lag} versions."
            " Raise the trainer's --min-interval."
        )


def _is_another_run(before: State, after: State) -> bool:
    return before["full_bytes"] != after["full_bytes"] or (after["step"] or 0) < (before["step"] or 0)


def _trainer_load(versions: list[State]) -> float:
    """The times that it sent each of the last patches. The newest may still be on its way."""
    patched = [version for version in versions[-3:] if version["patch_bytes"]]
    loads = [version["trainer_upload_bytes"] / version["patch_bytes"] for version in patched]
    return statistics.median_high(loads) if loads else 0.0
