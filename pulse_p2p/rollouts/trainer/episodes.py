"""Remembers which volunteer drew an episode's last turn, since its engine may still have that cached.

Requests do not have to say that they belong together. A prompt that begins with an earlier rollout is its
next turn. So is a chat that adds a reply to earlier messages, which matters where a template rewrites
earlier turns. All of this is only a hint, so the hashes need not resist anyone.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from pulse_p2p.limits import EPISODES
from pulse_p2p.rollouts.request import Chat, Prompt


class Episodes:
    """For any thread. `name` is the client's own for the episode."""

    def __init__(self) -> None:
        self._peers: OrderedDict[Hashable, str] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, name: str | None, prompt: Prompt, tokens: Sequence[int], peer: str) -> None:
        """`tokens` are the prompt's and the rollout's. A client may write its own last one."""
        keys = [name and hash(name), _prefixes(tokens[:-1])[-1]]
        keys += [hash(repr(prompt.messages))] if isinstance(prompt, Chat) else []
        with self._lock:
            for key in filter(None, keys):
                self._peers.pop(key, None)
                self._peers[key] = peer
            while len(self._peers) > EPISODES:
                self._peers.popitem(last=False)

    def recall(self, name: str | None, prompt: Prompt, tokens: Sequence[int]) -> str | None:
        keys = [name and hash(name), *reversed(_prefixes(tokens)[:-1])]
        if isinstance(prompt, Chat):
            replies = [n for n, message in enumerate(prompt.messages) if message["role"] == "assistant"]
            keys += [hash(repr(prompt.messages[:n])) for n in replies[-1:]]
        return next(filter(None, map(self._peers.get, keys)), None)


def _prefixes(tokens: Sequence[int]) -> list[int]:
    """A hash of each."""
    factors = np.random.default_rng(0).integers(1 << 63, size=len(tokens), dtype=np.uint64)
    return ((np.array(tokens, np.uint64) + np.uint64(1)) * factors).cumsum().tolist()
