"""The options that several commands share. Each is also an environment variable and a config key."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pulse_p2p.cli.config import load_config


def option(flag: str, metavar: str | None, text: str, **more: Any) -> Any:
    variable = "PULSE_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, metavar=metavar, envvar=variable, help=text, show_default=False, **more)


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
    str | None, option("--name", "TEXT", "What others see this node as. By default, the host name.")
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
Threads = Annotated[int | None, option("--threads", "N", "By default, one for each core, up to 8.", min=1)]
