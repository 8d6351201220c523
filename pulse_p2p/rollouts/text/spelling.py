"""What single tokens stand for. One may be only part of a character, which decoding it alone would lose."""

import re
from typing import Any

_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Spelling:
    def __init__(self, tokenizer: Any | None, *, falls_back_on_bytes: bool) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._tokenizer, self._falls_back = tokenizer, falls_back_on_bytes
        self._added = {} if tokenizer is None else tokenizer.added_tokens_decoder
        self.special = frozenset(number for number, token in self._added.items() if token.special)
        is_byte_level = tokenizer is not None and tokenizer.convert_tokens_to_string(["aĠb"]) == "a b"
        self._bytes = {letter: byte for byte, letter in bytes_to_unicode().items()} if is_byte_level else {}

    def bytes_of(self, token: int) -> bytes:
        """Empty for one that the tokenizer lacks; many models have a few spare ids."""
        piece = None if self._tokenizer is None else self._tokenizer.convert_ids_to_tokens(token)
        if piece is None:
            return b""
        if self._falls_back and (byte := _BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if token in self._added:
            return piece.encode()
        if self._bytes and all(letter in self._bytes for letter in piece):
            return bytes(self._bytes[letter] for letter in piece)
        return piece.replace("▁", " ").encode()

    def name(self, token: int) -> str:
        """Its text. If that is not whole, its bytes, as OpenAI writes them."""
        raw = self.bytes_of(token)
        try:
            return raw.decode() or by_id(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def by_id(token: int) -> str:
    return f"token_id:{token}"
