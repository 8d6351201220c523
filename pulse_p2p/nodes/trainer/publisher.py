"""`pulse_p2p.Publisher`: the trainer's end of a swarm. Weights go out through it, and rollouts come back."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import torch

from pulse_p2p.checkpoints import sharded
from pulse_p2p.checkpoints.live import LiveModel, Naming
from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.checkpoints.tensors import Weights, cast_code
from pulse_p2p.errors import BadCheckpoint, InputError, PulseError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.nodes.events import OnEvent, ignore
from pulse_p2p.nodes.invitation import for_output
from pulse_p2p.nodes.node import Options
from pulse_p2p.nodes.ports import Ports, api_endpoint
from pulse_p2p.nodes.trainer.node import TrainerNode
from pulse_p2p.nodes.trainer.runs import INT8, KEEP, Asked
from pulse_p2p.records.address import parse_peers
from pulse_p2p.records.run import checked_about
from pulse_p2p.rollouts.arguments import check_fixed, make_request
from pulse_p2p.rollouts.rollout import Rollout, VolunteerInfo
from pulse_p2p.rollouts.trainer.audit.auditor import Audit
from pulse_p2p.store import confirmation
from pulse_p2p.store.roster import Member
from pulse_p2p.swarm.sync.pace import Pace
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.text import plain

log = logging.getLogger(__name__)


class Publisher:
    """Creates a swarm in `home`, or resumes the one that is there, and seeds it until it is closed.

    `dtype` is what floating-point weights are cast to, or "keep" for no cast. A restart of the run keeps
    it, as it does `about`. `files` gives the config and tokenizer (a folder, a hub id or a tokenizer) where
    they cannot be found from the model itself.
    `quantize="int8"` publishes matrices as 8-bit codes, which is lossy. Give it at each start of the run.
    `about` tells volunteers what the run is and whom to contact.
    `source` is the folder of checkpoints that the weights come from, if any. Another folder is another run.
    `gpu_copy` keeps the last version on the GPU, so that only changes leave it; by default, if there is room.
    `on_event` gets the `published`, `banned` and `finished` events, on a background thread.

    While the swarm is behind, steps merge into fewer versions. Versions come at least `min_interval` seconds
    apart, and a step waits for the swarm at most until `max_interval` after the last version. With
    `merge=False`, every step is a version. Rates are bytes a second, or words like "20Mbit".

    `audit` is the share of rollouts that are replayed, by a model on `audit_device`. With `approve`, only
    approved volunteers get prompts. The home remembers both, and docs/trust.md has the rest.
    `api` and `metrics` are ports or addresses to serve HTTP on. `max_staleness` is for the API's requests.
    In a torch.distributed run only `rank` runs a node; with None, this process does, whatever its rank.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        files: Any = None,
        quantize: str | None = None,
        about: str | None = None,
        source: str | os.PathLike[str] | None = None,
        gpu_copy: bool | None = None,
        merge: bool = True,
        min_interval: float = 0.0,
        max_interval: float | None = None,
        audit: float | None = None,
        audit_tolerance: float | None = None,
        audit_device: str | torch.device | None = None,
        audit_margin: float | None = None,
        audit_dtype: torch.dtype | str | None = None,
        audit_calibrate: int = 0,
        require_replay: bool | None = None,
        approve: bool | None = None,
        api: str | int | None = None,
        api_key: str | None = None,
        api_timeout: float = 300.0,
        max_staleness: int | None = None,
        metrics: str | int | None = None,
        rank: int | None = 0,
        peers: Iterable[str] = (),
        name: str | None = None,
        max_upload: float | str | None = None,
        max_download: float | str | None = None,
        announce: Iterable[str] | str = (),
        upnp: bool = False,
        max_disk: int | str | None = None,
        tuning: Tuning | None = None,
        on_event: OnEvent = ignore,
    ) -> None:
        dtype_code = KEEP if dtype == KEEP else cast_code(dtype)
        options, entry_points = (
            Options.parse(listen, name, max_upload, max_download, announce, max_disk, upnp),
            parse_peers(peers),
        )
        if quantize not in (None, INT8, "none"):
            raise InputError(f"quantize must be int8 or none, not {plain(repr(quantize), 40)}.")
        if quantize == INT8 and dtype_code in ("F32", "F64"):
            raise InputError(
                "The 8-bit grid is for weights that are served in bf16 or fp16. Change the dtype."
            )
        about = checked_about(about)
        pace = Pace.of(merge, min_interval, max_interval)
        self.rank = sharded.own_rank() if rank is None else rank
        self._naming: Naming | None = None
        self._sender: TrainerNode | None = None
        self._urls: dict[str, str] = {}
        self._ports, self.api_needs_key = ExitStack(), bool(api_key)
        endpoint = api_endpoint(api, api_key)
        _check_seconds(api_timeout, "api_timeout")
        make_request("", None, None, None, max_staleness=max_staleness)
        if self.rank != sharded.own_rank():
            return
        given = {} if files is None else files_from(files)
        share = 1 if audit is None else audit  # only so that bad settings are refused before a home is made
        Audit.of(share, audit_tolerance, audit_margin, audit_device, audit_dtype, audit_calibrate)
        protections = [
            ("approve", approve, bool),
            ("require_replay", require_replay, bool),
            ("audit", audit, float),
            ("audit_tolerance", audit_tolerance, float),
            ("audit_margin", audit_margin, float),
            ("audit_device", audit_device, str),
            ("audit_dtype", cast_code(audit_dtype), str),
        ]
        chosen = {name: kind(value) for name, value, kind in protections if value is not None}
        folder = None if source is None else Path(source).expanduser()
        with ExitStack() as stack:
            ports = Ports(stack, metrics, endpoint)
            self._sender = sender = TrainerNode(
                home,
                options,
                entry_points,
                pace=pace,
                tuning=tuning or Tuning(),
                asked=Asked(dtype_code, quantize, about, chosen, folder, names_home=home is not None),
                gpu_copy=gpu_copy,
                audit_calibrate=audit_calibrate,
                on_event=on_event,
            )
            sender.vetter.given, sender.vetter.generates, app = given, bool(endpoint), None
            if endpoint:
                from pulse_p2p.rollouts.api.routes import make_app

                app = make_app(sender.gateway.for_api(api_timeout, max_staleness), api_key)
            self._urls, self._ports = ports.open(sender.node, app, sender.rollouts.metrics), stack.pop_all()

    @property
    def api(self) -> str | None:
        """The base URL of the HTTP API, if it is open. An OpenAI client wants `/v1` after it."""
        return self._urls.get("api")

    @property
    def metrics(self) -> str | None:
        """The base URL of `/metrics`, if that is open."""
        return self._urls.get("metrics")

    @property
    def is_sender(self) -> bool:
        """False on the ranks that run no node. There the invite is empty, and every version is 0."""
        return self._sender is not None

    @property
    def sender(self) -> TrainerNode:
        if self._sender is None:
            raise InputError(f"Only rank {self.rank} is in the swarm. Ask there, and pass the result on.")
        return self._sender

    @property
    def invite(self) -> str:
        """All that a volunteer needs. Whoever has it can join."""
        return self._sender.invite if self._sender else ""

    @property
    def addresses(self) -> list[str]:
        return self._sender.addresses if self._sender else []

    @property
    def version(self) -> int:
        """The last version published from this home; 0 before the first."""
        return self._sender.version if self._sender else 0

    @property
    def line(self) -> int:
        """Goes up when the step goes back. Rollouts of a lower line are from weights that were undone."""
        return self._sender.line if self._sender else 0

    @property
    def volunteers(self) -> list[VolunteerInfo]:
        """Those that have called since this publisher started."""
        return self._sender.gateway.volunteers() if self._sender else []

    @property
    def roster(self) -> list[Member]:
        """Every volunteer's record over the life of the swarm, as `pulse volunteers` lists it."""
        return self._sender.rollouts.members.all() if self._sender else []

    def print_invite(self) -> None:
        """Prints how volunteers join. Unless that is to a terminal, it names `pulse invite` instead."""
        if self._sender:
            shown = for_output(self.invite, self._sender.node.home.path)
            print(f"Volunteers join with: pulse serve {shown}", flush=True)

    def ban(self, volunteer: str) -> None:
        """It lasts across restarts. `volunteer` is an id, or its last four letters or more."""
        self.sender.rollouts.members.decide("ban", volunteer)

    def unban(self, volunteer: str) -> None:
        self.sender.rollouts.members.decide("unban", volunteer)

    def approve(self, volunteer: str) -> None:
        """Lets it work where the publisher was made with `approve=True`, or is calibrating its audit."""
        self.sender.rollouts.members.decide("approve", volunteer)

    def confirm(self) -> None:
        """Says that a home that is a copy has every ban and protection that it should, so prompts go out."""
        confirmation.confirm(self.sender.node.home)

    def publish(self, weights: Weights, step: int | None = None) -> Future[int]:
        """Takes the weights of a module or a mapping as they are now, and returns a future of their version.

        It waits for the previous encode, never for the network. The weights may change as soon as it returns.
        If later steps merge with this one, the version has the last one's weights. With sharded weights,
        every rank must call it. After a step has failed, it waits for this one, and raises if that fails too.
        """
        with LiveModel(weights, self.rank) as model:
            if self._sender is None:
                nothing: Future[int] = Future()
                nothing.set_result(0)
                return nothing
            self._sender.prepare(step, model.count)
            self._naming = naming = model.name(self._sender.vetter, self._naming)
            source = model.cast(naming, self._sender.cast(naming.specs, naming.files))
            try:
                return self._sender.publish_source(source, step, naming.files)
            except BadCheckpoint as error:  # the caller may carry on, and ask for rollouts of these weights
                self._sender.refuse(step, error, is_heard=True)
                raise

    def submit(
        self,
        prompts: Any,
        *,
        n: int = 1,
        max_tokens: int | Sequence[int] | None = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | Sequence[int] | None = None,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        min_tokens: int = 0,
        ignore_eos: bool = False,
        include_stop_str_in_output: bool = False,
        skip_special_tokens: bool = True,
        cache_salt: str | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        scale_logprobs: bool = False,
        min_version: int | None = None,
        min_step: int | None = None,
        max_staleness: int | None = None,
        span_versions: bool = False,
        batch_size: int | None = None,
        timeout: float | None = 600.0,
    ) -> Future[list[Rollout]]:
        """Has volunteers generate `n` rollouts for each prompt. Cancelling the future withdraws the work.

        A prompt is text, token ids or chat messages; give one or a list. By default, rollouts are from the
        last step that was published, or a later one. With `span_versions`, a rollout goes on across
        updates. `batch_size` fixes the batches, which makes seeded rollouts repeat exactly. docs/python.md
        has the rest.
        """
        self.sender.check()
        self.sender.gateway.raise_failure()
        self.sender.vetter.check_servable()
        if batch_size is not None and not (isinstance(batch_size, int) and 1 <= batch_size <= MAX_ROWS):
            raise InputError(f"batch_size must be from 1 to {MAX_ROWS}, not {batch_size!r}.")
        _check_seconds(timeout, "timeout")
        request = make_request(
            prompts,
            seed,
            tools,
            chat_template_kwargs,
            n=n,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            min_tokens=min_tokens,
            ignore_eos=ignore_eos,
            include_stop_str_in_output=include_stop_str_in_output,
            skip_special_tokens=skip_special_tokens,
            cache_salt=cache_salt,
            min_step=min_step,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            stop=stop,
            stop_token_ids=stop_token_ids,
            scale_logprobs=scale_logprobs,
            min_version=min_version,
            max_staleness=max_staleness,
            span_versions=span_versions,
        )
        check_fixed(request.span_versions, batch_size)
        return self.sender.gateway.submit(request, batch_size, timeout)

    def generate(self, prompts: Any, **settings: Any) -> list[Rollout]:
        """As `submit`, but waits. The rollouts are in order, with those of each prompt together."""
        future = self.submit(prompts, **settings)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def finish(self) -> int:
        """Tells the volunteers that the run is over, with one more version of the last weights.

        Returns that version. Volunteers then free their GPUs, until the next `publish` begins another run.
        """
        return self._sender.finish() if self._sender else 0

    def close(self, linger: float = 60.0) -> None:
        """Finishes the last version, and gives neighbours that are fetching it up to `linger` seconds.

        Raises if the last step was not published, and nothing has raised that yet.
        """
        with self._ports:
            if self._sender:
                self._sender.close(linger)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with suppress(PulseError) if error else nullcontext():  # the first error is the one to see
            self.close(0.0) if error else self.close()


def _check_seconds(seconds: object, name: str) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise InputError(f"{name} must be a number of seconds above 0, or None, not {seconds!r}.")
