"""The protocol's settings. The times are guesses; docs/performance.md has what the defaults achieve."""

from dataclasses import dataclass

from pulse_p2p.errors import InputError


@dataclass(frozen=True)
class Tuning:
    push: bool = True  # send manifests to neighbours; without it they learn of versions from the DHT
    discover: bool = True  # find neighbours on the DHT and be found there; without it, only entry points
    neighbours: int = 8  # dial until there are this many
    most_neighbours: int = 24  # accept up to this many
    patience: float = 5.0  # seconds without progress on a patch before blocks are fetched instead
    stall: float = 30.0  # seconds that a neighbour may stay silent, or sit on a request
    dht_poll: float = 10.0  # seconds between looks at the DHT
    patch_cache: int | None = None  # bytes of patches kept for others; by default a quarter of the model
    hearing: float = 4.0  # seconds that a restarted trainer waits to hear of versions that it has forgotten

    def __post_init__(self) -> None:
        if min(self.neighbours, self.most_neighbours, self.patience, self.stall, self.dht_poll) <= 0:
            raise InputError("neighbours, most_neighbours, patience, stall and dht_poll must all be above 0.")
