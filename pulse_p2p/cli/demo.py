"""`pulse demo`."""

from typing import Annotated

from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer, start_logging
from pulse_p2p.nodes.events import Event, event
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.options import EngineChoice
from pulse_p2p.text import plain, size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROW = "{:>3} {:>6} {:>7} {:>8} {:>7} {:>8} {:>8} {:>8}  {:7}  {}"
_HEADINGS = (
    ("", "", "", "", "of full", "to reach", "from", "from", "", "rollouts"),
    ("ver", "reward", "changed", "update", "size", "everyone", "trainer", "peers", "digests", "by"),
)


def demo(
    model: Annotated[str, Option("CHECKPOINT", f"A chat model. By default, {MODEL}.")] = MODEL,
    steps: Annotated[int, Option("N", "GRPO steps to take. By default, 6.", least=4)] = 6,
    *,
    first: EngineChoice,
    json: Json = False,
) -> None:
    """Run a whole swarm on this machine, with real training. Only volunteer A runs the chosen engine."""
    start_logging()

    def report(happened: Event) -> None:
        answer(json, happened, "" if json else _line(happened))

    if json:
        report(event("ready"))

    from pulse_p2p.demo.engine import choose
    from pulse_p2p.demo.run import run

    run(model, steps, report, choose(first.engine, first.engine_python, first.engine_args))


def _line(happened: Event) -> str:
    match happened:
        case {"event": "spread", "version": 1}:
            return "\n".join(["", *(_ROW.format(*heading).rstrip() for heading in _HEADINGS), _row(happened)])
        case {"event": "spread"}:
            return _row(happened)
        case {"event": "caught_up", "name": name, "version": version, "via": via}:
            fetched = size(happened["bytes"])
            return f"{name} caught up to version {version} via {via}: {fetched} fetched, digest matches."
        case {"event": "engine", "name": name, "title": title}:
            return (
                f"{name} ran {title}, took {happened['sparse']} versions as sparse updates, and made"
                f" {happened['rollouts']} of the rollouts that were trained on."
                f" {_checked(happened['matching'], happened['tensors'])}"
            )
        case {"event": "answered", "name": name, "version": version}:
            question, answer = happened["question"], plain(happened["answer"])
            return f"\nAsked {name}, on version {version}: {question}\n  {answer}\n"
    return plain(happened["text"])


def _checked(matching: int, tensors: int) -> str:
    if not tensors:
        return "It checked its tensors against the trainer's checksums at every version."
    rest = "; it arranges or hashes the rest in its own way" * (matching < tensors)
    return f"{matching} of its {tensors} tensors have the trainer's checksums{rest}."


def _row(spread: Event) -> str:
    patch, full = spread["patch_bytes"], spread["full_bytes"]
    return _ROW.format(
        spread["version"],
        "-" if spread["reward"] is None else f"{spread['reward']:.2f}",
        f"{spread['changed']:.2%}" if patch else "-",
        size(patch or full),
        f"{(patch or full) / full:.2%}",
        f"{spread['seconds']:.2f} s",
        size(spread["bytes_from_trainer"]),
        size(spread["bytes_from_peers"]),
        f"{spread['matching']} match",
        " ".join(f"{name}{count}" for name, count in spread["rollouts"].items()) or "-",
    )
