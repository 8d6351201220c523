"""From tokens to text.

A text is what the tokenizer makes of all its tokens, but it is wanted while they still come, and later tokens
can change it. A character may be spread over several. And a tokenizer that falls back on bytes decodes each
run of them at once, so that one stray byte turns the whole run into U+FFFD. (tokenizers' DecodeStream raises
then, and a model that is being trained does draw such bytes.) So text is held back until it is settled.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from pulse_p2p.errors import Malformed
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.request import Token
from pulse_p2p.rollouts.text.language import Language

_CONTEXT_TOKENS = 4
_CHARACTER_BYTES = 4
_WINDOW_TOKENS = 32  # beyond this, settled text is forgotten, so that a token's cost does not grow
_LONGEST_RUN = 256  # tokens; beyond this, bytes count as settled for the same reason
_BROKEN = "\ufffd"


class Transcript:
    """One rollout's text as it grows. Text is released once no later token can change it."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        context: Sequence[int],
        stop: tuple[str, ...],
        stray_byte: int | None = None,
        *,
        keeps_stop: bool = False,
    ) -> None:
        """`context` is the prompt, or its end: some tokenizers drop the space that a text begins with."""
        self.stopped: str | None = None  # by this string
        self._keeps_stop = keeps_stop
        self._decode, self._stop, self._stray_byte = decode, stop, stray_byte
        self._held = ""  # settled text that may be the start of a stop string
        self._start_after(context)

    def add(self, *tokens: int, last: bool, may_stop: bool = True) -> str:
        self._tokens += tokens
        text, start = self._text()
        ahead = self._held + text[start:]
        # One that ends within the text that was held has been passed over already.
        places = {stop: ahead.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stop}
        if may_stop and (found := [stop for stop, place in places.items() if place >= 0]):
            self.stopped = stop = min(found, key=lambda stop: places[stop] + len(stop))
            return ahead[: places[stop] + self._keeps_stop * len(stop)]
        if last:
            return ahead
        end = max(self._settled_length(text), start)
        self._settled = text[:end]
        if len(self._tokens) > _WINDOW_TOKENS and end == len(text) and self._decode(self._tail(self._tokens)):
            self._start_after(self._tokens)
        return self._hold_back(self._held + text[start:end])

    def _hold_back(self, text: str) -> str:
        begun = [n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
        end = len(text) - max(begun, default=0)
        self._held = text[end:]
        return text[:end]

    def _start_after(self, tokens: Sequence[int]) -> None:
        self._tokens = self._tail(tokens)
        self._context, self._settled = len(self._tokens), self._decode(self._tokens)

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        """The last few, beginning with a whole character if they can."""
        tails = [list(tokens[-_CONTEXT_TOKENS - more :]) for more in range(_CHARACTER_BYTES)]
        return next((tail for tail in tails if not self._decode(tail).startswith(_BROKEN)), tails[0])

    def _text(self) -> tuple[str, int]:
        """With how much of it was settled before."""
        text = self._decode(self._tokens)
        if text.startswith(whole := self._settled.rstrip(_BROKEN)):
            return text, len(self._settled if text.startswith(self._settled) else whole)
        # The context ends in a run of bytes, which the new ones do not complete yet, or never will.
        return self._settled + self._decode(self._tokens[self._context :]), len(self._settled)

    def _settled_length(self, text: str) -> int:
        excess = len(self._tokens) - _LONGEST_RUN
        if excess <= 0 and self._stray_byte is not None:
            text = os.path.commonprefix([text, self._decode([*self._tokens, self._stray_byte])])  # noqa: RUF071
        if excess <= _CHARACTER_BYTES:
            text = text.rstrip(_BROKEN)  # the first bytes of a character
        return len(text)


class Narrator:
    """Follows one row, and is the judge of where and why it ends."""

    def __init__(
        self, language: Language, row: Row, decode: Callable[[list[int]], str] | None = None
    ) -> None:
        self.reason: str | None = None
        self.count, self._most = 0, row.drawn + row.sampling.max_tokens  # tokens
        self._language, self._sampling, start = language, row.sampling, len(row.prompt) - row.drawn
        context = row.prompt[:start] if row.sampling.continues else ()
        special = not row.sampling.skip_special_tokens
        if decode is None and row.sampling.stop and not special:
            decode = language.decoder(language.spelling.special, row.sampling.stop)
        self._keeps_stop = row.keeps_stop
        self._transcript = Transcript(
            decode or partial(language.decode, special=special),
            context,
            row.sampling.stop,
            language.stray_byte,
            keeps_stop=self._keeps_stop,
        )
        for token in row.prompt[start:]:  # a stop string may begin among these
            self.add(token)

    def add(self, *tokens: int) -> str:
        """What the text grows by."""
        self.count += len(tokens)
        ended, is_full = tokens[-1] in self._sampling.end_tokens, self.count >= self._most
        text = self._transcript.add(
            *(tokens[:-1] if ended and not self._keeps_stop else tokens),
            last=ended or is_full,
            may_stop=self.count > self._sampling.min_tokens,
        )
        self.reason = "stop" if ended or self._transcript.stopped else "length" if is_full else None
        return text

    def read(self, tokens: list[int]) -> str:
        """The text of a whole rollout. Raises unless it ends exactly where it should."""
        # A stop string can be in the text at one token and not at the next, so look as the volunteer did.
        steps = [[token] for token in tokens] if self._sampling.stop else [tokens]
        texts = [self.add(*step) for step in steps if self.reason is None]
        if len(texts) < len(steps) or self.reason is None:
            raise Malformed("a result does not end at its first stop string")
        return "".join(texts)

    def tell(self, choice: int, part: Part, versions: Iterable[int]) -> Iterator[Token]:
        """Each token for the HTTP API, up to where the row ends."""
        places = zip(part.drawn.tolist(), part.alternatives, versions, strict=False)
        for place, ((token, logprob), alternatives, version) in enumerate(places):
            if self.reason:
                return
            text = self.add(token)
            is_added = token in self._sampling.end_tokens and token not in self._language.end_tokens
            yield Token(
                choice,
                token,
                logprob,
                alternatives,
                text,
                self.reason,
                version,
                self._transcript.stopped or (token if is_added else None),
                None if place else part.prompt,
                b"" if place else part.experts,
            )
