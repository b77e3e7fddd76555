"""A checkpoint's tokenizer."""

import re
import secrets
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from longreach_engine import StartupError
from longreach_engine.jsonfile import read_json

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """In byte-level BPE a printable byte stands for itself; the rest are numbered from U+0100."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = (byte for byte in range(256) if chr(byte) not in printable)
    return printable | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"Cannot read the tokenizer {path}: {error}") from None
        inner.no_truncation()
        inner.no_padding()
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | self.settings
        self.named_tokens: dict[str, str] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in named.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._bos = inner.token_to_id(self.named_tokens.get("bos_token", ""))
        self.eos: int | None = inner.token_to_id(self.named_tokens.get("eos_token", ""))

        # Control tokens are matched before normalizing. So a splitter inside one hides it from the
        # match, and the normalizer then takes the splitter out: what is left is ordinary text.
        controls = {id_: token for id_, token in inner.get_added_tokens_decoder().items() if token.special}
        self.control_ids = frozenset(controls)
        self._splitter = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        for token in controls.values():
            if token.normalized:
                stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                inner.add_special_tokens(
                    [tokenizers.AddedToken(token.content, normalized=False, **stripping)]
                )
        joiner = normalizers.Replace(self._splitter, "")
        inner.normalizer = normalizers.Sequence([joiner, inner.normalizer]) if inner.normalizer else joiner
        spellings = "|".join(re.escape(token.content) for token in controls.values()) or "(?!)"
        self._control_start = re.compile(f"(?=(?:{spellings})).", re.DOTALL)

        self._anchor = self.encode("a")
        self.token_bytes = cache(self._token_bytes)

    def as_text(self, text: str) -> str:
        """Mark any control tokens that `text` spells, so that they encode as ordinary characters."""
        return self._control_start.sub(lambda match: match[0] + self._splitter, text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch calls let go of the GIL.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        doubled = add_special_tokens and ids[:2] == [self._bos, self._bos]
        return ids[1:] if doubled else ids

    def count(self, texts: list[str]) -> list[int]:
        return [len(encoding) for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def locate(self, texts: list[str], as_text: bool) -> list[tokenizers.Encoding]:
        """Encodings that know where each token lies. With `as_text`, control tokens count as characters."""
        if as_text:  # another first character breaks the spelling, and moves nothing
            texts = [self._control_start.sub("(", text) for text in texts]
        return list(self._inner.encode_batch(texts, add_special_tokens=False))

    def opening_bytes(self, token: int) -> bytes:
        """A token's bytes at the start of a text, where some tokenizers drop a leading space."""
        alone = self._inner.decode([token], skip_special_tokens=False)
        return self.token_bytes(token) if "\ufffd" in alone else alone.encode()

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        before = self._inner.decode(self._anchor)
        text: str = self._inner.decode([*self._anchor, token], skip_special_tokens=False)[len(before) :]
        if "\ufffd" in text:
            piece = self._inner.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
