"""What commands print: events on standard output; logs on standard error."""

import json
import logging
import sys
import threading

from pulse_p2p.nodes.events import Event
from pulse_p2p.nodes.invitation import for_output
from pulse_p2p.text import counted, plain, size, without_secrets

_LABELS = {logging.WARNING: "Warning: ", logging.ERROR: "Error: ", logging.CRITICAL: "Error: "}


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = _LABELS.get(record.levelno, "")
        # Looked up each time, since a progress bar stands in for the stream while it is shown.
        sys.stderr.write(f"{label}{plain(without_secrets(record.getMessage()), 1000)}\n")


def start_logging() -> None:
    logger = logging.getLogger("pulse_p2p")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)


def answer(as_json: bool, record: object, words: str = "") -> None:
    print(json.dumps(record) if as_json else words, flush=True)


class Events:
    """Prints a node's events from any thread, holding them back until `ready` has been printed."""

    def __init__(self, as_json: bool, unspoken: tuple[str, ...] = ("fetched", "turned_away")) -> None:
        """`unspoken` events are printed only as JSON."""
        self._as_json, self._unspoken = as_json, unspoken
        self._lock = threading.Lock()
        self._early: list[Event] | None = []

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event["event"] == "ready":
                due = [event, *(early | {"time": event["time"]} for early in self._early or ())]
                self._early = None
            elif self._early is None:
                due = [event]
            else:
                self._early.append(event)
                return
            for each in due:
                if line := self._line(each):
                    sys.stdout.write(line + "\n")
                    sys.stdout.flush()

    def _line(self, event: Event) -> str:
        if self._as_json:
            return json.dumps(event)
        return "" if event["event"] in self._unspoken else _sentence(event)


def _sentence(event: Event) -> str:
    match event:
        case {"event": "ready"}:
            lines = [f"Listening at {address}" for address in event.get("addresses", ())]
            lines += [f"API at {event['api']}/v1"] if "api" in event else []
            lines += [f"Page at {event['web']}"] if "web" in event else []
            lines += [f"Metrics at {event['metrics']}/metrics"] if "metrics" in event else []
            if "invite" in event:
                lines += ["Invite (whoever has it can join):", for_output(event["invite"], event["home"])]
            return "\n".join(lines)
        case {"event": "published", "version": version, "step": step}:
            full = size(event["full_bytes"])
            patch = f"{event['changed']:.2%} changed, patch {size(event['patch_bytes'])} of {full}"
            label = "" if step is None else f" (step {step})"
            return f"Published version {version}{label}: {patch if event['patch_bytes'] else full}"
        case {"event": "synced", "version": version, "via": via}:
            fetched = sum(event[f"bytes_from_{source}"] for source in ("trainer", "peers", "mirror"))
            how = f" via {via}, {size(fetched)} fetched" if fetched else ""  # or it came with an earlier one
            return f"Synced version {version}{how}, digest {event['digest'][:12]}"
        case {"event": "fetched", "version": version}:
            return f"Fetched the patch of version {version}"
        case {"event": "banned", "name": name, "rollouts": rollouts}:
            return f"Banned {plain(name)}, which had a part in {counted(len(rollouts), 'returned rollout')}"
        case {"event": "finished", "version": version}:
            given = [f"sent {size(event['total_sent'])} of weights"] if "total_sent" in event else []
            if "tokens" in event:
                given.append(
                    f"made {counted(event['rollouts'], 'rollout')} of {counted(event['tokens'], 'token')}"
                )
            thanks = f" Since it started, this node has {' and '.join(given)}. Thank you." if given else ""
            return f"The run is over, at version {version}.{thanks}"
        case {"event": "paused"}:
            return "Paused. The model is unloaded, and the node goes on following the weights."
        case {"event": "resumed"}:
            return "Resumed."
        case {"event": "exported", "version": version, "path": path}:
            return f"Exported version {version} to {plain(path)}"
    return f"Serving version {event['version']}"
