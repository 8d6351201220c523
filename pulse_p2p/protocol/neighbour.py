"""All that the core knows of one neighbour. What it says it holds is only a claim."""

from dataclasses import dataclass, field

from pulse_p2p.limits import HISTORY
from pulse_p2p.protocol.downloads import Downloads
from pulse_p2p.protocol.uploads import Uploads


@dataclass
class Neighbour:
    id: str
    is_trainer: bool
    heard_at: float
    version: int = 0
    whole: bool = False
    missing: int = 0  # blocks of its version
    chunks: dict[int, int] = field(default_factory=dict)  # what it offers, by version
    offered: dict[int, int] = field(default_factory=dict)  # what it has been offered, by version
    head: int = 0  # the newest manifest that it is known to have
    uploads: Uploads = field(default_factory=Uploads)
    downloads: Downloads = field(default_factory=Downloads)

    def claims(self, version: int, chunks: int) -> None:
        self.chunks[version] = chunks
        if len(self.chunks) > 2 * HISTORY:
            del self.chunks[min(self.chunks)]
