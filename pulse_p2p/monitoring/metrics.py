"""A swarm or one node in Prometheus's text format. docs/monitoring.md lists the names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from pulse_p2p.monitoring.swarm_view import State
from pulse_p2p.monitoring.telemetry import Activity
from pulse_p2p.records.account import Member
from pulse_p2p.records.peers import GONE, UNKNOWN
from pulse_p2p.swarm.progress import STATES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A key of the state, the metric's name, and its help.
_SWARM = (
    ("version", "swarm_version", "The newest version."),
    ("full_bytes", "swarm_model_bytes", "The size of the weights."),
    ("stale", "swarm_stale", "1 while the trainer is silent."),
    ("halted", "swarm_halted", "1 while a peer says that it has seen two manifests for one version."),
)
_PATCH = (
    ("patch_bytes", "patch_bytes", "The size of the newest patch."),
    ("changed", "patch_changed_ratio", "The share of the weights that the newest patch changes."),
    (
        "trainer_upload_bytes",
        "patch_trainer_upload_bytes",
        "How much of the newest patch the trainer has sent.",
    ),
    ("half_seconds", "spread_half_seconds", "For the last version that has reached half of the peers."),
    ("all_seconds", "spread_all_seconds", "For the last version that has reached all peers."),
)
_PEER = (
    ("version", "peer_version", "The last version that it held whole, as it says."),
    ("lag", "peer_lag_versions", "How far it is behind, as it says."),
    ("progress", "peer_progress_ratio", "How much of the newest version it has, as it says."),
    ("up", "peer_upload_bytes_per_second", "As it says."),
    ("down", "peer_download_bytes_per_second", "As it says."),
    ("tokens_per_second", "peer_tokens_per_second", "As it says."),
    ("reachable", "peer_reachable", "1 if the monitor could dial it."),
)
_COUNTS = (
    ("tokens", "That were accepted, over the life of the swarm."),
    ("rollouts", "That it finished, and were accepted."),
    ("audits", "Its rollouts that passed an audit."),
    ("withheld", "Rollouts that it left undone, and another finished."),
)
_PEER_LABELS = ("id", "name", "role", "state", "engine", "device")


@dataclass(frozen=True)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def of_swarm(state: State) -> bytes:
    return generate_latest(_Collected(_swarm(state)))


def of_node(activity: Activity, more: Iterable[Metric] = ()) -> bytes:
    return generate_latest(_Collected([*_node(activity), *more, *PROCESS_COLLECTOR.collect()]))


def of_volunteers(members: Sequence[Member]) -> Iterator[Metric]:
    """A trainer's own record."""
    for name, text in _COUNTS:
        family = CounterMetricFamily(f"pulse_volunteer_{name}", text, labels=["id"])
        for member in members:
            family.add_metric([member.id], getattr(member, name))
        yield family
    yield _gauge("volunteer_info", "Its name.", ("id", "name"), [([m.id, m.name], 1) for m in members])
    yield _gauge("volunteer_banned", "1 if it is.", ("id",), [([m.id], bool(m.banned)) for m in members])
    yield _gauge("volunteer_approved", "1 if it is.", ("id",), [([m.id], m.approved) for m in members])
    seen = [([member.id], member.last_contact) for member in members]
    yield _gauge("volunteer_last_contact_seconds", "Unix time.", ("id",), seen)


def of_pace(lately: State, shares: Mapping[str, float]) -> Iterator[Metric]:
    """Where the latest rollouts have spent their time."""
    stages = [([stage], seconds) for stage, seconds in (lately["seconds"] or {}).items()]
    yield _gauge("rollout_seconds", "The mean of the latest rollouts, by stage.", ("stage",), stages)
    yield _gauge("rollouts_waiting", "At the trainer.", (), [((), lately["waiting"])])
    yield _gauge("rollouts_running", "That volunteers have.", (), [((), lately["running"])])
    advice = [([lately["remedy"] or "none"], 1)]
    yield _gauge("advice_info", "What would make rollouts faster.", ("remedy",), advice)
    by_id = [([peer], share) for peer, share in shares.items()]
    yield _gauge("volunteer_share_ratio", "Of the latest tokens.", ("id",), by_id)


