"""Which chunks a node tells its neighbours about.

A follower offers all that it has. The trainer's uplink is the scarce one, so it offers each neighbour only a
few chunks at a time, the least offered first. Every chunk then leaves it once before any leaves it twice, and
since a neighbour always has an offer open, its link never idles.
"""

from collections.abc import Iterator

from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.library import Library
from pulse_p2p.protocol.messages import Have
from pulse_p2p.protocol.neighbour import Neighbour

_OPEN_OFFERS = 12  # a guess, shared among the trainer's neighbours; each gets at least two


class Offers:
    def __init__(self, library: Library, rationed: bool) -> None:
        self._library = library
        self._rationed = rationed
        self._by_count: dict[int, list[int]] = {}  # for each version, the chunks offered 0, 1, 2... times

    def news(self, neighbour: Neighbour, neighbours: int) -> Iterator[Have]:
        patches = self._library.patches
        # The trainer hears of every chunk, since that is what frees its next offer.
        behind = 0 if neighbour.is_trainer else neighbour.version
        room = max(_OPEN_OFFERS // neighbours, 2)
        if not neighbour.version:
            return  # it has no weights to patch
        for version in sorted(version for version in patches if version > behind):
            offered = neighbour.offered.get(version, 0)
            if self._rationed:
                lacking = patches[version].have & ~neighbour.chunks.get(version, 0)
                room -= (offered & lacking).bit_count()
                offer = offered
                while room > 0 and lacking & ~offer:
                    offer |= self._least_offered(version, lacking & ~offer)
                    room -= 1
            else:
                offer = patches[version].have
            if offer != offered:
                neighbour.offered[version] = offer
                yield Have(version, bitset.to_bytes(offer))

    def prune(self, neighbours: list[Neighbour]) -> None:
        kept = self._library.patches
        self._by_count = {version: levels for version, levels in self._by_count.items() if version in kept}
        for neighbour in neighbours:
            neighbour.offered = {
                version: offer for version, offer in neighbour.offered.items() if version in kept
            }

    def _least_offered(self, version: int, candidates: int) -> int:
        levels = self._by_count.setdefault(version, [self._library.patches[version].have])
        count = next(count for count, chunks in enumerate(levels) if chunks & candidates)
        chunk = 1 << bitset.lowest(levels[count] & candidates)
        if count + 1 == len(levels):
            levels.append(0)
        levels[count] &= ~chunk
        levels[count + 1] |= chunk
        return chunk
