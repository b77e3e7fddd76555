"""Reading a call's arguments, in any notation, and writing them out as JSON while they arrive."""

import json
import re
from contextlib import suppress

from longreach_server.chat.formats import ObjectArguments, TagArguments, is_marker, pieces
from longreach_server.chat.parsing.stream import Parser, Sink, TextStream
from longreach_server.chat.schemas import Schema, argument_types, type_name

_MAX_DEPTH = 64
_CONSTANTS = {word: word for word in ("true", "false", "null")}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}  # many templates print Python's
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SCALAR, _BARE_KEY = re.compile(r"[\w.+-]*"), re.compile(r"""[^:=,{}\[\]()"'\n]*""")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")


class MalformedError(Exception):
    """The text is not in the expected notation, or has ended."""


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def escape_lone_surrogates(json_text: str) -> str:
    """Decoding an escape can leave half of a surrogate pair, which UTF-8 cannot carry."""
    return json_text.encode(errors="backslashreplace").decode()


class ObjectReader:
    """Reads JSON, and what models write in its place: raw line breaks, bare keys and Python's literals."""

    def __init__(self, stream: TextStream, notation: ObjectArguments, write: Sink) -> None:
        self._stream, self._notation, self._write = stream, notation, write

    def arguments(self) -> Parser[None]:
        """Read the outermost object. Its closing brace is left for the caller to write."""
        opener, closer = self._notation.brackets
        if not (yield from self._stream.accept(opener)):
            raise MalformedError
        self._write("{")
        yield from self._items(closer, keyed=True, depth=1)

    def value(self, depth: int = 1) -> Parser[None]:
        first = yield from self._stream.next_visible()
        if first in ("{", "[") and depth < _MAX_DEPTH:
            closer = "}" if first == "{" else "]"
            self._write(self._stream.take(1))
            yield from self._items(closer, keyed=first == "{", depth=depth + 1)
            self._write(closer)
        elif not (yield from self._string()):
            word = yield from self._stream.take_while(_SCALAR)
            self._write(_CONSTANTS.get(word, word))
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError

    def key(self) -> Parser[None]:
        if not (yield from self._string()):
            key = yield from self._stream.take_while(_BARE_KEY)
            self._write(f'"{_escape(key.strip())}"')
        if (yield from self._stream.next_visible()) not in (":", "="):
            raise MalformedError
        self._stream.take(1)

    def _items(self, closer: str, keyed: bool, depth: int) -> Parser[None]:
        stream, separator = self._stream, ""
        while (yield from stream.next_visible()) != closer:
            if stream.ran_out:
                raise MalformedError
            self._write(separator)
            separator = ", "
            if keyed:
                yield from self.key()
                self._write(": ")
            yield from self.value(depth)
            if (following := (yield from stream.next_visible())) == ",":
                stream.take(1)
            elif following != closer:
                raise MalformedError
        stream.take(1)

    def _string(self) -> Parser[bool]:
        """Read a string, if one comes next."""
        stream, quote = self._stream, self._notation.quote
        if is_marker(quote) and (yield from stream.accept(quote)):
            stops = [quote]
        elif (quote := (yield from stream.next_visible())) in ('"', "'"):
            stops = [stream.take(1), "\\"]
        else:
            return False
        self._write('"')
        while (stop := (yield from stream.pass_until(stops, self._write_escaped))) != quote:
            if stop is None:
                raise MalformedError
            yield from self._escape_sequence()
        stream.take(len(quote))
        self._write('"')
        return True

    def _write_escaped(self, text: str) -> None:
        self._write(_escape(text))

    def _escape_sequence(self) -> Parser[None]:
        stream = self._stream
        letter, length = (yield from stream.peek(1)), 2
        while letter == "u" and length < 6 and (yield from stream.peek(length)) in _HEX_DIGITS:
            length += 1
        if length == 6 or (letter and letter in '"\\/bfnrt'):
            self._write(stream.take(length))
        elif letter == "'":
            self._write(stream.take(2)[1])
        else:  # JSON has no such escape, as in the regular expression \d, so the backslash is meant
            self._write_escaped(stream.take(1))


class TagReader:
    """Reads arguments in tags. The text does not show a value's type, so the tool's schema decides it."""

    def __init__(
        self, stream: TextStream, tags: TagArguments, close: str, parameters: Schema | None, write: Sink
    ) -> None:
        self._stream, self._tags, self._parameters, self._write = stream, tags, parameters, write
        self._end_tag = tags.value_close.strip()
        self._padding = tags.value_close[: tags.value_close.index(self._end_tag)]  # before the end tag
        self._after_arguments = "".join(pieces(close.strip())[:1])

    def arguments(self) -> Parser[None]:
        """The closing brace is left for the caller to write."""
        stream, tags, separator = self._stream, self._tags, ""
        self._write("{")
        while (yield from stream.accept(tags.separator + tags.key_open if separator else tags.key_open)):
            key, _ = yield from stream.take_until(pieces(tags.before_string.strip())[:1])
            self._write(f'{separator}"{_escape(key.strip())}": ')
            separator = ", "
            yield from self._value(argument_types(self._parameters, key.strip()))
        if (yield from stream.match(self._after_arguments)) is None:
            raise MalformedError

    def _value(self, types: set[str]) -> Parser[None]:
        stream, tags = self._stream, self._tags
        if (yield from stream.accept(tags.before_string)):
            if tags.before_string != tags.before_other:  # this format does show which values are strings
                types = {"string"}
        elif (yield from stream.accept(tags.before_other)):
            types = types - {"string"}
        else:
            raise MalformedError
        for padding in tags.before_string[len(tags.before_string.rstrip()) :]:  # any more is indentation
            if (yield from stream.peek()) == padding:
                stream.take(1)

        if types - {"null"} == {"string"} and not ("null" in types and (yield from self._is_null())):
            self._write('"')
            yield from self._pass_value(lambda text: self._write(_escape(text)))
            self._write('"')
        elif types and "string" not in types and (yield from stream.next_visible()) in ("{", "["):
            yield from ObjectReader(stream, ObjectArguments(), self._write).value()
            if not (yield from stream.accept(self._end_tag)):
                raise MalformedError
        else:
            parts: list[str] = []
            yield from self._pass_value(parts.append)
            self._write(_typed_value("".join(parts), types))

    def _is_null(self) -> Parser[bool]:
        for word in ("null", "None"):
            if (yield from self._stream.match(word + self._end_tag)) is not None:
                return True
        return False

    def _pass_value(self, sink: Sink) -> Parser[None]:
        """An end tag is part of the value, unless another argument or the call's end follows it."""
        stream, tags = self._stream, self._tags
        while end := (yield from stream.pass_until([self._padding + self._end_tag, self._end_tag], sink)):
            for following in (tags.separator + tags.key_open, self._after_arguments):
                if (yield from stream.match(following, len(end))) is not None or stream.ran_out:
                    stream.take(len(end))
                    return
            sink(stream.take(len(end)))
        raise MalformedError


def _typed_value(text: str, types: set[str]) -> str:
    """JSON for a value that is a string only if it cannot be anything else that the schema allows."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_CONSTANTS.get(text.strip(), text))
        if not isinstance(value, str) and ("string" not in types or type_name(value) in types):
            return escape_lone_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False))
    return f'"{_escape(text)}"'
