"""A mesh that meets a peer of another protocol, in memory."""

import asyncio
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest

from pulse_p2p.limits import MAX_HANDSHAKES
from pulse_p2p.net.mesh import Mesh
from pulse_p2p.net.stream import Stream, framed
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records import wire
from pulse_p2p.records.address import Contact, Endpoint, peer_id_of
from pulse_p2p.records.keys import Membership, SigningKey
from pulse_p2p.records.peers import PeerRecord
from pulse_p2p.swarm.mesh.book import AddressBook

MEMBERS = Membership(bytes(32), bytes(16))
OWN, OTHER = (
    Contact(peer_id_of(SigningKey(n * 32).public), (Endpoint("127.0.0.1", 1),)) for n in (b"a", b"b")
)


def meet(protocol, *, dials, membership=MEMBERS):
    """A mesh is greeted by a peer, which then hangs up. Returns the protocols that it has told that peer."""

    async def run():
        reader, transport = asyncio.StreamReader(), mock.Mock(is_closing=bool, get_write_buffer_size=int)
        reader.feed_data(framed([wire.pack((protocol, membership.proof(OTHER.id, OWN.id), "unknown"))]))
        reader.feed_eof()
        info = SimpleNamespace(peer_id=SimpleNamespace(to_base58=lambda: OTHER.id), addr="")
        stream = Stream(info, reader, SimpleNamespace(transport=transport), dials)
        book, core = AddressBook([OTHER], Random(0)), mock.Mock(is_finished=False)
        daemon, record = mock.AsyncMock(contact=OWN), lambda: PeerRecord(OWN, "", "", 0, "")
        mesh = Mesh(daemon, MEMBERS, book, core, record, mock.Mock(), mock.Mock(), *[Throttle(None)] * 2)
        mesh._open = mock.AsyncMock(return_value=stream)
        await (mesh._dial(book.entries[OTHER.id]) if dials else mesh._accept(stream))
        assert not (book.is_banned(OTHER.id, 0) or mesh.streams or core.connected.called)
        return [wire.parse(call.args[0][4:])[0] for call in transport.write.call_args_list]

    return asyncio.run(run())


@pytest.mark.parametrize("dials", [True, False])
@pytest.mark.parametrize(("step", "words"), [(1, "; upgrade pulse-p2p"), (-1, "; it must upgrade pulse-p2p")])
def test_each_side_learns_who_must_upgrade_and_nobody_is_banned_or_stopped(caplog, dials, step, words):
    assert meet(wire.PROTOCOL + step, dials=dials) == [wire.PROTOCOL]
    assert words in caplog.text


def test_a_stranger_is_neither_believed_nor_answered(caplog):
    assert meet(wire.PROTOCOL + 1, dials=False, membership=Membership(bytes(32), b"?" * 16)) == []
    assert not caplog.text


def test_strangers_that_say_nothing_hold_few_places_and_free_them_on_leaving():
    async def run():
        book, unused = AddressBook([], Random(0)), [mock.Mock()] * 6
        mesh = Mesh(mock.AsyncMock(contact=OWN), MEMBERS, book, *unused)
        info = SimpleNamespace(peer_id=SimpleNamespace(to_base58=lambda: OTHER.id), addr="")

        async def is_let_in(reader):
            await mesh._on_stream(info, reader, writer := mock.Mock())
            return not writer.transport.abort.called

        for _ in range(2):
            mesh._tasks, readers = asyncio.TaskGroup(), [asyncio.StreamReader() for _ in range(99)]
            async with mesh._tasks:
                let_in = [await is_let_in(reader) for reader in readers]
                for reader in readers:
                    reader.feed_eof()
            assert sum(let_in) == MAX_HANDSHAKES
        assert not await is_let_in(asyncio.StreamReader())  # it has stopped

    asyncio.run(run())
