"""Hands rollouts to volunteers, and sees that each is answered exactly once.

The unit is a *bundle*: rollouts that one volunteer must generate on one version, such as the choices of one
HTTP request. Bundles go out in *batches*, and a late one may be in two batches at once. A bundle stays here
until it has been answered, so losing a batch only makes its bundles wait again. An answer takes the bundle
out of every other batch, so none is answered twice. `dealer.py` decides who gets what.

The driver reports what happened through the methods below, then calls `poll` and carries out what it returns.
It also calls `poll` once `tick` has passed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from pulse_p2p.errors import Malformed, PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS, MAX_ROWS
from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.messages import Ended, Ready, Result, Task, Withdraw
from pulse_p2p.rollouts.scheduling.bundles import Batch, Bundle, Versions, Worker, blend, cost
from pulse_p2p.rollouts.scheduling.dealer import STALL_SECONDS, Dealer
from pulse_p2p.text import plain

# Requests that come close together are gathered into one batch.
_QUIET_SECONDS, _GATHER_SECONDS = 0.02, 0.25
_MOST_FAILURES = 3  # of one bundle, once every volunteer has failed it
_FIRST_REST, _LONGEST_REST = 0.25, 30.0


@dataclass(frozen=True)
class Tell:
    peer: str
    message: Task | Withdraw


@dataclass(frozen=True)
class SetAside:
    peer: str
    name: str
    reason: str


@dataclass(frozen=True)
class Answer:
    """All of a bundle's rows or, for a stream, more of them. A stream can be `over` with rows unfinished."""

    bundle: Bundle
    peer: str
    version: int
    parts: list[Part]
    over: bool = True


@dataclass(frozen=True)
class GaveUp:
    bundle: Bundle
    reason: str
    refused: bool = False


Output = Tell | SetAside | Answer | GaveUp


