"""A checkpoint's tokenizer, with a cache of tokenized text, and escaping for control tokens.

A control token is a special token, such as <|im_end|>. A marker is an added token that structures a chat
though it is not special, such as <think>. Escaping makes either one encode as ordinary characters.
"""

import hashlib
import json
import re
import secrets
import threading
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate, chain, pairwise

import tokenizers
from cachetools import LRUCache
from tokenizers import normalizers

from longreach_engine import StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.system.jsonfile import read_json
from longreach_server.text import spans
from longreach_server.text.cancellation import stop_if_cancelled

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MARKER = re.compile(r"<.+>|\[.+\]")
_CACHED_TOKENS = 1 << 23  # the capacity of the cache of tokenized text
_ENTRY_TOKENS = 64  # an entry's overhead, in the same unit
_MAX_WHOLE = 1 << 20  # characters that a tokenizer other than BPE gets at once

type Rewrite = Callable[[str], str]  # a local change to a text, which is made to each part as it is tokenized


def _byte_level_alphabet() -> dict[str, int]:
    """In byte-level BPE a printable byte stands for itself; the rest are numbered from U+0100."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = (byte for byte in range(256) if chr(byte) not in printable)
    return printable | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def first_characters_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of any of the spellings. It starts with literals, for speed."""
    endings = defaultdict(list)
    for spelling in spellings:
        endings[re.escape(spelling[0])].append(re.escape(spelling[1:]))
    return re.compile("|".join(f"{first}(?={'|'.join(rests)})" for first, rests in endings.items()) or "(?!)")


