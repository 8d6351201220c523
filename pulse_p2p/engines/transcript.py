"""From tokens to text."""

from collections.abc import Callable, Iterator

from pulse_p2p.engines.language import Language
from pulse_p2p.engines.requests import Token
from pulse_p2p.errors import Malformed
from pulse_p2p.records.work import Part, Row

_CONTEXT_TOKENS = 4
_WINDOW_TOKENS = 32  # beyond this, settled text is forgotten, so that a token's cost does not grow


class Transcript:
    """One rollout's text as it grows. Text is released once no later token can change it."""

    def __init__(self, decode: Callable[[list[int]], str], context: list[int], stop: tuple[str, ...]) -> None:
        """`context` is the end of the prompt: some tokenizers drop the space that a text begins with."""
        self.stopped = False
        self._decode, self._stop = decode, stop
        self._tokens = list(context)
        self._released = len(decode(self._tokens))

    def add(self, *tokens: int, last: bool) -> str:
        self._tokens += tokens
        text = self._decode(self._tokens)
        stops = [place for stop in self._stop if (place := text.find(stop, self._released)) >= 0]
        self.stopped = bool(stops)
        end = min(stops) if stops else len(text) if last else self._settled(text)
        new, self._released = text[self._released : end], max(end, self._released)
        is_long = len(self._tokens) > _WINDOW_TOKENS and self._released == len(text)
        if is_long and (context := self._decode(self._tokens[-_CONTEXT_TOKENS:])):
            self._tokens, self._released = self._tokens[-_CONTEXT_TOKENS:], len(context)
        return new

    def _settled(self, text: str) -> int:
        text = text.rstrip("\ufffd")  # the first bytes of a character
        begun = [n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return len(text) - max(begun, default=0)


class Narrator:
    """Follows one row, and is the judge of where and why it ends."""

    def __init__(self, language: Language, row: Row) -> None:
        self.reason: str | None = None
        self._language, self._sampling, self._count = language, row.sampling, 0
        context = list(row.prompt[-_CONTEXT_TOKENS:]) if row.sampling.continues else []
        self._transcript = Transcript(language.decode, context, row.sampling.stop)

    def add(self, *tokens: int) -> str:
        """What the text grows by."""
        self._count += len(tokens)
        ended, is_full = tokens[-1] in self._sampling.end_tokens, self._count >= self._sampling.max_tokens
        text = self._transcript.add(*(tokens[:-1] if ended else tokens), last=ended or is_full)
        self.reason = "stop" if ended or self._transcript.stopped else "length" if is_full else None
        return text

    def read(self, tokens: list[int]) -> str:
        """The text of a whole rollout. Raises unless it ends exactly where it should."""
        text = self.add(*tokens[:-1]) if len(tokens) > 1 else ""
        if self.reason is None:
            text += self.add(tokens[-1])
            if self.reason:
                return text
        raise Malformed("a result does not end at its first stop string")

    def tell(self, choice: int, part: Part) -> Iterator[Token]:
        """Each token for the HTTP API, up to where the row ends."""
        for place, token in enumerate(part.tokens):
            if self.reason:
                return
            text = self.add(token)
            others = part.alternatives[place] if part.alternatives else []
            alternatives = [(self._piece(other), logprob) for other, logprob in others]
            yield Token(
                choice, token, self._piece(token), part.logprobs[place], alternatives, text, self.reason
            )

    def _piece(self, token: int) -> str:
        return self._language.decode([token], special=True)
