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
from pulse_p2p.limits import MAX_KNOWN_PEERS, MAX_NAME
from pulse_p2p.net import clock
from pulse_p2p.net.dht_calls import Calls, Handler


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
        from hivemind.p2p import P2P, P2PDaemonError, P2PHandlerError, PeerID
        from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
        from hivemind.proto.dht_pb2 import FindRequest, FindResponse, PingRequest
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
        FindRequest=FindRequest,
        FindResponse=FindResponse,
        Multiaddr=Multiaddr,
        P2P=P2P,
        P2PHandlerError=P2PHandlerError,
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


async def call(p2p: Any, peer: str, name: str, request: bytes) -> bytes:
    api = load()
    try:
        return await p2p._client.control.call_unary_handler(api.PeerID.from_base58(peer), name, request)
    except (api.P2PHandlerError, *api.errors) as error:
        raise NetworkError("no answer") from error


def route_calls(p2p: Any, calls: Calls) -> None:
    """Has hivemind's own calls, and its answers, pass through `calls`. A lookup cannot wait for everyone."""
    client = p2p._client

    async def ask(peer: Any, name: str, request: bytes) -> bytes:
        return await calls.ask(peer.to_base58(), name, request, is_patient=name.endswith("rpc_ping"))

    async def add(name: str, handler: Any, balanced: bool = False) -> None:
        await client.control.add_unary_handler(
            name, lambda request, peer: calls.answer(lambda data: handler(data, peer), request)
        )

    client.call_unary_handler, client.add_unary_handler = ask, add


async def serve(p2p: Any, name: str, handler: Handler) -> None:
    await p2p._client.add_unary_handler(name, lambda request, _: handler(request))


def guard(protocol: Any) -> None:
    """Keeps a peer out of the routing table until this node has called it, and refuses dictionaries.

    A peer that only calls in may be behind a NAT, where keys would be lost, or a stranger. hivemind's
    `client_mode` would need each node to know whether it can be dialled. An empty dictionary passes any
    validator, and with a late expiry it would hide the real value.
    """
    called: dict[Any, None] = {}
    get_stub, update = protocol.get_stub, protocol.update_routing_table

    def calling(peer: Any) -> Any:
        called[peer] = called.pop(peer, None)
        if len(called) > MAX_KNOWN_PEERS:
            del called[next(iter(called))]
        return get_stub(peer)

    async def update_if_called(node_id: Any, peer_id: Any, responded: bool = True) -> None:
        if peer_id in called:
            await update(node_id, peer_id, responded)

    protocol.get_stub, protocol.update_routing_table = calling, update_if_called
    protocol._validate_dictionary = lambda key, values: False


async def time_at(node: Any, peer: Any) -> float | None:
    """hivemind's own ping keeps the answer to itself, or raises over it."""
    try:
        return (await node.protocol.get_stub(peer).rpc_ping(load().PingRequest())).dht_time
    except Exception:  # noqa: BLE001 - as hivemind does; what a failed call raises has no common class
        return None


class Routes:
    """A DHT node's routing, towards one key. A node's place is the hash of its peer id."""

    def __init__(self, node: Any, calls: Calls, key: bytes) -> None:
        self._node, self._calls, self._api = node, calls, load()
        self._place = self._api.DHTID.generate(key)

    def distance(self, peer: str) -> int:
        return self._place.xor_distance(self._api.DHTID.generate(peer))

    def known(self, count: int) -> list[str]:
        nearest = self._node.protocol.routing_table.get_nearest_neighbors(self._place, count)
        return [peer.to_base58() for _, peer in nearest]

    def admit(self, peer: str) -> None:
        """It has answered, so it is off the blacklist and in the routing table."""
        protocol, place = self._node.protocol, self._api.DHTID.generate(peer)
        self._node.blacklist.register_success(peer_id := self._api.PeerID.from_base58(peer))
        if place not in protocol.routing_table:
            protocol.get_stub(peer_id)  # for `guard`
            self._calls.spawn(protocol.update_routing_table(place, peer_id))

    async def told_by(self, peer: str) -> list[str]:
        """The nodes nearest to the key that this one knows."""
        protocol = self._node.protocol
        request = self._api.FindRequest(keys=[self._place.to_bytes()], peer=protocol.node_info)
        reply = await self._calls.ask(peer, "DHTProtocol.rpc_find", request.SerializeToString())
        try:
            (result,) = self._api.FindResponse.FromString(reply).results
        except Exception as error:
            raise NetworkError("its answer cannot be read") from error
        named = result.nearest_peer_ids[: protocol.bucket_size]
        return [self._api.PeerID(each).to_base58() for each in named if len(each) <= MAX_NAME]
