"""What a joiner fetches after 100 real steps, if it starts from the model that the run started from."""

import tempfile
from pathlib import Path

import torch

import pulse_p2p
from benchmark import table
from benchmark.runs import SMOL, Run
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.nodes.events import Event
from pulse_p2p.text import size

_RUN = Run(SMOL, 3e-6, 100)
_LOOPBACK = "127.0.0.1:0"


def report(work: Path) -> None:
    published: list[Event] = []
    with (
        tempfile.TemporaryDirectory(dir=work) as home,
        pulse_p2p.Publisher(
            f"{home}/trainer", _LOOPBACK, torch.bfloat16, files=SMOL, on_event=published.append
        ) as publisher,
    ):
        for step, weights in enumerate(_RUN.masters()):
            publisher.publish(weights, step).result()
        where = ["--home", f"{home}/join", "--listen", _LOOPBACK]
        joiner = NodeProcess("join", ["join", publisher.invite, "--from", SMOL, "--verify", *where])
        try:
            synced = joiner.wait("synced", publisher.version)
        finally:
            joiner.stop()
    if synced["digest"] != published[-1]["digest"]:
        raise SystemExit("The joiner's weights differ from the trainer's.")
    model, patches = published[-1]["full_bytes"], sum(event["patch_bytes"] for event in published)
    fetched = synced["total_received"]
    table.heading("steps", "all their patches", "fetched with `--from`, tokenizer included", "of the model")
    table.row(_RUN.steps, size(patches), size(fetched), f"**{fetched / model:.1%}**")
