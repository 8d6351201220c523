"""The options that several kinds of node share, and a follower's. The trainer has its own file."""

import os
from dataclasses import field
from importlib.util import find_spec
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.nodes.events import OnEvent, ignore
from pulse_p2p.nodes.groups import Group, Many, Option
from pulse_p2p.nodes.ports import http_endpoint
from pulse_p2p.records.address import Contact, Endpoint, parse_announce, parse_listen, parse_peers
from pulse_p2p.records.budget import LEAST_MEMORY
from pulse_p2p.records.mirror import check_url
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.text import parse_rate, parse_size

if TYPE_CHECKING:
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.store.home import Home


class AtHome(Group):
    home: Annotated[
        Path | str | os.PathLike[str] | None, Option("DIR", "The folder for all of this node's state.")
    ] = field(default=None, kw_only=False)

    def folder(self, invite: "Invite | None" = None) -> "Home":
        """Without `home`, the usual one for following that swarm, or else the trainer's."""
        from pulse_p2p.store.home import Home, default_home

        return Home(default_home(invite) if self.home is None else self.home)


class Dialling(AtHome):
    listen: Annotated[
        str | None,
        Option(
            "HOST:PORT",
            "Where peers connect. By default, all interfaces and a remembered port.",
            parse_listen,
        ),
    ] = field(default=None, kw_only=False)
    peers: Annotated[
        Many, Option("ADDRESS", "A further entry point. May be repeated.", parse_peers, flags=("--peer",))
    ] = ()

    @property
    def endpoint(self) -> Endpoint:
        return parse_listen(self.listen)

    @property
    def contacts(self) -> list[Contact]:
        return parse_peers(self.peers or ())


class Named(Dialling):
    name: Annotated[
        str | None, Option("TEXT", "What others see this node as. By default, a name made from its id.")
    ] = None


class NodeOptions(Named):
    max_upload: Annotated[
        float | str | None, Option("RATE", "Like 20Mbit or 2.5MB/s. By default, no limit.", parse_rate)
    ] = None
    max_download: Annotated[float | str | None, Option("RATE", "Likewise.", parse_rate)] = None
    announce: Annotated[
        Many, Option("HOST[:PORT]", "A public address that leads here. May be repeated.", parse_announce)
    ] = ()
    upnp: Annotated[bool, Option(None, "Ask the home router to forward the port.")] = False
    mirror: Annotated[
        str | None,
        Option("URL", "A bucket or folder that also has each version, like s3://BUCKET/RUN.", check_url),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.upnp and ((where := self.endpoint).is_loopback or not isinstance(where.ip, IPv4Address)):
            raise InputError(
                f"--upnp forwards a port of your IPv4 network, and this node listens on {where.host}."
                " Drop --upnp, or listen on 0.0.0.0."
            )
        if self.upnp and not find_spec("miniupnpc"):
            raise InputError('--upnp needs miniupnpc. In the clone, run `pip install ".[upnp]"`.')


class WeightsOptions(NodeOptions):
    """Of a node that holds weights."""

    max_disk: Annotated[
        int | str | None, Option("SIZE", "For the home folder, like 40GB. By default, no limit.", parse_size)
    ] = None
    mirror_only: Annotated[bool, Option(None, "Open no port, and talk to the mirror alone.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {"--peer": self.peers, "--announce": self.announce, "--upnp": self.upnp}
        if self.mirror_only and (flag := next((flag for flag, value in given.items() if value), None)):
            raise InputError(f"{flag} is for a swarm, and --mirror-only joins none. Drop one or the other.")

    @property
    def quota(self) -> int | None:
        return parse_size(self.max_disk)


def _enough_memory(given: object) -> None:
    if (parse_size(given) or 0) < LEAST_MEMORY:
        raise InputError(f"must be at least {LEAST_MEMORY >> 20}MiB.")


class GuestOptions(NodeOptions):
    """Of every node but the trainer."""

    max_memory: Annotated[
        int | str | None,
        Option(
            "SIZE",
            "For weights and patches, like 2GB; the rest stays on disk. By default, what can be spared.",
            _enough_memory,
        ),
    ] = None
    max_monthly_upload: Annotated[
        int | str | None,
        Option("SIZE", "For each calendar month, like 200GB. By default, no limit.", parse_size),
    ] = None


class JoinOptions(WeightsOptions, GuestOptions):
    """Of `pulse join`, `pulse serve` and `Follower`."""

    start_from: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "CHECKPOINT",
            "A checkpoint of the run, such as its first, so that less is fetched.",
            flags=("--from",),
        ),
    ] = None
    verify: Annotated[bool, Option(None, "Hash all the weights with BLAKE3 at every version.")] = False


class InPython(Group):
    tuning: Tuning | None = None
    on_event: OnEvent = ignore


class MetricsOptions(Group):
    metrics: Annotated[
        str | int | None,
        Option("HOST:PORT", "Serve /metrics for Prometheus. A bare port means loopback.", http_endpoint),
    ] = None


class HttpOptions(MetricsOptions):
    api: Annotated[
        str | int | None,
        Option("HOST:PORT", "Open an OpenAI-compatible API. A bare port means loopback.", http_endpoint),
    ] = None
    api_key: Annotated[str | None, Option("KEY", "Demand this key. Required off loopback.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (at := http_endpoint(self.api)) and not at.is_loopback and not self.api_key:
            raise InputError(f"An API on {at} is open to other machines. Add --api-key, or use 127.0.0.1.")


class EngineChoice(Group):
    engine: Annotated[
        str | None,
        Option(
            "transformers|llama.cpp|vllm|sglang",
            "What generates text. By default transformers, or llama.cpp if only that fits.",
        ),
    ] = None
    engine_python: Annotated[
        Path | None, Option("PATH", "The virtual environment or Python that has vLLM or SGLang.")
    ] = None
    engine_args: Annotated[
        str | None, Option("TEXT", "Further arguments for it, like '--tensor-parallel-size 2'.")
    ] = None


class EngineOptions(EngineChoice):
    device: Annotated[str | None, Option("DEVICE", "By default the GPU, if the machine has one.")] = None
    batch_size: Annotated[
        int | None,
        Option(
            "N",
            "The most rollouts to run at once. By default, as many as fit in memory.",
            least=1,
            most=MAX_ROWS,
        ),
    ] = None
