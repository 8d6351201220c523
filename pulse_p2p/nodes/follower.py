"""`pulse_p2p.Follower`: holds the swarm's weights, passes them on, and writes them into models."""

import logging
import numbers
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import field
from pathlib import Path
from random import Random
from typing import Self

import torch

from pulse_p2p.checkpoints import skeleton
from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.checkpoints.export import check_destination, model_folder
from pulse_p2p.checkpoints.tensors import Weights, named_tensors, published_tensors, rules_of
from pulse_p2p.errors import BadCheckpoint, InputError
from pulse_p2p.machine import free_memory, release_free_memory
from pulse_p2p.nodes.events import EventThread, event
from pulse_p2p.nodes.groups import Group, takes
from pulse_p2p.nodes.housing import Housing, daily_writes, disk_needed
from pulse_p2p.nodes.node import Node, link_mirror
from pulse_p2p.nodes.options import InPython, JoinOptions
from pulse_p2p.records import peers as roles
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.follower_store import FollowerStore
from pulse_p2p.swarm.core import Core, Traffic
from pulse_p2p.swarm.progress import Progress, progress
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.text import parse_size, size
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.versions.replica_writer import ReplicaWriter
from pulse_p2p.weights import transitions

log = logging.getLogger(__name__)


class _Invited(Group):
    invite: str = field(kw_only=False)


class _FollowerOptions(InPython, JoinOptions, _Invited):
    role: str = roles.FOLLOWER
    engine_bytes: Callable[[Manifest], int] | None = None
    admit: Callable[[VersionInfo], None] | None = None


