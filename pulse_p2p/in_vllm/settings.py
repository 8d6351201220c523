"""The plug-in's options, which are the `PULSE_` variables of `pulse join`, and what it asks of vLLM's."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from pulse_p2p.cli.main import app
from pulse_p2p.errors import InputError, PulseError
from pulse_p2p.nodes.groups import options_of
from pulse_p2p.nodes.options import JoinOptions, MetricsOptions
from pulse_p2p.records.invite import Invite
from pulse_p2p.text import plain, without_secrets

_FLAGS = {
    option.flag(name) for group in (JoinOptions, MetricsOptions) for name, _, option in options_of(group)
}


@dataclass(frozen=True, repr=False)
class Settings:
    invite: str
    options: JoinOptions
    http: MetricsOptions
    json: bool


def read() -> Settings:
    if not os.environ.get("PULSE_INVITE"):
        raise InputError("Set PULSE_INVITE to the swarm's invite, or take pulse_p2p out of VLLM_PLUGINS.")
    root: Any = typer.main.get_command(app)
    try:
        given = root.commands["join"].make_context("join", [], parent=typer.Context(root)).params
    except typer.BadParameter as error:
        raise InputError(f"{error.param.envvar if error.param else 'A variable'}: {error.message}") from None

    def made(group: Any) -> Any:
        return group(**{name: given[name] for name, _, _ in options_of(group) if given[name] is not None})

    Invite.parse(given["invite"])
    return Settings(given["invite"], made(JoinOptions), made(MetricsOptions), given["json"])


def check_frontend() -> None:
    """One that loads no plug-in would serve the weights that it was started with."""
    import vllm.plugins

    if not hasattr(vllm.plugins, "load_endpoint_plugins"):
        raise InputError("This vLLM is too old to follow a swarm. Install vLLM 0.36.")
    if "--grpc" in sys.argv or os.environ.get("VLLM_USE_RUST_FRONTEND") == "1":
        raise InputError("Only vLLM's usual server follows a swarm. Drop --grpc or VLLM_USE_RUST_FRONTEND.")


def check_server(client: Any) -> None:
    if client is None or client.model_config.runner_type != "generate":
        raise InputError("Only a server that generates text follows a swarm.")
    ranks = client.vllm_config.parallel_config
    if ranks.nnodes > 1 or ranks.data_parallel_size_local < ranks.data_parallel_size:
        raise InputError("All of a server's ranks must be on one machine. Run a server of its own on each.")
    # A pause cannot empty what other servers share, and most connectors do not even empty their own.
    if client.vllm_config.kv_transfer_config or client.vllm_config.ec_transfer_config:
        raise InputError(
            "A cache outside vLLM would outlive the version that filled it. Drop --kv-transfer-config,"
            " --kv-offloading-size and --ec-transfer-config."
        )


def last_words(error: PulseError) -> str:
    """As `pulse` would print it, but with variables for its flags."""

    def variable(flag: re.Match[str]) -> str:
        return "PULSE_" + flag[0][2:].replace("-", "_").upper() if flag[0] in _FLAGS else flag[0]

    words = re.sub(r"--[a-z-]+", variable, without_secrets(str(error)))
    return f"Error from pulse-p2p: {plain(words, 1000)}"


@contextmanager
def exiting() -> Iterator[None]:
    try:
        yield
    except PulseError as error:
        raise SystemExit(last_words(error)) from None
