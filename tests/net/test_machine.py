"""What a node tells of its machine, and leaves on it."""

import shutil
import socket
from types import SimpleNamespace

import pytest

from pulse_p2p.net import interfaces
from pulse_p2p.net.sockets_folder import sockets_folder
from pulse_p2p.records.address import Endpoint

ADDRESSES = {
    "lo": "127.0.0.1",
    "eth0": "192.168.1.5",
    "ib0": "10.1.0.5",
    "docker0": "172.17.0.1",
    "tailscale0": "100.64.0.9",
    "office": "10.8.0.2",
}


@pytest.mark.parametrize(
    ("listen", "ways_out", "told"),
    [
        ("0.0.0.0", {"eth0"}, ["eth0", "lo"]),
        ("0.0.0.0", {"eth0", "office"}, ["eth0", "lo"]),
        ("0.0.0.0", set(), ["ib0", "eth0", "lo"]),
        ("100.64.0.9", {"eth0"}, ["tailscale0"]),
    ],
)
def test_peers_are_told_only_of_the_network_that_leads_out(monkeypatch, listen, ways_out, told):
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET, address=host, netmask=None, ptp=name == "office")]
        for name, host in ADDRESSES.items()
    }
    monkeypatch.setattr("psutil.net_if_addrs", lambda: listed)
    monkeypatch.setattr(interfaces, "_ways_out", lambda: ways_out)
    assert interfaces.advertised(Endpoint(listen, 7)) == [Endpoint(ADDRESSES[name], 7) for name in told]


def test_the_sockets_of_a_killed_node_go_and_those_of_a_running_one_stay(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_p2p.net.sockets_folder._SHARED", tmp_path)
    with sockets_folder(None) as running:
        shutil.copytree(running, tmp_path / "p2pd-killed")
        with sockets_folder(None) as another:
            assert set(tmp_path.iterdir()) == {running, another}
    assert not any(tmp_path.iterdir())
