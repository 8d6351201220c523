"""Wires up the trainer's side of rollouts: the gateway, the roster and the audit."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch

from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.nodes.events import OnEvent, event
from pulse_p2p.nodes.node import Node
from pulse_p2p.nodes.trainer.bookkeeper import Bookkeeper
from pulse_p2p.nodes.trainer.tally import Tally
from pulse_p2p.records.account import Member
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.trainer.audit.auditor import Audit, Auditor
from pulse_p2p.rollouts.trainer.gateway import Gateway
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.past_versions import PastVersions
from pulse_p2p.rollouts.trainer.returns import Returns
from pulse_p2p.store.roster import Roster
from pulse_p2p.store.this_run import Protections
from pulse_p2p.weights.history import History

log = logging.getLogger(__name__)


def audit_device(given: object) -> torch.device:
    from pulse_p2p.engines.cards import choose_device

    return choose_device(str(given), "--audit-device")


class RolloutService:
    def __init__(
        self,
        node: Node,
        ledger: Ledger,
        last: Callable[[], VersionInfo | None],
        signer: tuple[Credentials, SigningKey],
        roster: Roster,
        rules: Protections,
        history: History | None,
        books: Bookkeeper,
        on_event: OnEvent,
    ) -> None:
        """Without a history there is no audit."""
        self.members = members = Members(
            roster, needs_approval=rules.approve, needs_replay=rules.require_replay, is_audited=bool(history)
        )
        device = audit_device(rules.audit_device) if history and rules.audit_device else None
        dtype = TORCH_DTYPES[rules.audit_dtype] if rules.audit_dtype else None
        audit = Audit(rules.audit or None, rules.audit_tolerance, rules.audit_margin, device, dtype)
        self.auditor = Auditor(audit, history, members) if history else None
        self._returns = Returns(members, self.auditor, node.telemetry.work, PastVersions(last), books.count)
        self._books, self._on_event = books, on_event
        self.gateway = Gateway(node, ledger, last, *signer, members, self._returns)
        members.on_change, members.on_ban = self.gateway.dispatcher.review, self._announce
        self.gateway.dispatcher.turnout.on_change = lambda counts: on_event(event("turned_away", **counts))
        books.queue = lambda: self.gateway.dispatcher.queue
        node.telemetry.account = Tally(members, node.telemetry.work, books.lately).close_period
        node.attach(self.gateway.dispatcher)

    def metrics(self) -> Iterator[Any]:
        from pulse_p2p.monitoring import metrics

        yield from metrics.of_volunteers(self.members.all())
        yield from metrics.of_pace(lately := self._books.lately(), lately["shares"])
        if self.auditor:
            verdicts = self.auditor.verdicts
            yield from metrics.of_audit(asdict(verdicts.thresholds), *verdicts.histogram(), verdicts.doubted)

    def close(self) -> None:
        """After the node has closed."""
        if self.auditor:
            self.auditor.close()
        self.gateway.close()

    def _announce(self, member: Member) -> None:
        log.warning("Set aside volunteer %s (%s): %s.", member.name, member.id, member.banned)
        rollouts = self._returns.drawn_by(member.id)
        self._on_event(
            event("banned", volunteer=member.id, name=member.name, reason=member.banned, rollouts=rollouts)
        )
