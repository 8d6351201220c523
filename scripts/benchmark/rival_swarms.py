"""The same bytes over the same links by libtorrent."""

import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import libtorrent

from benchmark.lab import Host

_ROUNDS = 3
_MEETING_SECONDS = 2.0

_Peer = subprocess.Popen[str]


def torrent(hosts: Sequence[Host], counted: int, size: int, folder: Path) -> tuple[float, float]:
    """The median seconds, and the seed's upload in patches.

    The first host is the trainer, and the time is that of the last of the `counted` hosts after it.
    """
    options = ["utp"] if any(host.router for host in hosts) else []
    peers = [host.python("rival_peer", host.address, *options) for host in hosts]
    rounds = [_torrent(hosts, peers, counted, size, folder / f"torrent{n}") for n in range(_ROUNDS)]
    for peer in peers:
        peer.kill()
    return statistics.median(r[0] for r in rounds), statistics.median(r[1] for r in rounds)


def _torrent(
    hosts: Sequence[Host], peers: list[_Peer], counted: int, size: int, folder: Path
) -> tuple[float, float]:
    """The downloaders meet before the clock starts, as pulse's neighbours have.

    Hosts behind routers dial each other at once, which punches the holes that an introduction would.
    """
    (folder / "seed").mkdir(parents=True)
    (folder / "seed" / "patch").write_bytes(os.urandom(size))
    files = libtorrent.file_storage()
    files.add_file("patch", size)
    piece = max(1 << round(math.log2(size / 128)), 1 << 14)  # about as many as pulse has chunks
    torrent = libtorrent.create_torrent(files, piece, libtorrent.create_torrent.v1_only)
    libtorrent.set_piece_hashes(torrent, str(folder / "seed"))
    (path := folder / "patch.torrent").write_bytes(libtorrent.bencode(torrent.generate()))

    for number, peer in enumerate(peers):
        _ask([peer], "add", str(path), str(folder / (str(number) if number else "seed")), not number)
    for host, peer in zip(hosts[1:], peers[1:], strict=True):
        _ask([peer], "connect", _public_addresses([other for other in hosts[1:] if other != host]))
    time.sleep(_MEETING_SECONDS)
    sent, start = hosts[0].sent(), time.time()
    if hosts[0].router:
        _ask(peers[:1], "connect", _public_addresses(hosts[1:]))
    _ask(peers[1:], "connect", _public_addresses(hosts[:1]))
    seconds = _ask(peers[1 : 1 + counted], "finish") - start
    return seconds, (hosts[0].sent() - sent) / size


def _public_addresses(hosts: Sequence[Host]) -> list[str]:
    return [(host.router or host).address for host in hosts if host.link.dialable or host.router]


def _ask(peers: Sequence[_Peer], *command: object) -> float:
    """When the last of them was done."""
    for peer in peers:
        print(json.dumps(command), file=peer.stdin, flush=True)
    return max(float(peer.stdout.readline()) for peer in peers if peer.stdout)
