"""The one place that imports hivemind or touches its private names. Written against release 1.1.12."""

import asyncio
import functools
import logging
import multiprocessing
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.net import clock


@functools.cache
def load() -> SimpleNamespace:
    """Imports hivemind, which takes seconds, and undoes what that does to the process's settings."""
    import torch.multiprocessing

    start_method = multiprocessing.get_start_method(allow_none=True)
    sharing = torch.multiprocessing.get_sharing_strategy()
    try:
        import hivemind
        from hivemind.dht.node import DHTNode
        from hivemind.dht.routing import DHTID
        from hivemind.dht.validation import RecordValidatorBase
        from hivemind.p2p import P2P, P2PDaemonError, PeerID
        from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
        from hivemind.proto.dht_pb2 import PingRequest
        from hivemind.utils.multiaddr import Multiaddr
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        torch.multiprocessing.set_sharing_strategy(sharing)
    for module in ("utils.timed_storage", "dht.routing", "dht.protocol", "dht.node"):
        vars(sys.modules[f"hivemind.{module}"])["get_dht_time"] = clock.now
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)  # it logs peers' text unescaped
    return SimpleNamespace(
        daemon=Path(hivemind.__file__).parent / "hivemind_cli" / "p2pd",
        DHTID=DHTID,
        DHTNode=DHTNode,
        Multiaddr=Multiaddr,
        P2P=P2P,
        PeerID=PeerID,
        PingRequest=PingRequest,
        RecordValidatorBase=RecordValidatorBase,
        errors=(ControlFailure, P2PDaemonError, OSError, EOFError, ValueError),
    )


class PendingCalls(dict[Any, asyncio.Future[Any]]):
    """Hides cancelled calls. hivemind's reader dies on setting their result, and all later calls hang."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


async def attach(socket: Path) -> Any:
    """A `P2P` for the daemon that listens on this control socket."""
    api = load()
    # Its own socket would otherwise lie in /tmp.
    local = type("P2P", (api.P2P,), {"_UNIX_SOCKET_PREFIX": f"/unix{socket.parent}/"})
    p2p = await cast(Any, local).replicate(api.Multiaddr(f"/unix{socket}"))
    p2p._client.control._pending_calls = PendingCalls()
    return p2p


async def connect(p2p: Any, peer: str, multiaddrs: Iterable[str]) -> None:
    api = load()
    try:
        await p2p._client.connect(api.PeerID.from_base58(peer), [api.Multiaddr(each) for each in multiaddrs])
    except api.errors as error:
        raise NetworkError("no answer") from error


async def disconnect(p2p: Any, peer: str) -> None:
    api = load()
    with suppress(*api.errors):
        await p2p._client.disconnect(api.PeerID.from_base58(peer))


async def answers(p2p: Any, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await p2p._client.identify()
    except load().errors:  # a timeout is one of them
        return False
    return True


async def open_stream(
    p2p: Any, peer: str, protocol: str
) -> tuple[Any, asyncio.StreamReader, asyncio.StreamWriter]:
    """The same three that a handler of streams is called with."""
    api = load()
    try:
        return await p2p.call_binary_stream_handler(api.PeerID.from_base58(peer), protocol)
    except api.errors as error:
        raise NetworkError("it takes no such stream") from error


def guard(protocol: Any) -> None:
    """Keeps a peer out of the routing table until this node has called it, and refuses empty dictionaries.

    A peer that only calls in may be behind a NAT, where keys would be lost, or a stranger. hivemind's
    `client_mode` would need each node to know whether it can be dialled. An empty dictionary passes any
    validator, and with a late expiry it would hide the real value.
    """
    called: dict[Any, None] = {}
    get_stub, update, validate = (
        protocol.get_stub,
        protocol.update_routing_table,
        protocol._validate_dictionary,
    )

    def calling(peer: Any) -> Any:
        called[peer] = called.pop(peer, None)
        if len(called) > MAX_KNOWN_PEERS:
            del called[next(iter(called))]
        return get_stub(peer)

    async def update_if_called(node_id: Any, peer_id: Any, responded: bool = True) -> None:
        if peer_id in called:
            await update(node_id, peer_id, responded)

    protocol.get_stub, protocol.update_routing_table = calling, update_if_called
    protocol._validate_dictionary = lambda key, values: len(values.data) > 0 and validate(key, values)


async def time_at(node: Any, peer: Any) -> float | None:
    """hivemind's own ping keeps the answer to itself, or raises over it."""
    try:
        request = load().PingRequest()
        return (
            await node.protocol.get_stub(peer).rpc_ping(request, timeout=node.protocol.wait_timeout)
        ).dht_time
    except Exception:  # noqa: BLE001 - as hivemind does; what a failed call raises has no common class
        return None


async def find_keepers(node: Any, key: bytes) -> dict[Any, Any]:
    """The DHT nodes nearest to a key. The search is for the id next to it, so that no value comes back."""
    beside = load().DHTID(load().DHTID.generate(key) ^ 1)
    found = await node.find_nearest_nodes([beside], node.num_replicas, beam_size=2 * node.num_replicas)
    return dict(found[beside])


async def store_on(
    node: Any, keepers: dict[Any, Any], key: bytes, subkey: str, value: bytes, expiry: float
) -> bool:
    """On those nodes, or nearer ones that have turned up since. Returns whether all of them answered."""
    key_id, protocol = load().DHTID.generate(key), node.protocol
    known = dict(
        protocol.routing_table.get_nearest_neighbors(key_id, node.num_replicas, exclude=node.node_id)
    )
    known = keepers | {other: peer for other, peer in known.items() if peer not in node.blacklist}
    nearest = sorted({*known, node.node_id}, key=key_id.xor_distance)[: node.num_replicas]
    packed = protocol.serializer.dumps(value)
    if node.node_id in nearest:
        protocol.storage.store(key_id, packed, expiry, subkey=subkey)
    calls = (
        protocol.call_store(known[other], [key_id], [packed], expiry, [subkey])
        for other in nearest
        if other != node.node_id
    )
    return None not in await asyncio.gather(*calls)
