"""What `Publisher.generate` returns, and what a trainer knows of a volunteer."""

import base64
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pulse_p2p.records.work import Bias, Mixture, Row, Sampling
from pulse_p2p.rollouts.receipts import Receipt


@dataclass(frozen=True)
class Rollout:
    text: str  # decoded by the trainer, without the end token or the stop string
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token, if one was drawn
    logprobs: list[float]  # one for each of `token_ids`
    finish_reason: str  # "stop" or "length"
    version: int  # of the weights that drew it; with `span_versions`, the oldest of them
    step: int | None  # the trainer's step at that version
    line: int  # goes up each time that training goes back to an earlier step
    superseded: bool  # training has gone back since that version
    volunteer: str  # the peer id of the one that finished it
    audited: bool  # the trainer has replayed all of its tokens, and recomputed `logprobs`
    token_versions: list[int] = field(default_factory=list)  # one for each of `token_ids`
    id: int = field(default=0, compare=False)  # by which a `banned` event names it
    seed: int = 0
    # What a replay needs, in types that JSON has.
    sampling: dict[str, Any] = field(default_factory=dict, repr=False)
    stretches: list[dict[str, Any]] = field(default_factory=list, repr=False)
    signatures: list[dict[str, Any]] = field(default_factory=list, repr=False)
    packed_experts: str = field(default="", repr=False)  # `routed_experts` in base64
    seconds: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # in each stage

    @property
    def routed_experts(self) -> np.ndarray | None:
        """If they were asked for: (positions, layers, top-k), for the prompt and all tokens but the last."""
        if not (shape := self.sampling.get("routed_experts")):
            return None
        return Mixture(**shape).array(bytearray(base64.b64decode(self.packed_experts)))

    @property
    def policy_version(self) -> int:
        """`version`, by its name in the HTTP API."""
        return self.version

    def row(self) -> Row:
        """As volunteers were given it."""
        given: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in self.sampling.items()}
        given["logit_bias"] = tuple(Bias(**bias) for bias in given["logit_bias"])
        given["cache_salt"] = bytes.fromhex(given["cache_salt"])
        if shape := given.get("routed_experts"):
            given["routed_experts"] = Mixture(**shape)
        return Row(tuple(self.prompt_ids), self.seed, Sampling(**given))

    def tokens_by_volunteer(self) -> dict[str, int]:
        counts = Counter[str]()
        for signed, stop in self._stints():
            counts[signed["volunteer"]] += stop - signed["start"]
        return dict(counts)

    def check_signatures(self) -> list[bool]:
        """For each of `signatures`, whether that volunteer has signed exactly its part of this rollout."""
        if not self.signatures or self.signatures[0]["start"]:  # some tokens would go unchecked
            return [False] * max(len(self.signatures), 1)
        found, row, experts = [], self.row(), base64.b64decode(self.packed_experts)
        width = mixture.position_bytes if (mixture := row.sampling.routed_experts) else 0

        def bytes_before(token: int) -> int | None:
            return token and (len(row.prompt) + token - 1) * width if token < len(self.token_ids) else None

        for signed, stop in self._stints():
            receipt, own = Receipt(row.after(self.token_ids[: signed["start"]])), slice(signed["start"], stop)
            receipt.add_experts(experts[bytes_before(own.start) : bytes_before(stop)])
            receipt.add(self.token_ids[own], self.logprobs[own], self.token_versions[own])
            signature = bytes.fromhex(signed["signature"] or "")  # a saved rollout may have None
            found.append(receipt.is_signed(signed["volunteer"], signature))
        return found

    def _stints(self) -> list[tuple[dict[str, Any], int]]:
        stops = [*(signed["start"] for signed in self.signatures[1:]), len(self.token_ids)]
        return list(zip(self.signatures, stops, strict=False))


@dataclass(frozen=True)
class VolunteerInfo:
    id: str
    name: str
    connected: bool
    version: int
    tokens_per_second: float | None  # as the trainer measures it; None before its first batch
    rollouts: int  # since this publisher started
    set_aside: str | None  # why it is banned
    tokens: int = 0  # that were accepted, over the life of the swarm
    approved: bool = False
    waits: str | None = None  # why it gets no work, although it is not banned
    replays: bool = False  # whether its tokens can be replayed
