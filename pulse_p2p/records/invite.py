"""The one string that a volunteer needs."""

import base64
import re
from dataclasses import dataclass, field, replace
from typing import Annotated

from pulse_p2p.errors import BadInvite, InputError, Malformed
from pulse_p2p.limits import MAX_ADDRESSES, MAX_INVITE_CHARS
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.address import Contact, merge
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.mirror import check_public

FORMAT = 1
SECRET_BYTES = 16

_CHECKSUM_BYTES = 4
# What chat programs, mail and shells put in and around a long word.
_NOISE = re.compile(r"""[\s"'`<>\\\u00ad\u200b-\u200d\u2018-\u201f\u00ab\u00bb\ufeff]""")


@dataclass(frozen=True)
class Invite:
    swarm: wire.Hash
    secret: Annotated[bytes, wire.Length(SECRET_BYTES, SECRET_BYTES)] = field(repr=False)
    contacts: Annotated[tuple[Contact, ...], wire.Length(MAX_ADDRESSES)]
    mirror: str = wire.appended("")  # a public one

    def __post_init__(self) -> None:
        try:
            if self.mirror:
                check_public(self.mirror)
        except InputError as error:
            raise Malformed(f"its mirror {error}".rstrip(".")) from None

    @classmethod
    def parse(cls, text: str) -> "Invite":
        """Errors never repeat the text, since it holds the secret."""
        if not isinstance(text, str):
            raise BadInvite(f"An invite is a string, not {type(text).__name__}.")
        cleaned = _NOISE.sub("", text[: 2 * MAX_INVITE_CHARS]).rstrip(".,;").lower()
        match = re.fullmatch(r"pulse([0-9]{1,4})-(.*)", cleaned)
        if not match or len(cleaned) > MAX_INVITE_CHARS:
            raise BadInvite(
                f"This is not an invite. An invite starts with pulse{FORMAT}-; ask the trainer for it."
            )
        try:
            wire.check_format("it", int(match[1]), FORMAT)
            return wire.unpack(cls, _checked(match[2]))
        except Malformed as error:
            raise BadInvite(f"The invite cannot be read: {error}.") from None

    def encode(self) -> str:
        """Base32, which survives a change of case and has nothing that a shell or Markdown would take."""
        return f"pulse{FORMAT}-{_spell(wire.pack(self))}"

    def with_contacts(self, *contacts: Contact) -> "Invite":
        """The same invite, with these entry points first."""
        return replace(self, contacts=merge(*contacts, *self.contacts)[:MAX_ADDRESSES])

    @property
    def membership(self) -> Membership:
        return Membership(self.swarm, self.secret)


def _spell(body: bytes) -> str:
    return base64.b32encode(body + blobs.hash_of(body)[:_CHECKSUM_BYTES]).decode().rstrip("=").lower()


def _checked(text: str) -> bytes:
    try:
        body = base64.b32decode(text.upper() + "=" * (-len(text) % 8))[:-_CHECKSUM_BYTES]
    except ValueError:
        body = b""
    if not body or _spell(body) != text:
        raise BadInvite("The invite is incomplete or mistyped. Copy all of it again.")
    return body
