"""Real nodes behind real NATs. `scripts/stress.sh routers` has the cases that take minutes."""

import os

import pytest
from benchmark.lab import behind_router, run

from pulse_p2p.swarm.sim.network import CONE
from tests.support.namespaces import four_hosts
from tests.support.nodes import LONG

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root")]


def test_two_volunteers_behind_routers_pass_a_patch_to_each_other():
    with four_hosts() as case:
        trainer, hosts = case.hosts[0], [behind_router(router, CONE) for router in case.hosts[1:3]]
        peers = case.joined(case.start_trainer(trainer), hosts)
        case.meshed(hosts, 2, 2, within=LONG)
        assert len(run(f"ip netns exec {trainer.namespace} ss -Htn state established").splitlines()) >= 2

        cut = f"type filter hook input priority 0; ip saddr {hosts[1].router.address} drop;"
        trainer.nft(f"table ip cut {{ chain input {{ {cut} }}; }}")
        case.reach(peers)
        synced = peers[1].wait("synced", 2)
        assert synced["bytes_from_trainer"] == 0 < synced["bytes_from_peers"]
