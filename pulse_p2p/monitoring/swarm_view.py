"""A swarm as a monitor sees it, put together from DHT records. docs/monitoring.md describes the result.

There are two sources. The trainer signs the newest manifest and a journal of its versions, so those are
facts. Each peer's record is only its own word, and the view marks it so. A record's age tells how long its
peer has been silent, which is the only way to learn that a peer has died.
"""

import math
import statistics
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.monitoring import gaps
from pulse_p2p.monitoring.remembered import FORMAT, SAMPLES, VERSIONS, Lag, Remembered, Seen, Spread
from pulse_p2p.monitoring.run_view import RunView
from pulse_p2p.monitoring.warnings import warnings
from pulse_p2p.records import journal, peers
from pulse_p2p.records.account import BANNED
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
# Since the last look that was answered began. Past the first, silence may be the answer's and not a peer's.
_LOOK_SECONDS, _SLOW_SECONDS = 5, 9
_IN_TOUCH_SECONDS = 12  # a trainer notes its volunteers every 5 s, and signs that every 5 s
_REACHES = (peers.OPEN, peers.PUNCHED, peers.CLOSED)

FETCHING = ("joining", "resyncing", "patching")
SELF_REPORTED = (
    *("name", "role", "version", "serving", "lag", "state", "progress", "pieces"),
    *("engine", "device", "up", "down", "tokens_per_second", "addresses", "reach"),
    *("target", "target_progress", "takes_prompts"),
)


@dataclass
class _Peer:
    record: PeerRecord
    stamp: float  # when it wrote the record, by its own clock
    heard_at: float
    is_recalled: bool = False  # from the monitor's last start, and not heard since
    arrivals: dict[int, Arrived] = field(default_factory=dict)

    @property
    def report(self) -> Report:
        return self.record.report or Report()

    def as_seen(self) -> Seen:
        record, report, at = self.record, self.report, max(int(self.heard_at), 0)
        return Seen(
            record.contact.id, record.name, record.role, record.version, report.engine, report.device, at
        )


