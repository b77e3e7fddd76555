"""Parsing tool calls.

Until the name of a known tool has been read, the text may still turn out to be ordinary, and is held. From
then on the call streams, and cannot be taken back.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping

from longreach_server.chat.conversation import Tool
from longreach_server.chat.events import ArgumentsDelta, CallEnd, CallStart, Event
from longreach_server.chat.formats import CALL_ID, CallFormat, JsonEnvelope, TagArguments, is_marker, pieces
from longreach_server.chat.parsing.arguments import (
    MalformedError,
    ObjectReader,
    TagReader,
    escape_lone_surrogates,
)
from longreach_server.chat.parsing.stream import WORD, Parser, TextStream

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")  # models mix these up


class _CutError(Exception):
    """The reply ended inside a call."""


class CallParser:
    def __init__(
        self, stream: TextStream, form: CallFormat, tools: Mapping[str, Tool], emit: Callable[[Event], None]
    ) -> None:
        self._stream, self._format, self._tools, self._emit = stream, form, tools, emit
        self._closing_brace = ""  # held back, so that a cut call is never valid JSON
        self.in_call = False

    def parse(self) -> Parser[str]:
        """Parse the calls that start here. Returns any text that was taken and is not part of a call."""
        envelope = self._format.envelope
        self._stream.start_recording()
        try:
            yield from self._json_calls(envelope) if envelope else self._named_calls()
        except MalformedError:
            return self._stream.stop_recording()
        except _CutError:
            pass
        self._stream.stop_recording()
        return ""

    def parse_body(self, name: str) -> Parser[None]:
        """Parse one call whose name the caller has read."""
        try:
            yield from self._stream_call(name)
            self._end_call(closed=True)
        except _CutError:
            pass

    def _named_calls(self) -> Parser[None]:
        """Calls in which the name comes first, outside the arguments."""
        stream, form = self._stream, self._format
        yield from self._accept_any(form.openings)
        while True:
            yield from stream.next_visible()
            name = yield from stream.take_while(WORD)
            if name not in self._tools:
                raise MalformedError
            yield from self._accept_any([form.middle, form.middle.rpartition(CALL_ID)[2]])
            yield from self._stream_call(name)
            if not (yield from self._another_call_follows()):
                break
            self._end_call(closed=True)
        closed = True
        for piece in pieces(form.close.strip()):  # a model may leave some of these out
            closed = yield from stream.accept(piece)
        self._end_call(closed)

    def _another_call_follows(self) -> Parser[bool]:
        between = self._format.between
        if between is None:
            return False
        if not between.strip():  # calls are on lines of their own, so only a name shows the next one
            return (yield from self._stream.next_visible()).isalpha()
        return (yield from self._stream.accept(between))

    def _json_calls(self, envelope: JsonEnvelope) -> Parser[None]:
        """Calls that are JSON objects: in a list, or one after another."""
        stream = self._stream
        yield from stream.accept(envelope.open_marker)
        listed = yield from stream.accept("[")
        while True:
            yield from self._json_call(envelope)
            braced = yield from stream.accept("}")
            if not (yield from self._another_object_follows()):
                break
            self._end_call(closed=True)
        closed = braced
        for closer in filter(None, ("]" if listed else "", envelope.close_marker)):
            closed = yield from stream.accept(closer)
        self._end_call(closed)

    def _json_call(self, envelope: JsonEnvelope) -> Parser[None]:
        """Read a call's object up to its closing brace. Its members may come in any order."""
        stream, members = self._stream, dict[object, object]()
        yield from self._accept_any(["{"])
        while True:
            key = yield from self._read_whole(ObjectReader.key)
            is_arguments = key in (envelope.arguments_key, *_ARGUMENTS_KEYS)
            name = members.get(envelope.name_key)
            if is_arguments and self._is_tool(name) and (yield from stream.next_visible()) == "{":
                yield from self._stream_call(str(name))
                yield from self._skip_members()
                return
            if not (is_arguments or envelope.open_marker or key in (envelope.name_key, "type", "id")):
                raise MalformedError  # an answer in JSON
            value = yield from self._read_whole(ObjectReader.value)
            members[_ARGUMENTS_KEYS[0] if is_arguments else key] = value
            if not (yield from stream.accept(",")):
                break
        name = members.pop(envelope.name_key, None)
        if not envelope.open_marker and _ARGUMENTS_KEYS[0] not in members:
            raise MalformedError
        others = {key: value for key, value in members.items() if key not in ("type", "id")}
        arguments = members.get(_ARGUMENTS_KEYS[0], others) or {}  # a model may put them beside the name
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        text = escape_lone_surrogates(text.strip())
        if not (self._is_tool(name) and text.startswith("{") and (yield from stream.next_visible()) == "}"):
            raise MalformedError
        self._start_call(str(name))
        self._write(text[:-1])
        self._closing_brace = text[-1]

    def _skip_members(self) -> Parser[None]:
        """Those after the arguments, such as an id."""
        try:
            while (yield from self._stream.match(',"')) is not None:
                yield from self._stream.accept(",")
                yield from self._read_whole(ObjectReader.key)
                yield from self._read_whole(ObjectReader.value)
        except MalformedError:
            pass

    def _another_object_follows(self) -> Parser[bool]:
        for separator in (",", ";", ""):
            if (yield from self._stream.match(separator + "{")) is not None:
                return (yield from self._stream.accept(separator))
        return False

    def _read_whole(self, read: Callable[[ObjectReader], Parser[None]]) -> Parser[object]:
        parts: list[str] = []
        assert not isinstance(self._format.arguments, TagArguments)
        yield from read(ObjectReader(self._stream, self._format.arguments, parts.append))
        try:
            return json.loads("".join(parts))
        except ValueError:  # a number with too many digits
            raise MalformedError from None

    def _stream_call(self, name: str) -> Parser[None]:
        stream, form = self._stream, self._format
        self._start_call(name)
        try:
            yield from self._arguments_reader(name).arguments()
            self._closing_brace = "}"
        except MalformedError:
            if stream.ran_out:
                raise _CutError from None
            # The client gets the rest as it was written, fails to parse it, and tells the model so.
            closers = [piece for piece in pieces(form.close) if is_marker(piece)][:1]
            yield from stream.pass_until(closers or list(filter(None, [form.terminator])), self._write)
            if stream.ran_out and (stream.cut or closers):
                raise _CutError from None

    def _arguments_reader(self, name: str) -> ObjectReader | TagReader:
        notation = self._format.arguments
        if isinstance(notation, TagArguments):
            return TagReader(
                self._stream, notation, self._format.close, self._tools[name].parameters, self._write
            )
        return ObjectReader(self._stream, notation, self._write)

    def _accept_any(self, literals: list[str]) -> Parser[None]:
        for literal in literals:
            if (yield from self._stream.accept(literal)):
                return
        raise MalformedError

    def _is_tool(self, name: object) -> bool:
        return isinstance(name, str) and name in self._tools

    def _write(self, text: str) -> None:
        if text:
            self._emit(ArgumentsDelta(text))

    def _start_call(self, name: str) -> None:
        after_name = self._stream.stop_recording().partition(name)[2]
        call_id = secrets.token_hex(5)[:9]  # Mistral's templates take nine characters
        if CALL_ID in self._format.middle and (written := re.search(r"\b[a-zA-Z0-9]{9}\b", after_name)):
            call_id += f"-{written[0]}"  # the next prompt shows the model's own id, so that it hits the cache
        self.in_call, self._closing_brace = True, ""
        self._emit(CallStart(call_id, name))

    def _end_call(self, closed: bool) -> None:
        """`closed` says whether the format's closing text was there. A model may end its turn without it."""
        if not closed and self._stream.cut and self._stream.ran_out:
            raise _CutError
        self._write(self._closing_brace)
        self._emit(CallEnd())
        self.in_call = False
        self._stream.start_recording()
