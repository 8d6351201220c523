"""Takes a trainer's steps and makes versions of them, or sees that whoever needs one learns why not."""

import atexit
import logging
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from pulse_p2p.checkpoints.cast import Cast, main_dtype
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.errors import Closed, HomeError, InputError, PulseError
from pulse_p2p.limits import MAX_TENSORS
from pulse_p2p.nodes.events import EventThread, event
from pulse_p2p.nodes.node import as_pulse_error
from pulse_p2p.nodes.trainer.bookkeeper import Bookkeeper
from pulse_p2p.nodes.trainer.node import TrainerNode
from pulse_p2p.nodes.trainer.options import KEEP
from pulse_p2p.nodes.trainer.resume import Resumed
from pulse_p2p.nodes.trainer.runs import Runs
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.rollouts.trainer.audit.auditor import Auditor
from pulse_p2p.rollouts.trainer.gateway import Gateway
from pulse_p2p.swarm.sync.pace import Pace
from pulse_p2p.versions.merger import Merger
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.rebuilt import Rebuilt
from pulse_p2p.weights.transitions import measure_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Step:
    capture: Capture
    number: int | None
    files: dict[str, bytes]
    is_last: bool = False
    is_rollback: bool = False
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


class VersionMaker:
    def __init__(
        self,
        own: Resumed,
        node: TrainerNode,
        runs: Runs,
        vetter: Vetter,
        gateway: Gateway,
        auditor: Auditor | None,
        books: Bookkeeper,
        pace: Pace,
        on_event: EventThread,
    ) -> None:
        self.runs, self.vetter, self.is_closed = runs, vetter, False
        self._own, self._author, self._node, self._gateway = own, own.author, node, gateway
        self._auditor, self._on_event, self._last_step, self._warned = auditor, on_event, 0, False
        self._books = books
        self._merger = Merger(pace, node.swarm_is_behind, self._announce, lambda: _Outcome(self._read))
        atexit.register(self.close)  # before the node closes, so that the last step is not lost

    @property
    def last(self) -> Manifest | None:
        return info.manifest if (info := self._author.last) else None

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
        """How these weights are to be cast, before they go to `publish`."""
        runs, last = self.runs, self._author.last
        if not self.vetter.dtype and main_dtype(specs) == "F32":
            # An older home has not stored its dtype, but its weights show what fp32 was cast to.
            is_unknown = runs.is_resumed and not runs.is_settled and runs.current.dtype is None
            if is_unknown and last and (held := main_dtype(last.served)) in ("BF16", "F16"):
                self.vetter.dtype = held
            elif runs.is_on_grid:  # which is served in 16 bits
                self.vetter.dtype = "BF16"
        return self.vetter.cast(specs, files)

    def publish(
        self,
        source: Source,
        step: int | None,
        files: Mapping[str, bytes],
        confirm: Callable[[], None] = lambda: None,
        *,
        is_outdated: bool = False,
        at_once: bool = False,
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
            capture, is_retry = self._author.capture(source), bool(self._gateway.failure)
            confirm()
            promised = self._promise(settles=True)
            if (
                step is not None and step < self._last_step
            ):  # weights from before a rollback are not just stale
                self._gateway.floor = promised
            self._last_step = self._last_step if step is None else step
            self.vetter.last_files, self.vetter.last_names = approved, frozenset(source.layout.specs)
            return _Step(capture, step, approved, is_outdated=is_outdated)

        pending = self._merger.submit(take, alone=at_once)
        if self._auditor:
            self._auditor.rooms.published()
        if is_retry:  # nobody may have read the last future, or will read this one
            self._merger.hurry()
            pending.result()
        return pending

    def finish(self) -> int:
        """Signs the last weights once more, as the end of the run."""

        def take() -> _Step:
            self.check()
            self._gateway.raise_failure()
            last, replica = self._author.last, self._author.replica
            if last is None:
                raise InputError("Nothing has been published, so there is no run to finish.")
            if measure_digest(replica) != last.manifest.digest or self._node.last_heard > last.version:
                raise HomeError("This home lacks the swarm's last weights. Publish them, and then finish.")
            capture = Capture.take(replica, replica, last.version)
            self._author.about = last.manifest.about
            self.runs.end()
            return _Step(capture, last.manifest.step, last.files(), is_last=True)

        return self._merger.submit(take, alone=True).result()

    def roll_back(self, earlier: Rebuilt) -> Manifest:
        """Signs its weights, files and step again, on a new line. A run that is over stays so."""

        def take() -> _Step:
            self.check()
            last, step = self.last, earlier.manifest.step
            capture = Capture.take(earlier, self._author.replica, last.version if last else -1)
            earlier.confirm()
            self.runs.rolled_back()  # which may raise, so nothing is promised yet
            self._gateway.floor, self._last_step = self._promise(settles=False), step or 0
            if last and not self.runs.is_settled:
                self._author.about = last.about
            return _Step(capture, step, earlier.files, bool(last and last.is_finished), is_rollback=True)

        version = self._merger.submit(take, alone=True).result()
        return replace(earlier.manifest, version=version, line=self._gateway.versions[version].line)

    def repeat(self) -> Future[int] | None:
        """Begins this start with the last version's weights, if it still has them. After `prepare`."""
        last, replica = self._author.last, self._author.replica
        if last is None or measure_digest(replica) != last.manifest.digest:
            return None

        def take() -> _Step:
            self.check()
            own = self._author.last or last
            self._promise(settles=True)
            return _Step(Capture.take(replica, replica, own.version), own.manifest.step, own.files())

        return self._merger.submit(take, alone=True)

    def refuse(self, step: int | None, cause: PulseError, *, is_heard: bool = False) -> PulseError:
        """Until the next version, requests get this error rather than rollouts from the weights before."""
        error = type(cause)(
            f"{'The last step' if step is None else f'Step {step}'} was not published. {cause}"
        )
        self._gateway.fail(error, is_heard=is_heard)
        return error

    def drain(self) -> None:
        """Has the step that waits written now."""
        self._merger.drain()

    def forgive(self) -> None:
        """Nothing waits any more that was refused, so the last version is the current one again."""
        self._gateway.published()

    def check(self) -> None:
        """Raises the error that stopped the publisher, if one has."""
        if self.is_closed:
            raise self._node.error or Closed("The publisher has been closed.")
        self._node.check()

    def close(self) -> None:
        """Writes the step that still waits."""
        self.is_closed = True
        atexit.unregister(self.close)
        self._merger.close()

    def _promise(self, *, settles: bool) -> int:
        """The version that the step which is being taken will be."""
        promised = max(self._author.used + 1, self._node.last_heard + 1, self._author.grant.first_version)
        if settles and not self.runs.is_settled:
            self.runs.settle(promised, self.vetter.dtype)
            self._gateway.first = self._gateway.floor = promised
        self._gateway.promised = promised
        return promised

    def _read(self, error: BaseException | None) -> None:
        self._on_event.catch_up()
        if error is self._gateway.failure:
            self._gateway.is_failure_heard = True

    def _announce(self, taken: _Step) -> int:
        node, capture, step, files = self._node, taken.capture, taken.number, taken.files
        self._author.rate = node.summary.latest.rate
        try:
            capture.mend()
            seen = node.head_to_follow()
            self._own.numbers.renew()
            written = self._author.write(
                capture, step, files, seen, is_last=taken.is_last, is_rollback=taken.is_rollback
            )
        except Exception as cause:
            self._gateway.promised = 0
            raise self.refuse(step, as_pulse_error(cause, self._own.home, "The trainer failed")) from cause
        self._gateway.versions.add(written.info.manifest)
        self.runs.published(written.info)
        self._books.published(self.runs.number, written.info)
        if self._auditor:
            self._auditor.history.add(written.info)
        manifest, traffic = written.info.manifest, node.summary.latest.traffic
        if manifest.version == 1:
            self._own.open_origin(written.info)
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
        node.call(lambda: self._own.hold(written.info, written.chunks, node.driver.now()))
        node.wake_mirror()
        if not taken.is_outdated:
            self._gateway.published()
        self._on_event(published)
        if taken.is_last:
            self._on_event(event("finished", version=manifest.version, step=step))
        if self._auditor:
            self._auditor.history.tidy(self._own.home.path, lambda: self._own.archive.spare(written.info))
        return manifest.version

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
