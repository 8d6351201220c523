"""The node behind a `Publisher`: it signs versions, seeds them, and has the gateway to the volunteers."""

import atexit
import logging
import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from pulse_p2p.checkpoints.cast import Cast, main_dtype
from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.errors import BadCheckpoint, Closed, Halted, HomeError, InputError, PulseError
from pulse_p2p.limits import MAX_TENSORS
from pulse_p2p.nodes.events import EventThread, OnEvent, event
from pulse_p2p.nodes.node import Node, Options, as_pulse_error
from pulse_p2p.nodes.trainer.rollout_service import RolloutService, Trust
from pulse_p2p.nodes.trainer.runs import KEEP, Asked, Runs
from pulse_p2p.records.address import Contact
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.peers import TRAINER
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store import confirmation
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.home import Home, default_home
from pulse_p2p.store.numbers import Numbers
from pulse_p2p.store.restore import restore
from pulse_p2p.store.roster import Roster
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.commands import Holdings, ReadBlock, ReplicaWrite, Result
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.swarm.sync.pace import Pace
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.versions.author import Author
from pulse_p2p.versions.merger import Merger
from pulse_p2p.versions.supplier import OriginWeights, read_block
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.history import History
from pulse_p2p.weights.transitions import measure_digest

log = logging.getLogger(__name__)

_HEARING_SECONDS = 4.0


@dataclass(frozen=True)
class _Step:
    capture: Capture
    number: int | None
    files: dict[str, bytes]
    is_last: bool = False
    is_outdated: bool = False  # a later step has been refused, and its error stands


