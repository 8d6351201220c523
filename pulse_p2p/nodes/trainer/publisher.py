"""`pulse_p2p.Publisher`: the trainer's end of a swarm. Weights go out through it, and rollouts come back."""

import os
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from pulse_p2p.checkpoints import sharded
from pulse_p2p.checkpoints.export import check_destination
from pulse_p2p.checkpoints.live import Naming
from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.checkpoints.tensors import Weights
from pulse_p2p.errors import BadCheckpoint, InputError, PulseError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.nodes.groups import above_zero, check_as, takes
from pulse_p2p.nodes.invitation import for_output
from pulse_p2p.nodes.node import Node
from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
from pulse_p2p.nodes.trainer.options import NO_ROLLOUTS, Asking, PublisherOptions
from pulse_p2p.nodes.trainer.parts import Parts
from pulse_p2p.records.account import Member
from pulse_p2p.records.files import layered
from pulse_p2p.rollouts.arguments import check_fixed, make_request
from pulse_p2p.rollouts.rollout import Rollout, VolunteerInfo
from pulse_p2p.weights.ranks.link import RankLost
from pulse_p2p.weights.ranks.ranks import Ranks


class Publisher:
    """Creates a swarm in `home`, or resumes the one that is there, and seeds it until it is closed.

    It takes the options of `pulse publish`, which docs/python.md describes. `files` may also be a tokenizer.
    `source` is the folder of checkpoints that the weights come from, if any. Another folder is another run.
    `gpu_copy` keeps the last version on the GPU, so that only changes leave it; by default, if there is room.
    `on_event` gets the `published`, `banned` and `finished` events, on a background thread.
    In a torch.distributed run only `rank` runs a node; with None, this process does, whatever its rank.
    """

    @takes(PublisherOptions)
    def __init__(self, options: PublisherOptions) -> None:
        self.options, self.rank = options, sharded.own_rank() if options.rank is None else options.rank
        if options.rank is not None:
            sharded.check_sender(options.rank)
        self._naming: Naming | None = None
        self._ranks = Ranks(self.rank, options.gpu_copy)
        with ExitStack() as stack:
            self._parts = Parts(options, stack) if self.rank == sharded.own_rank() else None
            self._cleanup = stack.pop_all()

    @property
    def api(self) -> str | None:
        """The base URL of the HTTP API, if it is open. An OpenAI client wants `/v1` after it."""
        return self._parts.urls.get("api") if self._parts else None

    @property
    def metrics(self) -> str | None:
        """The base URL of `/metrics`, if that is open."""
        return self._parts.urls.get("metrics") if self._parts else None

    @property
    def is_sender(self) -> bool:
        """False on the ranks that run no node. There the invite is empty, and every version is 0."""
        return self._parts is not None

    @property
    def node(self) -> Node:
        return parts_of(self).node

    @property
    def invite(self) -> str:
        """All that a volunteer needs. Whoever has it can join."""
        return self.node.invite if self._parts else ""

    @property
    def addresses(self) -> list[str]:
        return self.node.addresses if self._parts else []

    @property
    def version(self) -> int:
        """The last version published from this home; 0 before the first."""
        return self._parts.gateway.version if self._parts else 0

    @property
    def line(self) -> int:
        """Goes up when the step goes back. Rollouts of a lower line are from weights that were undone."""
        return last.line if self._parts and (last := self._parts.versions.last) else 0

    @property
    def patch_bytes(self) -> int:
        """Of the last version; 0 if it has no patch."""
        return last.patch.size if (last := parts_of(self).versions.last) and last.patch else 0

    @property
    def files(self) -> dict[str, bytes]:
        """The config and tokenizer of the last step."""
        return parts_of(self).versions.vetter.last_files

    @property
    def volunteers(self) -> list[VolunteerInfo]:
        """Those that have called since this publisher started."""
        return self._parts.gateway.volunteers() if self._parts else []

    @property
    def roster(self) -> list[Member]:
        """Every volunteer's record over the life of the swarm, as `pulse volunteers` lists it."""
        return self._parts.rollouts.members.all() if self._parts else []

    @property
    def lately(self) -> dict[str, Any]:
        """Where the latest rollouts have spent their time, and what would help. See docs/report.md."""
        return parts_of(self).books.lately()

    def print_invite(self) -> None:
        """Prints how volunteers join. Unless that is to a terminal, it names `pulse invite` instead."""
        if self._parts:
            shown = for_output(self.invite, self.node.home.path)
            print(f"Volunteers join with: pulse serve {shown}", flush=True)

    def ban(self, volunteer: str) -> None:
        """It lasts across restarts. `volunteer` is an id, or its last four letters or more."""
        parts_of(self).rollouts.members.decide("ban", volunteer)

    def unban(self, volunteer: str) -> None:
        parts_of(self).rollouts.members.decide("unban", volunteer)

    def approve(self, volunteer: str) -> None:
        """Lets it work where the publisher was made with `approve=True`, or where it cannot be replayed."""
        parts_of(self).rollouts.members.decide("approve", volunteer)

    def use_tokenizer(self, tokenizer: Any) -> None:
        """For the steps to come, in place of the model's own. The option `files` still comes first."""
        vetter = parts_of(self).versions.vetter
        vetter.given = layered(files_from(tokenizer), vetter.given)

    def watch(self, path: Path, base: str | None = None) -> FolderPublisher:
        """Polling the result publishes the checkpoints in `path`. `base` is the model under an adapter."""
        parts = parts_of(self)
        folder = FolderPublisher(parts.versions, path, base, takes_text=self.options.api is not None)
        if parts.controls:
            parts.controls.folder = folder
        return folder

    def publish(self, weights: Weights, step: int | None = None) -> Future[int]:
        """Takes the weights of a module or a mapping as they are now, and returns a future of their version.

        It waits for the previous encode, never for the network. The weights may change as soon as it returns.
        If later steps merge with this one, the version has the last one's weights. With sharded weights,
        every rank must call it. After a step has failed, it waits for this one, and raises if that fails too.
        """
        model = self._ranks.read(weights)
        if self._parts is None:
            self._ranks.assist(model)
            nothing: Future[int] = Future()
            nothing.set_result(0)
            return nothing
        versions = self._parts.versions
        try:
            with self._ranks.leading(model) as source_of:
                versions.prepare(step, model.count)
                self._naming = naming = model.name(versions.vetter, self._naming)
                source = source_of(naming, versions.cast(naming.specs, naming.files))
                return versions.publish(source, step, naming.files)
        except (BadCheckpoint, RankLost) as error:
            # The caller may carry on, and ask for rollouts of these weights.
            versions.refuse(step, error, is_heard=True)
            raise

    @takes(Asking)
    def submit(self, asking: Asking) -> Future[list[Rollout]]:
        """Has volunteers generate `n` rollouts for each prompt. Cancelling the future withdraws the work.

        A prompt is text, token ids or chat messages; give one or a list. By default, rollouts are from the
        last step that was published, or a later one. With `span_versions`, a rollout goes on across
        updates. `batch_size` fixes the batches, which makes seeded rollouts repeat exactly. docs/python.md
        has the rest.
        """
        parts, settings = parts_of(self), vars(asking).copy()
        batch_size, timeout = settings.pop("batch_size"), settings.pop("timeout")
        parts.versions.check()
        if self.options.mirror_only:
            raise InputError(NO_ROLLOUTS)
        parts.gateway.raise_failure()
        parts.versions.vetter.check_servable()
        if batch_size is not None and not (isinstance(batch_size, int) and 1 <= batch_size <= MAX_ROWS):
            raise InputError(f"batch_size must be from 1 to {MAX_ROWS}, not {batch_size!r}.")
        if timeout is not None:
            check_as("timeout", above_zero, timeout)
        request = make_request(variables=settings.pop("chat_template_kwargs"), **settings)
        check_fixed(request.span_versions, batch_size)
        return parts.gateway.submit(request, batch_size, timeout)

    @takes(Asking)
    def generate(self, asking: Asking) -> list[Rollout]:
        """As `submit`, but waits. The rollouts are in order, with those of each prompt together."""
        future = self.submit(**vars(asking))
        try:
            with self.idle():
                return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def idle(self) -> AbstractContextManager[None]:
        """Around a wait for rollouts, on the thread that publishes. The audit may then use the GPU."""
        auditor = self._parts and self._parts.rollouts.auditor
        return auditor.rooms.lent() if auditor else nullcontext()

    def export(self, folder: str | os.PathLike[str], version: int | None = None) -> int:
        """Writes a version as a model folder, from the home or else the mirror. Returns that version.

        By default it is that of the last step published, which it waits for. Training may go on meanwhile.
        """
        if not self._parts:
            return 0
        if version is not None and (
            isinstance(version, bool) or not isinstance(version, Integral) or version < 1
        ):
            raise InputError("version must be a whole number from 1 up. Of a future, pass its result().")
        check_destination(path := Path(folder).expanduser())
        if version is None or version > self.version:
            self._parts.versions.drain()
            self._parts.gateway.raise_failure()
        with self._parts.rebuild(None if version is None else int(version)) as rebuilt:
            rebuilt.export(path)
            return rebuilt.manifest.version

    def finish(self) -> int:
        """Tells the volunteers that the run is over, with one more version of the last weights.

        Returns that version. Volunteers then free their GPUs, until the next `publish` begins another run.
        """
        return self._parts.versions.finish() if self._parts else 0

    def close(self, linger: float = 60.0) -> None:
        """Finishes the last version, and gives neighbours that are fetching it up to `linger` seconds.

        It waits for a mirror for as long as uploads go on.
        Raises if the last step was not published, and nothing has raised that yet.
        """
        if not (parts := self._parts) or parts.versions.is_closed:
            return
        with self._cleanup:
            parts.versions.close()
            with suppress(PulseError):  # a node that has stopped has nothing left to send
                parts.node.linger(linger)
        if not parts.gateway.is_failure_heard:
            parts.gateway.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with suppress(PulseError) if error else nullcontext():  # the first error is the one to see
            self.close(0.0) if error else self.close()


def parts_of(publisher: Publisher) -> Parts:
    """Outside this module, it is for tests and benchmarks alone."""
    if publisher._parts is None:
        raise InputError(f"Only rank {publisher.rank} is in the swarm. Ask there, and pass the result on.")
    return publisher._parts