class Follower:
    """Joins a swarm, or resumes from `home`, and follows it in the background until it is closed.

    `start_from` is a checkpoint of the run, such as the one that it began with, so that less need be fetched.
    With `verify`, every version is hashed in full, not just checked with xxh3. Rates are bytes a second, or
    words like "20Mbit". `on_event` gets events in order, on a thread of its own, and may be slow.
    `engine_bytes` gives the host memory that an engine will take for a model.
    `admit` sees the first version before any of its weights are fetched, and may raise to stop the node.
    """

    @takes(_FollowerOptions)
    def __init__(self, options: _FollowerOptions) -> None:
        self._invite = Invite.parse(options.invite).with_contacts(*options.contacts)
        self._verify, self._reported = options.verify, Traffic()
        self._core = Core(self._invite.swarm, options.tuning or Tuning(), Random(), is_trainer=False)
        self._housing = Housing(free_memory(), parse_size(options.max_memory))
        self._core.cache.plan, self._engine_bytes = self._housing.plan, options.engine_bytes
        self._housed: Manifest | None = None
        self._told: Manifest | None = None
        self._summary = Summary(self._core)
        mirror = link_mirror(self._core, self._invite, options, is_only=options.mirror_only)
        with ExitStack() as stack:
            self._on_event = EventThread(options.on_event)
            stack.callback(self._on_event.close)
            start = (
                None if options.start_from is None else stack.enter_context(Checkpoint(options.start_from))
            )
            self._home = stack.enter_context(options.folder(self._invite).lock())
            self._home.join(self._invite)
            self._resume(start, options.quota, stack)
            self.writer.admit = options.admit
            self.node = Node(
                self._core,
                self._summary,
                self._home,
                self._invite,
                options,
                role=options.role,
                work=self.writer.run,
                on_event=self._on_event,
                on_stop=self.writer.stop,
                on_head=lambda manifest: self._forecast(manifest, options.quota),
                mirror=mirror,
                has_peers=not options.mirror_only,
            )
            stack.callback(self.node.close)
            self._cleanup = stack.pop_all()

    @property
    def addresses(self) -> list[str]:
        """What others can give as `--peer` to enter the swarm through this node."""
        return self.node.addresses

    @property
    def invite(self) -> str:
        """The swarm's invite, with this node as its first entry point."""
        return self.node.invite

    @property
    def version(self) -> int:
        """The last whole version that this node held; 0 before the first."""
        return info.version if (info := self.writer.synced) else 0

    @property
    def digest(self) -> str | None:
        return info.manifest.digest.hex() if (info := self.writer.synced) else None

    @property
    def head(self) -> Manifest | None:
        """The newest manifest that this node knows of."""
        return head.manifest if (head := self._summary.latest.head) else None

    def progress(self) -> Progress:
        """Raises the error that stopped the node, if one has."""
        return self.node.call(lambda: progress(self._core))

    def wait(self, version: int = 1, timeout: float | None = None) -> int:
        """Returns the version held, once that is `version` or later. Raises a `TimeoutError`."""
        if not isinstance(version, numbers.Integral):
            raise InputError(
                f"version must be a number, not {type(version).__name__}. Of a future, pass its result()."
            )
        return self.writer.wait(version, timeout).version

    def update(self, model: Weights, timeout: float | None = None) -> int:
        """Brings a module on any device to the newest whole version, and returns that version.

        A module that this follower has updated before gets only what has changed, so nothing else may
        write to its weights in between. Any other gets a full copy, cast to its dtypes, and that waits for up
        to `timeout` seconds while the node is joining or resyncing. Raises `LayoutChanged`, having written
        nothing, if the names or shapes differ.
        """
        if self.node.error:
            raise self.node.error
        if not isinstance(model, torch.nn.Module):
            model = published_tensors(model)
        elif (version := self.writer.feed.scatter(model)) is not None:
            return version
        with self.writer.frozen(timeout) as info:
            like = (
                None
                if rules_of(model)
                else skeleton.for_names(named_tensors(model), info.served, info.files())
            )
            self.writer.feed.copy(model, self.writer.replica, info.version, like)
            return info.version

    def export(self, folder: str | os.PathLike[str], timeout: float | None = None) -> int:
        """Writes the newest whole version as a model folder, hashing it first. Returns the version."""
        path, replica = Path(folder).expanduser(), self.writer.replica
        check_destination(path)
        with self.writer.frozen(timeout) as info, model_folder(path, info.served, info.files()) as writer:
            writer.write_all(Served(replica))
            return info.version

    def rest(self, is_resting: bool) -> None:
        """While it rests, it follows the swarm from disk, if there is room there."""
        self._housing.is_resting, self._housing.room = is_resting, self.store.room
        before = self.writer.replica.budget
        self.writer.rehouse()
        budget, head = self.writer.replica.budget, self.head
        if budget.is_on_disk and budget.memory < before.memory and head and not head.is_finished:
            log.info("For now, the node follows the swarm from disk. %s", daily_writes(head, budget))
        self.node.call(lambda: self._core.cache.prune(self._core.planner.current))
        release_free_memory()

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resume(self, start: Checkpoint | None, max_disk: int | None, stack: ExitStack) -> None:
        self.store = store = FollowerStore(self._home.path, self._invite.swarm, max_disk)
        self.writer = ReplicaWriter(store, self._committed, verify=self._verify, plan=self._housing.plan)
        stack.callback(self.writer.close)
        self.writer.on_damage = self._recheck
        restored = store.restore(self.writer.replica, lambda info: self._house(info.manifest))
        if not restored.versions and not start and (snapshot := store.archive.snapshot()):
            with suppress(BadCheckpoint):  # its records are damaged, but its blocks may well be sound
                start = stack.enter_context(Checkpoint(snapshot[1]))
        for info, chunks in restored.versions:
            self._core.cache.add(info, chunks)
        if restored.versions:
            info = restored.versions[-1][0]
            self._core.hold(info, (), self.writer.resume(info, stored=restored.intact), 0.0)
        if start and not self.version:
            self.writer.start_from, self._core.planner.start.unread = start, True

    def _house(self, manifest: Manifest) -> None:
        """Raises if this machine cannot hold the model."""
        if not self._housed or self._housed.layout != manifest.layout:
            engine = self._engine_bytes(manifest) if self._engine_bytes else 0
            self._housing.prepare(manifest, engine, self.store.room)
            self._housed = manifest

    def _forecast(self, manifest: Manifest, max_disk: int | None) -> None:
        self._house(manifest)
        told, self._told = self._told, manifest
        if manifest.about and (told is None or told.about != manifest.about):
            log.info("The trainer says: %s", manifest.about)
        is_same = told and (told.layout, told.run.family) == (manifest.layout, manifest.run.family)
        held = self.writer.synced
        if is_same or (told is None and held and held.manifest.layout == manifest.layout):
            if told is None:
                log.info("This swarm has %s.", manifest.model_words)
            return
        disk = disk_needed(manifest, budget := self._housing.plan(manifest.model_bytes))
        # One that brings another model or precision says nothing of the next, so it is no forecast.
        last = f" (the last had {size(manifest.patch.size)})" if manifest.patch and not (told or held) else ""
        log.info(
            "This swarm %s %s. The node will fetch up to that much, and then a patch for each version%s."
            " Weights and patches will take up to %s of memory%s, and up to %s of disk in %s. %s",
            "now has" if told or held else "has",
            manifest.model_words,
            last,
            size(budget.total),
            " by reading the weights from disk" * budget.is_on_disk,
            size(disk if max_disk is None else min(disk, max_disk)),
            self._home.path,
            daily_writes(manifest, budget),
        )

    def _recheck(self) -> None:
        log.warning("A block of the weights was damaged in memory, and will be fetched again.")
        self.node.post(lambda: self._core.planner.suspect())

    def _committed(self, info: VersionInfo, via: str) -> None:
        manifest, before, now = info.manifest, self._reported, self._summary.latest.traffic
        self._reported = now
        digest = transitions.measure_digest(self.writer.replica) if self._verify else manifest.digest
        self._on_event(
            event(
                "synced",
                version=manifest.version,
                step=manifest.step,
                digest=digest.hex(),
                via=via,
                bytes_from_trainer=now.from_trainer - before.from_trainer,
                bytes_from_peers=now.from_peers - before.from_peers,
                bytes_from_mirror=now.from_mirror - before.from_mirror,
                total_sent=now.stream_out,
                total_received=now.stream_in,
            )
        )
        self._on_event.catch_up()
