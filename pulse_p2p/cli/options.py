"""The options that several commands share. Each is also an environment variable and a config key."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pulse_p2p.cli.config import load_config
from pulse_p2p.limits import MAX_ROWS


def option(flag: str, metavar: str | None, text: str, *short: str, **more: Any) -> Any:
    """A `metavar` like `a|b` gives the words that a shell completes."""
    if metavar and "|" in metavar:
        more["autocompletion"] = lambda: metavar.split("|")
    variable = "PULSE_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, *short, metavar=metavar, envvar=variable, help=text, show_default=False, **more)


InviteText = Annotated[
    str, typer.Argument(metavar="INVITE", envvar="PULSE_INVITE", help="What `pulse publish` printed.")
]
HomeDir = Annotated[Path | None, option("--home", "DIR", "The folder for all of this node's state.")]
Listen = Annotated[
    str | None,
    option("--listen", "HOST:PORT", "Where peers connect. By default, all interfaces and a remembered port."),
]
Peers = Annotated[list[str] | None, option("--peer", "ADDRESS", "A further entry point. May be repeated.")]
Name = Annotated[
    str | None, option("--name", "TEXT", "What others see this node as. By default, a name made from its id.")
]
Config = Annotated[
    Path | None, option("--config", "FILE", "A TOML file of options.", is_eager=True, callback=load_config)
]
Json = Annotated[bool, option("--json", None, "Print JSON on standard output, one object a line.")]
Verify = Annotated[bool, option("--verify", None, "Hash all the weights with BLAKE3 at every version.")]
StartFrom = Annotated[
    str | None,
    option("--from", "CHECKPOINT", "A checkpoint of the run, such as its first, so that less is fetched."),
]
MaxUpload = Annotated[
    str | None, option("--max-upload", "RATE", "Like 20Mbit or 2.5MB/s. By default, no limit.")
]
MaxDownload = Annotated[str | None, option("--max-download", "RATE", "Likewise.")]
MaxDisk = Annotated[
    str | None, option("--max-disk", "SIZE", "For the home folder, like 40GB. By default, no limit.")
]
Announce = Annotated[
    list[str] | None,
    option("--announce", "HOST[:PORT]", "A public address that leads here. May be repeated."),
]
Upnp = Annotated[bool, option("--upnp", None, "Ask the home router to forward the port.")]
Threads = Annotated[int | None, option("--threads", "N", "By default, one for each core, up to 8.", min=1)]
Api = Annotated[
    str | None, option("--api", "HOST:PORT", "Open an OpenAI-compatible API. A bare port means loopback.")
]
ApiKey = Annotated[str | None, option("--api-key", "KEY", "Demand this key. Required off loopback.")]
Metrics = Annotated[
    str | None, option("--metrics", "HOST:PORT", "Serve /metrics for Prometheus. A bare port means loopback.")
]
EngineName = Annotated[
    str, option("--engine", "transformers|vllm|sglang", "What generates text. By default, transformers.")
]
EnginePython = Annotated[
    Path | None,
    option("--engine-python", "PATH", "The virtual environment or Python that has vLLM or SGLang."),
]
EngineArgs = Annotated[
    str | None, option("--engine-args", "TEXT", "Further arguments for it, like '--tensor-parallel-size 2'.")
]
BatchSize = Annotated[
    int | None,
    option(
        "--batch-size",
        "N",
        "The most rollouts to run at once. By default, as many as fit in memory.",
        min=1,
        max=MAX_ROWS,
    ),
]
Device = Annotated[str | None, option("--device", "DEVICE", "By default the GPU, if the machine has one.")]
OptionalInvite = Annotated[
    str | None, typer.Argument(metavar="[INVITE]", envvar="PULSE_INVITE", help="The swarm's invite.")
]
ExitWhenFinished = Annotated[
    bool, option("--exit-when-finished", None, "Exit when the run is over, rather than wait for the next.")
]