class Tokenizer:
    def __init__(self, folder: AnyPath) -> None:
        path = folder / "tokenizer.json"
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"Cannot read the tokenizer {path}: {error}") from None
        inner.no_truncation()
        inner.no_padding()
        self._is_bpe = isinstance(inner.model, tokenizers.models.BPE)
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | self.settings
        self.named_tokens: dict[str, str] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in named.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._bos = inner.token_to_id(self.named_tokens.get("bos_token", ""))
        self.eos: int | None = inner.token_to_id(self.named_tokens.get("eos_token", ""))

        # Escaping puts a random splitter inside a token's spelling. Added tokens are matched before
        # normalizing, so that one is not found. The normalizer then deletes the splitter.
        added = inner.get_added_tokens_decoder()
        self.control_ids = frozenset(id_ for id_, token in added.items() if token.special)
        guarded = [token for token in added.values() if token.special or _MARKER.fullmatch(token.content)]
        for token in guarded:
            if token.normalized:
                kept = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
                inner.add_tokens([tokenizers.AddedToken(token.content, normalized=False, **kept)])
        self.splitter = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        joiner = normalizers.Replace(self.splitter, "")
        inner.normalizer = normalizers.Sequence([joiner, inner.normalizer]) if inner.normalizer else joiner
        self.added_ids = {token.content: id_ for id_, token in added.items()}
        self.control_spellings = [token.content for token in guarded if token.special]
        self.markers = [token.content for token in guarded if not token.special]
        self._control_start = first_characters_of(self.control_spellings)
        self._guarded_start = first_characters_of(token.content for token in guarded)

        # Text can be tokenized in pieces that start at control tokens, except those that absorb spaces.
        self._boundary = first_characters_of(
            token.content for token in guarded if token.special and not (token.lstrip or token.single_word)
        )
        self._pieces: LRUCache[bytes, array[int]] = LRUCache(
            _CACHED_TOKENS, lambda ids: len(ids) + _ENTRY_TOKENS
        )
        self._lock = threading.Lock()

        self._anchor = self.encode("a")  # decoded before a token, so that it keeps a leading space
        marked = inner.encode("a")  # shows what `add_special_tokens` puts around a text
        own = [at for at, is_added in enumerate(marked.special_tokens_mask) if not is_added]
        self._prefix_ids, self._suffix_ids = marked.ids[: own[0]], marked.ids[own[-1] + 1 :]
        self.token_bytes = cache(self._token_bytes)

    def id_of(self, spelling: str) -> int | None:
        return self._inner.token_to_id(spelling)

    def spelling_of(self, token: int) -> str | None:
        return self._inner.id_to_token(token)

    def escape(self, text: str) -> str:
        """Make the control tokens in a text encode as ordinary characters."""
        return self._control_start.sub(lambda match: match[0] + self.splitter, text)

    def spells_added_token(self, text: str) -> bool:
        return bool(self._guarded_start.search(text))

    def encode(
        self, text: str, add_special_tokens: bool = False, namespace: tuple[str, ...] = ()
    ) -> list[int]:
        return self.encode_array(text, add_special_tokens, namespace).tolist()

    def encode_array(
        self, text: str, add_special_tokens: bool, namespace: tuple[str, ...], rewrite: Rewrite = str
    ) -> "array[int]":
        """Pieces between control tokens are cached, so a chat's next turn tokenizes only what is new."""
        edges = chain([0], (match.start() for match in self._boundary.finditer(text)), [len(text)])
        pieces = ((text, start, end) for start, end in pairwise(edges))
        ids = array("i")
        for _, part in self._encode_parts(pieces, namespace, rewrite):
            ids += part
        if add_special_tokens:
            has_bos = bool(ids) and ids[0] == self._bos and self._prefix_ids == [self._bos]
            ids[:0] = array("i", [] if has_bos else self._prefix_ids)
            ids.extend(self._suffix_ids)
        return ids

    def count(self, texts: list[str], namespace: tuple[str, ...]) -> list[int]:
        counts = [0] * len(texts)
        for index, part in self._encode_parts(((text, 0, len(text)) for text in texts), namespace, str):
            counts[index] += len(part)
        return counts

    def locate(
        self, text: str, escaped: bool, namespace: tuple[str, ...]
    ) -> tuple[int, Callable[[int], int]]:
        """A text's number of tokens, and a function from a token's index to that of its first character.

        With `escaped`, control tokens count as the characters that they will be once escaped.
        """
        # Replacing the first character breaks the spelling and keeps the offsets.
        rewrite: Rewrite = partial(self._guarded_start.sub, "(") if escaped else str
        found = [
            (span.start, span.end, span.skipped, len(span.ids))
            for span in self._spans(text, 0, len(text), namespace, rewrite)
        ]
        firsts = list(accumulate((size for *_, size in found), initial=0))

        def start_of(token: int) -> int:
            index = bisect_right(firsts, token) - 1
            start, end, skipped, _ = found[index]
            [encoding] = self._inner.encode_batch([rewrite(text[start:end])], add_special_tokens=False)
            characters = encoding.token_to_chars(skipped + token - firsts[index])
            assert characters
            return start + characters[0]

        return firsts[-1], start_of

    def _spans(
        self, text: str, start: int, end: int, namespace: tuple[str, ...], rewrite: Rewrite
    ) -> Iterator[spans.Span]:
        def encode(part: str) -> "array[int]":
            return self._encode_pieces([rewrite(part)], namespace)[0]

        if self._is_bpe or end - start > _MAX_WHOLE:
            yield from spans.split(text, start, end, encode)
        else:  # Unigram breaks a tie between equally likely splits by text that may be far away
            yield spans.Span(start, end, 0, encode(text[start:end]))

    def _encode_parts(
        self, pieces: Iterable[tuple[str, int, int]], namespace: tuple[str, ...], rewrite: Rewrite
    ) -> "Iterator[tuple[int, array[int]]]":
        """The tokens of slices of texts, in order, by the slice's index. A long one comes in many parts."""
        batch: dict[int, str] = {}
        size = 0
        for index, (text, start, end) in enumerate(pieces):
            size += end - start + _ENTRY_TOKENS
            if size > spans.SPAN:
                yield from zip(batch, self._encode_pieces(list(batch.values()), namespace), strict=True)
                batch, size = {}, end - start
            if end - start > spans.SPAN:
                yield from ((index, span.ids) for span in self._spans(text, start, end, namespace, rewrite))
            else:
                batch[index] = rewrite(text[start:end])
        yield from zip(batch, self._encode_pieces(list(batch.values()), namespace), strict=True)

    def _encode_pieces(self, texts: list[str], namespace: tuple[str, ...]) -> "list[array[int]]":
        stop_if_cancelled()
        scope = json.dumps(namespace).encode()
        keys = [hashlib.sha256(scope + text.encode()).digest() for text in texts]
        with self._lock:
            found = {key: self._pieces[key] for key in keys if key in self._pieces}
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        # Only the batch calls release the GIL.
        encodings = self._inner.encode_batch_fast(list(missing.values()), add_special_tokens=False)
        fresh = {key: array("i", encoding.ids) for key, encoding in zip(missing, encodings, strict=True)}
        with self._lock:
            self._pieces.update(fresh)
        found |= fresh
        return [found[key] for key in keys]

    def first_token_bytes(self, token: int) -> bytes:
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