def of_audit(
    thresholds: Mapping[str, float], margins: Mapping[float, float], total: float, doubted: int
) -> Iterator[Metric]:
    """`margins` has the count of tokens between each bound and the one before it."""
    yield _gauge(
        "audit_threshold_nats", "In force.", ("kind",), [([kind], nats) for kind, nats in thresholds.items()]
    )
    buckets = list(zip(map(floatToGoString, margins), accumulate(margins.values()), strict=True))
    text = "Of audited tokens, from volunteers that are not banned."
    yield HistogramMetricFamily("pulse_audit_margin_nats", text, buckets, total)
    yield CounterMetricFamily("pulse_audit_doubted", "Rollouts that failed, and were drawn again.", doubted)


def _swarm(state: State) -> Iterator[Metric]:
    for key, name, text in _SWARM:
        yield _gauge(name, text, (), [((), state[key])])
    yield _gauge("swarm_warnings", "How many warnings the monitor shows.", (), [((), len(state["warnings"]))])
    if state["lately"] and not state["stale"]:
        yield from of_pace(state["lately"], {v["id"]: v["share"] for v in state["volunteers"] if v["share"]})
    counts = Counter((peer["role"], peer["state"]) for peer in state["peers"])
    yield _gauge("swarm_peers", "Peers by role and state.", ("role", "state"), counts.items())
    for key, name, text in _PATCH:
        known = [version[key] for version in state["versions"] if version[key] is not None]
        yield _gauge(name, text, (), [((), value) for value in known[-1:]])
    present = [peer for peer in state["peers"] if peer["state"] != GONE]
    reaches = Counter((peer["reach"] or UNKNOWN,) for peer in present)
    yield _gauge("swarm_reach", "Peers by how others reach them, as they say.", ("reach",), reaches.items())
    labelled = [([peer[label] or "" for label in _PEER_LABELS], 1) for peer in present]
    yield _gauge("peer_info", "What a peer says that it is.", _PEER_LABELS, labelled)
    for key, name, text in _PEER:
        yield _gauge(name, text, ("id",), [([peer["id"]], peer[key]) for peer in present])


def _node(activity: Activity) -> Iterator[Metric]:
    now, traffic, work = activity.progress, activity.traffic, activity.work
    yield _gauge("node_state", "1 for its state.", ("state",), [([s], s == now.state) for s in STATES])
    for name, text, value in (
        ("node_version", "The last version that it held whole.", activity.version),
        ("node_head_version", "The newest version that it knows of.", activity.head),
        ("node_mirror_version", "The newest in its mirror; 0 while it cannot read that.", activity.mirrored),
        ("node_serving_version", "The version in its engine.", work.serving),
        ("node_neighbours", "Peers that it has a stream to.", activity.neighbours),
        ("node_remaining_bytes", "What is left of the transfer under way.", now.total - now.done),
    ):
        yield _gauge(name, text, (), [((), value)])
    for name, text, value in (
        ("node_sent_bytes", "On its streams.", traffic.stream_out),
        ("node_received_bytes", "On its streams.", traffic.stream_in),
        ("node_rollouts", "That its engine has finished; on a trainer, that it has accepted.", work.rollouts),
        ("node_tokens", "That its engine has drawn; on a trainer, that it has accepted.", work.tokens),
    ):
        yield CounterMetricFamily(f"pulse_{name}", text, value)
    yield _gauge(
        "node_accepted_tokens", "Over the life of the swarm, as the trainer says.", (), [((), work.accepted)]
    )


def _gauge(
    name: str, text: str, labels: tuple[str, ...], samples: Iterable[tuple[Iterable[str], float | None]]
) -> Metric:
    """What is unknown has no sample."""
    family = GaugeMetricFamily(f"pulse_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(list(values), float(value))
    return family