class SwarmView:
    def __init__(self, began: float = -math.inf) -> None:
        """For a while after `began`, finding nobody means only that the monitor is still connecting."""
        self.run, self._began = RunView(), began
        self.looked_at = math.inf  # when the last look that has ended began
        self._spreads: dict[int, Spread] = {}
        self._contacts: tuple[Contact, ...] = ()
        self.head: Announcement | None = None
        self.reachable: dict[str, bool] = {}  # as the monitor has found by dialling
        self._peers: dict[str, _Peer] = {}
        self._entries: dict[int, journal.Entry] = {}
        self._lags: deque[Lag] = deque(maxlen=SAMPLES)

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
        if peer is None or peer.is_recalled:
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
        present = [peer for peer in self._peers.values() if self._silence(peer, now - seconds) != GONE]
        self._began, self.looked_at = now, self.looked_at + seconds
        for peer in present:
            peer.heard_at = min(peer.heard_at + seconds, now)

    def recall(self, remembered: Remembered, swarm: bytes) -> None:
        with suppress(PeerError):
            self.head = Announcement.verify(remembered.head, swarm)
        self._contacts, self._entries = remembered.peers, {each.version: each for each in remembered.entries}
        self._spreads = {each.version: each for each in remembered.spreads}
        self.run.add(remembered.periods)
        self._lags.extend(lag for lag in remembered.lags if math.isfinite(lag.median or 0))
        if remembered.account:
            self.run.read(remembered.account)
        for seen in remembered.seen:
            report = Report(engine=seen.engine, device=seen.device)
            record = PeerRecord(Contact(seen.id, ()), seen.name, seen.role, seen.version, GONE, report)
            self._peers[seen.id] = _Peer(record, seen.at, seen.at, is_recalled=True)

    def remembered(self, now: float) -> Remembered:
        dialable = [record.contact for record in self.present(now) if self.reachable.get(record.contact.id)]
        self._contacts = merge(*sorted(dialable, key=lambda each: each.id), *self._contacts)[
            :_REMEMBERED_PEERS
        ]
        history = tuple(self._entries.values()), tuple(self._spreads.values()), self.run.periods
        account = self.run.account and replace(self.run.account, periods=())
        self._forget()
        shown = account, tuple(each.as_seen() for each in self._peers.values()), tuple(self._lags)
        return Remembered(FORMAT, self.head.raw if self.head else b"", self._contacts, *history, *shown)

    def present(self, now: float) -> list[PeerRecord]:
        return [peer.record for peer in self._peers.values() if self._silence(peer, now) != GONE]

    def state(self, now: float) -> State:
        self._forget()
        run = self.run.state(manifest := self.head.manifest if self.head else None)
        totals = {total["id"]: total for total in run["volunteers"]}
        listed = [self._describe(peer, totals.get(key), now) for key, peer in self._peers.items()]
        listed.sort(key=lambda p: (p["state"] == GONE, p["role"] != TRAINER, p["name"], p["id"]))
        present = [peer for peer in listed if peer["state"] != GONE]
        lags = [p["lag"] for p in present if p["lag"] is not None and p["role"] != TRAINER]
        is_slow = now - self.looked_at > _SLOW_SECONDS
        self._sample([] if is_slow else lags, now)
        is_stale = all(peer["role"] != TRAINER for peer in present)
        run["lately"] = None if is_stale else run["lately"]  # it speaks of the present
        run["rollouts"] = rows = gaps.with_gaps(self.run.periods, run["rollouts"])
        rows += gaps.ending(rows[-1], now, is_finished=run["finished"]) if rows and is_stale else []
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
            "stale": is_stale,
            "slow": is_slow,
            "halted": any(peer["state"] == "halted" for peer in present),
            "time": now,
            "self_reported": SELF_REPORTED,
            "peers": listed,
            "versions": self._versions(others),
            "connecting": not present and now - self._began < _CONNECTING_SECONDS,
            **run,
            "lag": [vars(lag) for lag in self._lags],
        }
        unheard = sum(self._is_unheard(total, now) for total in totals.values())
        return state | {"warnings": list(warnings(state, present, lags, unheard))}

    def _sample(self, lags: list[int], now: float) -> None:
        last = self._lags[-1] if self._lags else None
        if last and now - last.time < _SAMPLE_SECONDS:
            return
        if last and last.most is not None and now - last.time > 3 * _SAMPLE_SECONDS:
            self._lags.append(last := Lag(last.time + 1, None, None))  # the monitor did not run
        if lags:
            self._lags.append(Lag(int(now), float(statistics.median(lags)), max(lags)))
        elif last and last.most is not None:  # one is enough for a gap, and more would push the rest out
            self._lags.append(Lag(int(now), None, None))

    def _is_unheard(self, total: State, now: float) -> bool:
        """Whether the trainer is in touch with a volunteer that would seem to be gone."""
        is_in_touch = total["connected"] and abs(now - (total["last_contact"] or 0)) <= _IN_TOUCH_SECONDS
        if total["banned"] or total["waits"] or not is_in_touch:
            return False
        peer = self._peers.get(total["id"])
        return not peer or (
            self._silence(peer, now) == GONE and (peer.is_recalled or peer.record.state != GONE)
        )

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
        seconds = min(now, self.looked_at + _LOOK_SECONDS) - peer.heard_at
        if peer.record.state == GONE or seconds > _GONE_SECONDS:
            return GONE
        return "stale" if seconds > _STALE_SECONDS else None

    def _forget(self) -> None:
        """Time counts only while somebody is heard, so the last of a swarm stay listed."""
        recent = sorted(self._peers.items(), key=lambda item: item[1].heard_at)[-2 * MAX_KNOWN_PEERS :]
        last = recent[-1][1].heard_at if recent else 0
        self._peers = {key: peer for key, peer in recent if last - peer.heard_at < _FORGOTTEN_SECONDS}
        self.reachable = {key: answer for key, answer in self.reachable.items() if key in self._peers}

    def _describe(self, peer: _Peer, total: State | None, now: float) -> State:
        record, report, head = peer.record, peer.report, self.head.version if self.head else 0
        silence, version = self._silence(peer, now), report.serving or record.version
        state = "serving" if record.state == "synced" and report.serving else plain(record.state)
        is_whole = record.version >= head > 0
        is_fetching = report.total > 0 and (report.target >= head or record.state in ("joining", "resyncing"))
        pieces = bitset.full(peers.PIECES) if is_whole else bitset.from_bytes(report.pieces) * is_fetching
        if record.state == "synced" and record.version < head:
            state = "patching" if is_fetching else "behind"
        total = total if record.role == peers.VOLUNTEER or report.engine or report.serving else None
        barred = total and (BANNED if total["banned"] else total["waits"])
        hindered = barred or plain(report.rests) or None
        state = hindered if hindered and state != "halted" else state
        is_quiet = silence == GONE
        return {
            "id": record.contact.id,
            "name": plain(record.name),
            "role": plain(record.role),
            "version": record.version,
            "serving": report.serving or None,
            "lag": max(head - version, 0) if version else None,
            "state": silence or state,
            "hindered": hindered,
            "banned": total and total["banned"],
            "takes_prompts": report.takes_prompts,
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
