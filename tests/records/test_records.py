"""Invites, addresses, manifests and the other records: what is accepted, and what is refused."""

from dataclasses import astuple, replace

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_p2p import BadInvite, InputError
from pulse_p2p.errors import Malformed, NewerFormat, PeerError, Untrusted
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Announcement, Credentials
from pulse_p2p.swarm import messages
from pulse_p2p.text import plain
from tests.support.memory import CREDENTIALS, OWNER, TRAINER, Swarm
from tests.support.weights import Run

PEER = "12D3KooW" + "a" * 44
CONTACT = Contact(PEER, (Endpoint("192.0.2.7", 31337), Endpoint("::1", 5), Endpoint("example.org", 6)))
INVITE = Invite(CREDENTIALS.swarm, b"s" * 16, (CONTACT,))
THIEF = SigningKey(b"x" * 32)


@pytest.fixture(scope="module")
def manifests():
    swarm, run = Swarm(), Run(tensors=1, size=100)
    return [swarm.publish(run.step()) for _ in range(2)]


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text,
        lambda text: f'  "{text}"\n',
        lambda text: f"\u201c{text}\u201d.",
        lambda text: f"`{text[:70]}\r\n  {text[70:]}`",
        str.upper,
    ],
)
def test_an_invite_survives_being_pasted(paste):
    assert Invite.parse(paste(INVITE.encode())) == INVITE


def test_an_invite_cut_or_mistyped_anywhere_says_so():
    text = INVITE.encode()
    for place in range(len("pulse1-"), len(text)):
        for bad in (text[:place], text[:place] + ("a" if text[place] != "a" else "b") + text[place + 1 :]):
            with pytest.raises(BadInvite, match="incomplete or mistyped"):
                Invite.parse(bad)


@pytest.mark.parametrize(
    ("text", "words"), [("", "not an invite"), ("hello", "not an invite"), ("pulse2-abc", "upgrade")]
)
def test_other_text_is_not_an_invite(text, words):
    with pytest.raises(BadInvite, match=words):
        Invite.parse(text)


def test_addresses_read_back_and_bad_ones_are_named():
    assert [Contact.parse(address).endpoints[0] for address in CONTACT.addresses] == list(CONTACT.endpoints)
    parsed = [
        Endpoint.parse(text, default_host="127.0.0.1") for text in ("80", ":80", "localhost:80", "[::1]:80")
    ]
    assert [str(endpoint) for endpoint in parsed] == ["127.0.0.1:80"] * 3 + ["[::1]:80"]
    for bad in ("", "host", "host:99999", "a,b:80", "a/b:80"):
        with pytest.raises(InputError, match="HOST:PORT"):
            Endpoint.parse(bad, default_host="127.0.0.1")
    with pytest.raises(InputError, match="not a peer's address"):
        Contact.parse("192.0.2.7:31337")


def envelope(credentials, key, manifest, purpose="manifest"):
    return wire.pack((1, credentials, key.sign(purpose, wire.pack(manifest))))


def test_only_the_granted_key_signs_for_this_swarm_and_epoch(manifests):
    manifest, swarm = manifests[0], CREDENTIALS.swarm
    assert Announcement.verify(envelope(CREDENTIALS, TRAINER, manifest), swarm).manifest == manifest
    earlier_run = Credentials.found(OWNER, TRAINER, "test", b"another nonce")
    stolen = replace(CREDENTIALS, grant=Credentials.found(THIEF, THIEF, "test", b"nonce").grant)
    for forgery in (
        envelope(CREDENTIALS, THIEF, manifest),
        envelope(stolen, THIEF, manifest),
        envelope(CREDENTIALS, TRAINER, manifest, purpose="grant"),
        envelope(CREDENTIALS, TRAINER, replace(manifest, epoch=2)),
        envelope(CREDENTIALS, TRAINER, replace(manifest, swarm=earlier_run.swarm)),
        envelope(earlier_run, TRAINER, manifest),
        envelope(replace(CREDENTIALS, grant=earlier_run.grant), TRAINER, manifest),
    ):
        with pytest.raises(Untrusted):
            Announcement.verify(forgery, swarm)


def test_no_byte_of_an_announcement_can_be_altered(manifests):
    raw = CREDENTIALS.announce(TRAINER, manifests[1]).raw
    for place in range(len(raw)):
        with pytest.raises(PeerError):
            Announcement.verify(raw[:place] + bytes([raw[place] ^ 1]) + raw[place + 1 :], CREDENTIALS.swarm)


def test_a_replayed_manifest_does_not_move_the_head_back(manifests):
    ledger = Ledger(CREDENTIALS.swarm)
    first, second = (CREDENTIALS.announce(TRAINER, manifest) for manifest in manifests)
    assert [ledger.add(announcement) for announcement in (second, first, first)] == [True, True, False]
    assert ledger.head == 2


@pytest.mark.parametrize(
    ("tensors", "ties"),
    [
        ([("a", "BF16", (1,)), ("a", "BF16", (1,))], []),
        ([("a", "BF16", (1,))], [("b", "c")]),
        ([("a", "F4", (1,))], []),
        ([("a", "BF16", (-1,))], []),
        ([("a", "BF16", (2**62, 2**62))], []),
        ([("__metadata__", "BF16", (1,))], []),
    ],
)
def test_an_impossible_layout_is_refused(tensors, ties):
    with pytest.raises(Malformed):
        Layout.from_blob(blobs.compress(wire.pack((1, tensors, ties))))


@pytest.mark.parametrize("name", ["../config.json", "/etc/passwd", "modeling.py", "pytorch_model.bin"])
def test_only_known_file_names_come_from_a_trainer(name):
    with pytest.raises(Malformed, match="not a config or tokenizer file"):
        unpack_files(blobs.compress(wire.pack((1, [(name, b"")]))))


def test_a_compression_bomb_is_refused_unopened():
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(100))
    for bomb in (zstandard.compress(bytes(1001)), unsized):
        with pytest.raises(Malformed):
            blobs.decompress(bomb, 1000)


def test_a_numpy_number_is_never_sent_as_its_bytes():
    with pytest.raises(TypeError):
        messages.encode(messages.Status(np.int64(3), True))


def test_an_unknown_field_message_or_format_is_refused():
    for frame in ((0, (*astuple(messages.Status(3, True)), "added")), (99, ())):
        with pytest.raises(Malformed):
            messages.decode(wire.pack(frame))
    with pytest.raises(NewerFormat):
        Layout.from_blob(blobs.compress(wire.pack((4, "anything"))))


values = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 2**64 - 1) | st.binary(max_size=40) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=5),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.binary() | st.tuples(st.integers(0, 6), values).map(msgpack.packb))
def test_any_frame_is_a_message_or_malformed(frame):
    try:
        message = messages.decode(frame)
    except Malformed:
        return
    assert messages.decode(messages.encode(message)) == message


def test_a_peers_text_cannot_reach_the_terminal_as_anything_else():
    assert plain("a\x1b[2Jb\nc\u202e\x9b") == "a?[2Jb c??"
    assert plain("x" * 100, 10) == "xxxxxxx..."