class Scheduler:
    def __init__(self, versions: Callable[[], Versions]) -> None:
        self.workers: dict[str, Worker] = {}
        self.tick = 1.0
        self._versions = versions
        self._bundles: dict[Bundle, None] = {}  # oldest first
        self._out: list[Output] = []
        self._tasks = 0
        self._fill = 1.0
        self._added_at = 0.0

    def add(self, bundles: Iterable[Bundle], now: float) -> None:
        self._added_at = now
        for bundle in bundles:
            bundle.since, self._bundles[bundle] = now, None

    def remove(self, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            self._bundles.pop(bundle, None)
            for batch in list(bundle.copies):
                self._withdraw(bundle, batch)

    def connected(self, peer: str, name: str, now: float) -> None:
        self.disconnected(peer, now)
        known = self.workers.pop(peer, None) or Worker(peer, name)
        self.workers[peer] = replace(known, name=name, connected=True, version=0, free_at=now)
        if len(self.workers) > MAX_KNOWN_PEERS:
            del self.workers[min(self.workers.values(), key=lambda w: (w.connected, bool(w.set_aside))).id]

    def disconnected(self, peer: str, now: float) -> None:
        if worker := self.workers.get(peer):
            if worker.batches:  # so that one that always leaves cannot keep taking the work
                worker.speed = worker.speed and worker.speed / 2
                self._rest(worker, now)
            self._release(worker)
            worker.connected = False
            self._out = [each for each in self._out if not (isinstance(each, Tell) and each.peer == peer)]

    def set_aside(self, peer: str, reason: str) -> None:
        """It gets no more work, and nothing more that it sends is used."""
        if (worker := self.workers.get(peer)) and not worker.set_aside:
            worker.set_aside = reason
            self._release(worker)
            self._out.append(SetAside(peer, worker.name, reason))

    def received(self, peer: str, message: Ready | Result | Ended, now: float) -> None:
        worker = self.workers[peer]
        try:
            if isinstance(message, Ready):
                worker.version, worker.batch_size = message.version, min(message.batch_size, MAX_ROWS)
            elif (batch := next((b for b in worker.batches if b.task.id == message.task), None)) is None:
                raise Malformed("it answered a task that it was not given")
            elif isinstance(message, Result):
                self._result(batch, message, now)
            else:
                self._ended(batch, message, now)
        except PeerError as error:
            self.set_aside(peer, str(error))

    def poll(self, now: float) -> list[Output]:
        self.tick = 0.1 if self._bundles else 1.0
        if self._bundles:
            versions, workers = self._versions(), self._trusted()
            self._sweep(workers, versions, now)
            oldest = next((bundle.since for bundle in self._bundles if not bundle.copies), 0.0)
            if now - self._added_at < _QUIET_SECONDS and now - oldest < _GATHER_SECONDS:
                self.tick = _QUIET_SECONDS
            else:
                for worker, bundles in Dealer(workers, self._bundles, versions, self._fill, now).deal():
                    self._start(worker, bundles, now)
        out, self._out = self._out, []
        return out

    def obstacle(self, bundle: Bundle) -> str | None:
        """Why no volunteer can take a bundle, if none can."""
        versions, workers = self._versions(), self._trusted()
        needed = bundle.needs(versions)
        if needed > versions.head:
            return f"version {needed} has not been published"
        if any(bundle.accepts(worker.version, versions) for worker in workers):
            return None
        if workers:
            held = max(worker.version for worker in workers)
            state = f"the newest that one serves is {held}" if held else "none has loaded the model yet"
            return f"no volunteer has version {needed} ({len(workers)} connected, and {state})"
        if aside := [worker for worker in self.workers.values() if worker.set_aside]:
            return f"the only volunteers have been set aside ({plain(aside[-1].name)}: {aside[-1].set_aside})"
        return "no volunteer is connected; each runs `pulse serve INVITE`"

    def _trusted(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.connected and not worker.set_aside]

    def _sweep(self, workers: list[Worker], versions: Versions, now: float) -> None:
        for batch in (batch for worker in workers for batch in worker.batches):
            for bundle in list(batch.wanted):
                is_stale = batch.version and not bundle.accepts(batch.version, versions)
                if is_stale or (bundle.pinned and now - batch.worker.batches[0].moved_at > STALL_SECONDS):
                    self._lose(bundle, batch)
        least = min((worker.version for worker in workers if worker.version), default=0)
        for bundle in [
            bundle
            for bundle in self._bundles
            if bundle.pinned and not bundle.copies and bundle.min_version < least
        ]:
            self._give_up(
                bundle, f"Its volunteer was lost, and no other still serves version {bundle.min_version}."
            )

    def _start(self, worker: Worker, bundles: list[Bundle], now: float) -> None:
        rows, owners = (
            [row for bundle in bundles for row in bundle.rows],
            [bundle for bundle in bundles for _ in bundle.rows],
        )
        wanted = {
            bundle: range(first := owners.index(bundle), first + len(bundle.rows)) for bundle in bundles
        }
        self._tasks += 1
        task = Task.of(self._tasks, worker.version, any(bundle.streamed for bundle in bundles), rows)
        parts, most = [Part(n) for n in range(len(rows))], cost(rows, [r.sampling.max_tokens for r in rows])
        ahead = sum(batch.most for batch in worker.batches)
        batch = Batch(worker, task, rows, owners, wanted, now, now, task.digest, parts, most, ahead)
        for bundle in bundles:
            bundle.copies.append(batch)
        worker.batches.append(batch)
        worker.given_at = now
        self._out.append(Tell(worker.id, task))

    def _result(self, batch: Batch, result: Result, now: float) -> None:
        versions, version = self._versions(), result.version
        if result.digest != batch.digest:
            raise Malformed("it signed a result for other prompts")
        if not batch.task.min_version <= version <= versions.head or batch.version not in (0, version):
            raise Malformed(f"it cannot have used version {version}")
        fresh: dict[Bundle, list[Part]] = {}
        for packed in result.parts:
            if packed.row >= len(batch.rows) or batch.parts[packed.row].last:
                raise Malformed("it sent a rollout that was not asked for")
            bundle, whole = batch.owners[packed.row], batch.parts[packed.row]
            whole.extend(
                part := packed.checked(batch.rows[packed.row].sampling, bundle.vocabulary, len(whole.tokens))
            )
            fresh.setdefault(bundle, []).append(part)
        batch.version, batch.moved_at = version, now
        for bundle, parts in fresh.items():
            if bundle in batch.wanted and bundle.accepts(version, versions):
                self._answer(bundle, batch, parts)

    def _answer(self, bundle: Bundle, batch: Batch, fresh: list[Part]) -> None:
        span = batch.wanted[bundle]
        wholes = batch.parts[span.start : span.stop]
        over = all(part.last for part in wholes)
        if over or bundle.streamed:
            parts = [
                replace(part, row=part.row - span.start) for part in (fresh if bundle.streamed else wholes)
            ]
            self._out.append(Answer(bundle, batch.worker.id, batch.version, parts, over))
        if over:
            batch.worker.rollouts += len(span)
            self.remove([bundle])
        elif bundle.streamed:
            bundle.pinned, bundle.min_version = True, batch.version
            for other in [other for other in bundle.copies if other is not batch]:
                self._withdraw(bundle, other)

    def _ended(self, batch: Batch, ended: Ended, now: float) -> None:
        worker, lengths = batch.worker, batch.lengths
        seconds = now - max(batch.sent_at, worker.free_at)
        unfinished = [
            bundle for bundle, span in batch.wanted.items() if not all(batch.parts[n].last for n in span)
        ]
        for bundle in unfinished:
            bundle.failed_on.append(worker.id)
        if ended.refused:
            worker.rests_until = now + _FIRST_REST
        elif ended.error or unfinished:
            worker.limit = max(len(batch.rows) // 2, 1)
            self._rest(worker, now)
        elif any(lengths):
            worker.measured(work := cost(batch.rows, lengths), sum(lengths), seconds)
            if all(part.last for part in batch.parts):
                worker.failures, worker.limit = 0, worker.limit + 1
                self._fill = blend(self._fill, work / batch.most)
        elif seconds > 1:  # it was withdrawn before its first token
            worker.speed = min(worker.speed or batch.most, batch.most * self._fill / seconds)
        worker.batches.remove(batch)
        worker.free_at = now
        for waiting in worker.batches:
            waiting.moved_at = now
        for bundle in list(batch.wanted):
            self._lose(bundle, batch)
        for bundle in unfinished:
            by_all = all(other.id in bundle.failed_on for other in self._trusted() if other.version)
            if (
                bundle in self._bundles
                and by_all
                and (ended.refused or len(bundle.failed_on) >= _MOST_FAILURES)
            ):
                said = f"{plain(worker.name)} said: {plain(ended.error) or 'nothing'}"
                self._give_up(
                    bundle, f"Every volunteer failed on this request. {said}", refused=ended.refused
                )

    def _rest(self, worker: Worker, now: float) -> None:
        worker.rests_until = now + min(_FIRST_REST * 2 ** min(worker.failures, 10), _LONGEST_REST)
        worker.failures += 1

    def _release(self, worker: Worker) -> None:
        batches, worker.batches = worker.batches, []
        for batch in batches:
            for bundle in list(batch.wanted):
                self._lose(bundle, batch)

    def _lose(self, bundle: Bundle, batch: Batch) -> None:
        """It waits again, unless some of its stream has gone out. Then its owner asks for the rest."""
        begun = (
            bundle.pinned
            and batch.version == bundle.min_version
            and any(batch.parts[n].tokens for n in batch.wanted[bundle])
        )
        self._withdraw(bundle, batch)
        if begun:
            self._out.append(Answer(bundle, batch.worker.id, batch.version, []))
            self.remove([bundle])

    def _withdraw(self, bundle: Bundle, batch: Batch) -> None:
        bundle.copies.remove(batch)
        rows = tuple(n for n in batch.wanted.pop(bundle) if not batch.parts[n].last)
        if rows and batch in batch.worker.batches:
            self._out.append(Tell(batch.worker.id, Withdraw(batch.task.id, rows)))

    def _give_up(self, bundle: Bundle, reason: str, *, refused: bool = False) -> None:
        self._out.append(GaveUp(bundle, reason, refused))
        self.remove([bundle])
