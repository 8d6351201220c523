"""One host's part in a rival scheme. It takes a JSON command a line, and answers with when it was done."""

import json
import sys
import time
from typing import Any

import libtorrent

_TORRENT_PORT = 6881


class Peer:
    def __init__(self, address: str, *, utp: bool) -> None:
        self._address = address
        self._session = libtorrent.session(
            {
                "listen_interfaces": f"{address}:{_TORRENT_PORT}",
                "enable_dht": False,
                "enable_lsd": False,
                "enable_upnp": False,
                "enable_natpmp": False,
                # Over TCP, like the others, unless holes have to be punched.
                "enable_outgoing_utp": utp,
                "enable_incoming_utp": utp,
                "torrent_connect_boost": 100,
                "connection_speed": 500,
                "tick_interval": 100,
            }
        )
        self._torrent: Any = None

    def add(self, torrent: str, folder: str, seeding: bool) -> None:
        if self._torrent:
            self._session.remove_torrent(self._torrent)
        parameters = libtorrent.load_torrent_file(torrent)
        parameters.save_path = folder
        parameters.flags &= ~(libtorrent.torrent_flags.auto_managed | libtorrent.torrent_flags.paused)
        parameters.flags |= libtorrent.torrent_flags.seed_mode if seeding else 0
        self._torrent = self._session.add_torrent(parameters)
        while self._torrent.status().state not in (
            libtorrent.torrent_status.downloading,
            libtorrent.torrent_status.seeding,
        ):
            time.sleep(0.005)

    def connect(self, addresses: list[str]) -> None:
        for address in addresses:
            self._torrent.connect_peer((address, _TORRENT_PORT))

    def finish(self) -> None:
        while not self._torrent.status().is_seeding:
            time.sleep(0.02)


if __name__ == "__main__":
    peer = Peer(sys.argv[1], utp="utp" in sys.argv[2:])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        getattr(peer, name)(*arguments)
        print(time.time(), flush=True)
