"""From logits to tokens, and from tokens to text."""

from collections.abc import Callable

import torch

from pulse_p2p.engines.base import Request


def sample(
    logits: torch.Tensor, request: Request, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and the fp32 log-probabilities of the whole vocabulary."""
    logits = logits.float()
    if request.temperature == 0:
        return logits.argmax(-1), logits.log_softmax(-1)
    scaled = logits / max(request.temperature, 1e-6)  # any lower and it could overflow
    weights = scaled.softmax(-1)
    if request.top_k > 0 or request.top_p < 1:
        ranked, order = weights.sort(dim=-1, descending=True, stable=True)
        if request.top_k > 0:
            ranked[:, request.top_k :] = 0
        ranked[ranked.cumsum(-1) - ranked >= request.top_p * ranked.sum(-1, keepdim=True)] = 0
        weights = torch.zeros_like(weights).scatter_(-1, order, ranked)
    tokens = torch.multinomial(weights, 1, generator=generator)[:, 0]
    return tokens, (scaled if request.scale_logprobs else logits).log_softmax(-1)


class Transcript:
    """One choice's text as it grows. Text is released once no later token can change it."""

    def __init__(self, decode: Callable[[list[int]], str], context: list[int], stop: tuple[str, ...]) -> None:
        """`context` is the end of the prompt: some tokenizers drop the space that a text begins with."""
        self.stopped = False
        self._decode, self._stop = decode, stop
        self._tokens = list(context)
        self._released = len(decode(self._tokens))

    def add(self, token: int | None, *, last: bool) -> str:
        if token is not None:
            self._tokens.append(token)
        text = self._decode(self._tokens)
        stops = [place for stop in self._stop if (place := text.find(stop, self._released)) >= 0]
        self.stopped = bool(stops)
        end = min(stops) if stops else len(text) if last else self._settled(text)
        new, self._released = text[self._released : end], max(end, self._released)
        return new

    def _settled(self, text: str) -> int:
        text = text.rstrip("\ufffd")  # the first bytes of a character
        begun = [n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return len(text) - max(begun, default=0)