class _Outcome(Future[int]):
    """Says when it is read."""

    def __init__(self, on_read: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._on_read(error := super().exception(timeout))
        return error

    def result(self, timeout: float | None = None) -> int:
        self.exception(timeout)
        return super().result()


class TrainerNode:
    def __init__(
        self,
        home: str | os.PathLike[str] | None,
        options: Options,
        entry_points: list[Contact],
        *,
        pace: Pace,
        tuning: Tuning,
        asked: Asked,
        gpu_copy: bool | None,
        audit_calibrate: int,
        on_event: OnEvent,
    ) -> None:
        self.vetter = Vetter()
        self._patience, self._warned = tuning.patience, False
        self._origin: OriginWeights | None = None
        self._open_files = ExitStack()
        self._closed, self._last_step = False, 0
        self._inherited = math.inf  # the newest version from before this start, once that is known
        with ExitStack() as stack:
            self._on_event = EventThread(on_event)
            stack.callback(self._on_event.close)
            self._home = Home(default_home(None) if home is None else home)
            self._home.lock()
            stack.callback(self._home.unlock)
            invite, credentials, key = self._home.found(options.name)
            self._invite: Invite = invite.with_contacts(*entry_points)
            self._archive = archive = Archive(
                self._home.path / "weights", invite.swarm, keeps_origin=True, quota=options.max_disk
            )
            stack.push(self._open_files)
            self._author = Author(credentials, key, archive, gpu_copy)
            stack.callback(self._author.close)
            self._core = Core(invite.swarm, tuning, Random(), is_trainer=True)
            self._resume(archive)
            self.runs = Runs(self._home, self._author.last, asked)
            trust = Trust.of(self.runs.protections, audit_calibrate)
            self._take_up_numbers(archive)
            self._node = Node(
                self._core,
                Summary(self._core),
                self._home,
                self._invite,
                options,
                role=TRAINER,
                work=self._work,
                on_head=self._see,
                trainer=(credentials, key),
            )
            stack.callback(self._node.close)
            self._hear_the_swarm(
                self._home.network().peers or (self._invite.contacts if self._author.last else ())
            )
            self._history = History(self._author.replica, self._author.last) if trust.audit else None
            self.rollouts = RolloutService(
                self._node,
                self._node.call(lambda: self._core.cache.ledger),
                lambda: self._author.last,
                (credentials, key),
                Roster(self._home.path),
                trust,
                self._history,
                self._on_event,
            )
            self.gateway = self.rollouts.gateway
            self.gateway.refusal = lambda: confirmation.refusal(self._home)
            stack.callback(self.rollouts.close)
            stack.callback(self._node.close)  # first, which ends the requests that the gateway waits for
            self._merger = Merger(pace, self._swarm_is_behind, self._announce, lambda: _Outcome(self._read))
            atexit.register(self._merger.close)  # before the node closes, so that the last step is not lost
            stack.callback(atexit.unregister, self._merger.close)
            self.runs.start()
            self._cleanup = stack.pop_all()

    @property
    def invite(self) -> str:
        return self._invite.with_contacts(self._node.contact).encode()

    @property
    def addresses(self) -> list[str]:
        return self._node.contact.addresses

    @property
    def node(self) -> Node:
        return self._node

    @property
    def version(self) -> int:
        return self.gateway.version

    @property
    def line(self) -> int:
        return info.manifest.line if (info := self._author.last) else 0

    @property
    def patch_bytes(self) -> int:
        """Of the last version; 0 if it has no patch."""
        return patch.size if (info := self._author.last) and (patch := info.manifest.patch) else 0

    @property
    def has_files(self) -> bool:
        """Whether the last version came with a config or a tokenizer."""
        return bool((info := self._author.last) and info.manifest.files)

    @property
    def is_due(self) -> bool:
        """Whether a step that is published now becomes a version at once, rather than waiting to merge."""
        return self._merger.is_due()

    def prepare(self, step: int | None, weights: int, written: int = 0) -> None:
        """Before `cast`, with the number of weights. The first of a start or a run settle which run it is."""
        if (runs := self.runs).is_settled:
            return
        runs.propose(checked_step(step), weights, written)
        run, last = runs.current, self._author.last if runs.is_resumed else None
        self._author.is_on_grid, self._author.about = runs.is_on_grid, run.about
        self.vetter.dtype = None if run.dtype == KEEP else run.dtype
        self.vetter.last_files = last.files() if last else {}
        self.vetter.last_names = frozenset(held.served.specs if (held := self._author.last) else ())

    def cast(self, specs: Mapping[str, TensorSpec], files: Mapping[str, bytes]) -> Cast:
        """How these weights are to be cast, before they go to `publish_source`."""
        runs, last = self.runs, self._author.last
        if not self.vetter.dtype and main_dtype(specs) == "F32":
            # An older home has not stored its dtype, but its weights show what fp32 was cast to.
            is_unknown = runs.is_resumed and not runs.is_settled and runs.current.dtype is None
            if is_unknown and last and (held := main_dtype(last.served)) in ("BF16", "F16"):
                self.vetter.dtype = held
            elif runs.is_on_grid:  # which is served in 16 bits
                self.vetter.dtype = "BF16"
        return self.vetter.cast(specs, files)

    def publish_source(
        self,
        source: Source,
        step: int | None,
        files: Mapping[str, bytes],
        confirm: Callable[[], None] = lambda: None,
        *,
        is_outdated: bool = False,
    ) -> Future[int]:
        """Returns once the weights have been read, after which `confirm` may still raise."""
        step = checked_step(step)
        if not source.layout.tensors:
            raise InputError("There are no tensors to publish.")
        if (count := len(source.layout.tensors)) > MAX_TENSORS:
            raise InputError(f"These weights have {count:,} tensors, and the limit is {MAX_TENSORS:,}.")
        approved = self.vetter.approve(source.layout, files)
        self._warn_if_fp32(source.layout)
        is_retry = False

        def take() -> _Step:
            nonlocal is_retry
            self.check()
            capture, is_retry = self._author.capture(source), bool(self.gateway.failure)
            confirm()
            promised = max(self._author.used + 1, self._last_heard() + 1, self._author.grant.first_version)
            if not self.runs.is_settled:
                self.runs.settle(promised, self.vetter.dtype)
                self.gateway.first = self.gateway.floor = promised
            self.gateway.promised = promised
            if (
                step is not None and step < self._last_step
            ):  # weights from before a rollback are not just stale
                self.gateway.floor = promised
            self._last_step = self._last_step if step is None else step
            self.vetter.last_files, self.vetter.last_names = approved, frozenset(source.layout.specs)
            return _Step(capture, step, approved, is_outdated=is_outdated)

        pending = self._merger.submit(take)
        if is_retry:  # nobody may have read the last future, or will read this one
            self._merger.hurry()
            pending.result()
        return pending

    @contextmanager
    def unpaced(self) -> Iterator[None]:
        """Meanwhile, each step becomes a version at once."""
        earlier, self._merger.is_paced = self._merger.is_paced, False
        try:
            yield
        finally:
            self._merger.is_paced = earlier

    def finish(self) -> int:
        """Signs the last weights once more, as the end of the run."""

        def take() -> _Step:
            self.check()
            self.gateway.raise_failure()
            last, replica = self._author.last, self._author.replica
            if last is None:
                raise InputError("Nothing has been published, so there is no run to finish.")
            if measure_digest(replica) != last.manifest.digest or self._last_heard() > last.version:
                raise HomeError("This home lacks the swarm's last weights. Publish them, and then finish.")
            capture = Capture.take(replica, replica, last.version)
            self._author.about = last.manifest.about
            self.runs.end()
            return _Step(capture, last.manifest.step, last.files(), is_last=True)

        return self._merger.submit(take, alone=True).result()

    def refuse(self, step: int | None, cause: PulseError, *, is_heard: bool = False) -> PulseError:
        """Until the next version, requests get this error rather than rollouts from the weights before."""
        error = type(cause)(
            f"{'The last step' if step is None else f'Step {step}'} was not published. {cause}"
        )
        self.gateway.fail(error, is_heard=is_heard)
        return error

    def await_neighbours(self, seconds: float) -> None:
        """For a trainer that has only just started, and would otherwise leave unheard."""
        deadline = time.monotonic() + seconds
        while not self._node.call(lambda: len(self._core.neighbours)):
            if time.monotonic() > deadline:
                log.warning("No peer is in reach, so none has heard. Run this again when some are online.")
                return
            time.sleep(0.05)

    def check(self) -> None:
        """Raises the error that stopped the publisher, if one has."""
        if self._closed or self._node.error:
            raise self._node.error or Closed("The publisher has been closed.")
        facts, epoch = self._node.summary.latest, self._author.grant.epoch
        if facts.epoch > epoch:
            raise Halted(f"The swarm's owner has granted epoch {facts.epoch} to another trainer key.")
        if facts.epoch == epoch and facts.halt:
            raise Halted(facts.halt)

    def close(self, linger: float) -> None:
        if self._closed:
            return
        self._closed = True
        with self._cleanup:
            self._merger.close()
            with suppress(PulseError):  # a node that has stopped has nothing left to send
                self._linger(time.monotonic() + linger)
        if not self.gateway.is_failure_heard:
            self.gateway.raise_failure()

    def _resume(self, archive: Archive) -> None:
        replica = self._author.replica
        versions = restore(archive, replica).versions
        for info, chunks in versions:
            self._core.cache.add(info, chunks)
        if versions:
            self._author.last = info = versions[-1][0]
            missing = bitset.of(
                n for n, block in enumerate(info.layout.blocks) if block.key not in replica.versions
            )
            self._open_origin(info)
            self._hold(info, (), Holdings(missing, not missing), 0.0)

    def _hold(self, info: VersionInfo, chunks: Sequence[bytes], holdings: Holdings, now: float) -> None:
        self._core.planner.start.is_origin = self._origin is not None
        self._core.hold(info, chunks, holdings, now)

    def _take_up_numbers(self, archive: Archive) -> None:
        self._numbers = Numbers(self._home, archive.newest)
        self._author.used = self._numbers.used
        if self._numbers.is_copy:
            log.warning(
                "This home is a copy. So that no number is signed twice, versions go on from %d.",
                self._numbers.used + 1,
            )

    def _read(self, error: BaseException | None) -> None:
        self._on_event.catch_up()
        if error is self.gateway.failure:
            self.gateway.is_failure_heard = True

    def _hear_the_swarm(self, known: Sequence[Contact]) -> None:
        """In case this home is from a backup: a number that the swarm has seen must not be signed again."""

        def has_heard() -> bool:
            heads = [n.head for n in core.neighbours.values() if n.epoch]
            return bool(heads) and max(heads) <= core.cache.ledger.head

        core, deadline = self._core, time.monotonic() + _HEARING_SECONDS
        while known and time.monotonic() < deadline and not self._node.call(has_heard):
            time.sleep(0.05)
        if self._node.call(has_heard):
            self._inherited = self._last_heard()

    def _last_heard(self) -> int:
        facts = self._node.summary.latest
        return facts.head.version if facts.head and facts.epoch == self._author.grant.epoch else 0

    def _see(self, head: Manifest) -> None:
        """On the network thread, where an error stops the node."""
        own = self._author.last.version if self._author.last else 0
        if head.epoch == self._author.grant.epoch and head.version > max(own, self._inherited):
            raise Halted(
                f"The swarm has version {head.version}, signed with this trainer's key, but not by this"
                " trainer. If another runs on a copy of this home, keep only one. If this home is from a"
                " backup, start again. If neither, the key is stolen: run `pulse handover`."
            )

    def _open_origin(self, info: VersionInfo) -> None:
        if not self._archive.origin.exists():  # there was no room for it, or this trainer took over later
            return
        try:
            source = self._open_files.enter_context(Checkpoint(self._archive.origin))
        except BadCheckpoint as error:
            log.warning("Joiners cannot take shortcuts from this trainer: %s", error)
        else:
            self._origin = OriginWeights(source, info.origin())

    def _swarm_is_behind(self) -> bool:
        with suppress(PulseError):  # a node that has stopped has nobody to wait for
            return self._node.call(lambda: self._core.swarm_is_behind(self._node.driver.now()))
        return False

    def _work(self, command: ReplicaWrite | ReadBlock) -> Result:
        assert isinstance(command, ReadBlock), "a trainer's core has no planner at work"
        return read_block(self._author.replica, self._author.last, command, self._origin)

    def _announce(self, taken: _Step) -> int:
        node, capture, step, files = self._node, taken.capture, taken.number, taken.files
        try:
            capture.mend()
            seen = node.call(lambda: self._core.head)
            self._inherited = min(self._inherited, seen.version if seen else 0)
            self._numbers.renew()
            written = self._author.write(capture, step, files, seen, is_last=taken.is_last)
        except Exception as cause:
            self.gateway.promised = 0
            raise self.refuse(step, as_pulse_error(cause, self._home, "The trainer failed")) from cause
        self.gateway.versions.add(written.info.manifest)
        self.runs.published(written.info)
        if self._history:
            self._history.add(written.info)
        manifest, traffic = written.info.manifest, node.summary.latest.traffic
        if manifest.version == 1:
            self._open_origin(written.info)
        published = event(
            "published",
            version=manifest.version,
            step=step,
            digest=manifest.digest.hex(),
            patch_bytes=manifest.patch.size if manifest.patch else 0,
            full_bytes=manifest.model_bytes,
            changed=manifest.changed / max(capture.layout.count, 1),
            total_sent=traffic.stream_out,
            total_received=traffic.stream_in,
        )
        node.call(lambda: self._hold(written.info, written.chunks, Holdings(0, True), node.driver.now()))
        if not taken.is_outdated:
            self.gateway.published()
        self._on_event(published)
        if taken.is_last:
            self._on_event(event("finished", version=manifest.version, step=step))
        return manifest.version

    def _linger(self, deadline: float) -> None:
        core, sent, moved_at = self._core, -1, 0.0
        while (now := time.monotonic()) < deadline:
            if self._node.call(
                lambda: all(n.whole and n.version >= self.version for n in core.neighbours.values())
            ):
                return
            if (so_far := self._node.summary.latest.traffic.sent) != sent:
                sent, moved_at = so_far, now
            elif now - moved_at > 2 * self._patience:
                return
            time.sleep(0.05)

    def _warn_if_fp32(self, layout: Layout) -> None:
        fp32 = sum(spec.nbytes for spec in layout.tensors if spec.dtype == "F32")
        if self.vetter.dtype is None and 2 * fp32 > layout.nbytes and not self._warned:
            self._warned = True
            log.warning(
                "These weights are fp32, where a step changes nearly every value, so patches will be large."
                " Publish with --dtype bf16 (dtype=torch.bfloat16) if volunteers run bf16."
            )


def checked_step(step: Any) -> int | None:
    try:
        if step is None or 0 <= operator.index(step) < 1 << 63:
            return None if step is None else operator.index(step)
    except TypeError:
        pass
    raise InputError(f"step must be a whole number from 0 up, not {step!r}.")
