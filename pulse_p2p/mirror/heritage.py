"""Which of a mirror's versions a trainer with a new key may keep.

The old key may have been stolen, so its signature proves nothing. Only the ancestors of the manifest that the
owner's grant names are sound, and each manifest names its parent by hash.
"""

import asyncio
from contextlib import suppress

from pulse_p2p.errors import HomeError, PeerError
from pulse_p2p.mirror.bucket import Absent
from pulse_p2p.mirror.reader import Reader
from pulse_p2p.records.manifest import Announcement, Grant
from pulse_p2p.records.mirror import Chain, Head
from pulse_p2p.store.stored import Stored

_AT_ONCE = 16  # manifests


async def sound_chains(reader: Reader, head: Head, grant: Grant, stored: Stored) -> tuple[Chain, ...]:
    """The latest ones, as far back as every version in them is an ancestor."""
    sound, wanted = list[Chain](), await asyncio.to_thread(_ancestor, head.last, grant, stored)
    with suppress(Absent, PeerError):
        if Announcement.verify(head.announcement, grant.swarm).id != wanted:
            return ()
        for chain in reversed(head.chains):
            versions = chain.versions[::-1]
            for start in range(0, len(versions), _AT_ONCE):
                batch = versions[start : start + _AT_ONCE]
                for raw in await asyncio.gather(*(reader.manifest(chain, version) for version in batch)):
                    if (announcement := Announcement.verify(raw, grant.swarm)).id != wanted:
                        return tuple(sound)
                    wanted = announcement.manifest.parent
            sound.insert(0, chain)
    return tuple(sound)


def _ancestor(version: int, grant: Grant, stored: Stored) -> bytes | None:
    """The id of the sound manifest with that number. The home knows it, if the mirror was behind."""
    if version >= grant.last_version:
        return grant.last_id if version == grant.last_version else None
    with suppress(HomeError, OSError), stored.open(version + 1) as child:
        return child.manifest.parent
    return None
