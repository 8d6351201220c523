"""`pulse_p2p.Publisher`: the trainer's end of a swarm."""

import atexit
import logging
import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import torch

from pulse_p2p.errors import BadCheckpoint, Closed, InputError, PulseError
from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.commands import Holdings, Job, ReadBlock, Result
from pulse_p2p.protocol.core import Core
from pulse_p2p.protocol.pace import Pace
from pulse_p2p.protocol.tuning import Tuning
from pulse_p2p.records.address import parse_peers
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.peers import TRAINER
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.roles.author import Author
from pulse_p2p.roles.events import OnEvent, event, ignore
from pulse_p2p.roles.merger import Merger
from pulse_p2p.roles.node import Node, Options
from pulse_p2p.roles.supplier import OriginWeights, read_block
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.home import Home, default_home
from pulse_p2p.store.restore import restore
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.model_files import files_from, files_of, with_dtype
from pulse_p2p.weights.source import Source
from pulse_p2p.weights.tensors import TensorSource, Weights, cast_code

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Step:
    capture: Capture
    number: int | None
    files: dict[str, bytes]


class Publisher:
    """Creates a swarm in `home`, or resumes the one that is there, and seeds it until it is closed.

    `dtype` is what floating-point weights are cast to; by default they keep theirs. `files` gives the
    config and tokenizer (a folder, a hub id or a tokenizer) where they cannot be found from the model itself.
    `gpu_copy` keeps the last version on the GPU, so that only changes leave it; by default, if there is room.
    `on_event` gets the `published` events, on a background thread.

    While the swarm is behind, steps merge into fewer versions. Versions come at least `min_interval` seconds
    apart, and a step waits for the swarm at most until `max_interval` after the last version. With
    `merge=False`, every step is a version. Rates are bytes a second, or words like "20Mbit".
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        dtype: torch.dtype | None = None,
        *,
        files: Any = None,
        gpu_copy: bool | None = None,
        merge: bool = True,
        min_interval: float = 0.0,
        max_interval: float | None = None,
        peers: Iterable[str] = (),
        name: str | None = None,
        max_upload: float | str | None = None,
        max_download: float | str | None = None,
        tuning: Tuning | None = None,
        on_event: OnEvent = ignore,
    ) -> None:
        self.dtype_code = cast_code(dtype)
        options, entry_points = Options.parse(listen, name, max_upload, max_download), parse_peers(peers)
        pace = Pace.of(merge, min_interval, max_interval)
        self._given_files = {} if files is None else files_from(files)
        self._model_files: tuple[Layout, dict[str, bytes]] | None = None
        self._on_event, self._warned = on_event, False
        self._origin: OriginWeights | None = None
        self._open_files = ExitStack()
        self._closed = False
        with ExitStack() as stack:
            self._home = Home(default_home(None) if home is None else home)
            self._home.lock()
            stack.callback(self._home.unlock)
            invite, credentials, key = self._home.found(options.name)
            self._invite: Invite = invite.with_contacts(*entry_points)
            self._archive = archive = Archive(self._home.path / "weights", invite.swarm, keeps_origin=True)
            stack.push(self._open_files)
            self._author = Author(credentials, key, archive, gpu_copy)
            self._core = Core(invite.swarm, tuning or Tuning(), Random(), is_trainer=True)
            self._resume(archive)
            self._node = Node(self._core, self._home, self._invite, options, role=TRAINER, work=self._work)
            stack.callback(self._node.close)
            self._merger = Merger(pace, self._swarm_is_behind, self._announce)
            atexit.register(self._merger.close)  # before the node closes, so that the last step is not lost
            stack.callback(atexit.unregister, self._merger.close)
            self._cleanup = stack.pop_all()

    @property
    def invite(self) -> str:
        """All that a volunteer needs. Whoever has it can join."""
        return self._invite.with_contacts(self._node.contact).encode()

    @property
    def addresses(self) -> list[str]:
        return self._node.contact.addresses

    @property
    def version(self) -> int:
        """The last version published from this home; 0 before the first."""
        return info.version if (info := self._author.last) else 0

    @property
    def has_files(self) -> bool:
        """Whether the last version came with a config or a tokenizer."""
        return bool((info := self._author.last) and info.manifest.files)

    @property
    def is_due(self) -> bool:
        """Whether a step that is published now becomes a version at once, rather than waiting to merge."""
        return self._merger.is_due()

    def publish(self, weights: Weights, step: int | None = None) -> Future[int]:
        """Takes the weights of a module or a mapping as they are now, and returns a future of their version.

        It waits for the previous encode, never for the network. The weights may change as soon as it returns.
        If later steps merge with this one, the version has the last one's weights.
        """
        source = TensorSource(weights, self.dtype_code)
        if self._model_files is None or self._model_files[0] != source.layout:
            self._model_files = source.layout, files_of(weights)
        return self.publish_source(source, step, self._model_files[1])

    def publish_source(
        self,
        source: Source,
        step: int | None,
        files: Mapping[str, bytes],
        confirm: Callable[[], None] = lambda: None,
    ) -> Future[int]:
        """As `publish`, for weights that are not tensors. `confirm` may raise once they have been read."""
        step = _checked_step(step)
        if not source.layout.tensors:
            raise InputError("There are no tensors to publish.")
        self._warn_if_fp32(source.layout)
        merged_files = {**files, **self._given_files}

        def take() -> _Step:
            self.check()
            capture = self._author.capture(source)
            confirm()
            return _Step(capture, step, merged_files)

        return self._merger.submit(take)

    def check(self) -> None:
        """Raises the error that stopped the publisher, if one has."""
        if self._closed or self._node.error:
            raise self._node.error or Closed("The publisher has been closed.")

    def close(self, linger: float = 60.0) -> None:
        """Finishes the last version, and gives neighbours that are fetching it up to `linger` seconds."""
        if self._closed:
            return
        self._closed = True
        with self._cleanup:
            self._merger.close()
            with suppress(PulseError):  # a node that has stopped has nothing left to send
                self._linger(time.monotonic() + linger)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(0.0) if error else self.close()

    def _resume(self, archive: Archive) -> None:
        replica = self._author.replica
        versions = restore(archive, replica).versions
        for info, chunks in versions:
            self._core.library.add(info, chunks)
        if versions:
            self._author.last = info = versions[-1][0]
            missing = bitset.of(
                n for n, block in enumerate(info.layout.blocks) if block.key not in replica.versions
            )
            self._core.hold(info, (), Holdings(missing, not missing), 0.0)
            self._open_origin(info)

    def _open_origin(self, info: VersionInfo) -> None:
        try:
            source = self._open_files.enter_context(Checkpoint(self._archive.origin))
        except BadCheckpoint as error:
            log.warning("Joiners cannot take shortcuts from this trainer: %s", error)
        else:
            self._origin, self._core.planner.start.is_origin = OriginWeights(source, info.origin()), True

    def _swarm_is_behind(self) -> bool:
        with suppress(PulseError):  # a node that has stopped has nobody to wait for
            return self._node.call(lambda: self._core.swarm_is_behind(self._node.driver.now()))
        return False

    def _work(self, command: Job | ReadBlock) -> Result:
        assert isinstance(command, ReadBlock), "a trainer's core has no planner at work"
        return read_block(self._author.replica, command, self._origin)

    def _announce(self, taken: _Step) -> int:
        node, core, capture, step, files = self._node, self._core, taken.capture, taken.number, taken.files
        try:
            if self.dtype_code:
                files = with_dtype(files, capture.layout)
            written = self._author.write(capture, step, files, node.call(lambda: core.head))
        except Exception as error:
            log.error("Step %s was not published: %s", step, error)  # the caller may never look at the future
            raise
        manifest = written.info.manifest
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
            total_sent=core.traffic.stream_out,
            total_received=core.traffic.stream_in,
        )
        node.call(lambda: core.hold(written.info, written.chunks, Holdings(0, True), node.driver.now()))
        self._on_event(published)
        return manifest.version

    def _linger(self, deadline: float) -> None:
        core, sent, moved_at = self._core, -1, 0.0
        while (now := time.monotonic()) < deadline:
            if self._node.call(
                lambda: all(n.whole and n.version >= self.version for n in core.neighbours.values())
            ):
                return
            if core.traffic.sent != sent:
                sent, moved_at = core.traffic.sent, now
            elif now - moved_at > 2 * core.tuning.patience:
                return
            time.sleep(0.05)

    def _warn_if_fp32(self, layout: Layout) -> None:
        fp32 = sum(spec.nbytes for spec in layout.tensors if spec.dtype == "F32")
        if self.dtype_code is None and 2 * fp32 > layout.nbytes and not self._warned:
            self._warned = True
            log.warning(
                "These weights are fp32, where a step changes nearly every value, so patches will be large."
                " Publish with --dtype bf16 (dtype=torch.bfloat16) if volunteers run bf16."
            )


def _checked_step(step: Any) -> int | None:
    try:
        if step is None or 0 <= operator.index(step) < 1 << 63:
            return None if step is None else operator.index(step)
    except TypeError:
        pass
    raise InputError(f"step must be a whole number from 0 up, not {step!r}.")
