"""How a model writes its reasoning and its tool calls. The parsers and the grammars both follow these."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from longreach_server.chat.conversation import ToolCall

# In a format's text, these stand for what differs from call to call.
CALL_ID, CALL_INDEX, CALL_NAME = PLACEHOLDERS = "\x00\x01\x02"

_MARKER = re.compile(r'<\|[^<>\s]+\|>|<[^<>\s="]+>|\[/?[A-Z_]+\]')
_PIECE = re.compile(rf"{_MARKER.pattern}|\w+|.", re.DOTALL)


def pieces(text: str) -> list[str]:
    """Split a text into markers, such as <think> or [ARGS], words, and single characters."""
    return _PIECE.findall(text)


def is_marker(piece: str) -> bool:
    return bool(_MARKER.fullmatch(piece))


@dataclass(frozen=True)
class ReasoningFormat:
    """Each text includes the whitespace that the template puts beside its marker."""

    open: str
    close: str

    def write(self, reasoning: str) -> str:
        return self.open + reasoning + self.close


@dataclass(frozen=True)
class ObjectArguments:
    """Arguments as JSON, or in a notation like it: Gemma 4's {key:<|"|>text<|"|>} or Python's (key=1)."""

    brackets: tuple[str, str] = ("{", "}")  # around the outermost object
    quote: str = '"'  # nothing is escaped inside one that is a marker
    is_json: bool = True  # otherwise keys are bare
    colon: str = ": "
    comma: str = ", "
    sorted_keys: bool = False

    def write(self, arguments: dict[str, Any]) -> str:
        if self.is_json:
            return json.dumps(arguments, ensure_ascii=False, separators=(self.comma, self.colon))
        return self.brackets[0] + self._write_members(arguments) + self.brackets[1]

    def write_value(self, value: Any) -> str:
        if not is_marker(self.quote):
            return json.dumps(value, ensure_ascii=False)
        match value:
            case str():
                return self.quote + value + self.quote
            case list():
                return f"[{self.comma.join(map(self.write_value, value))}]"
            case dict():
                return f"{{{self._write_members(value)}}}"
        return json.dumps(value)

    def _write_members(self, members: dict[str, Any]) -> str:
        keys = sorted(members, key=str.lower) if self.sorted_keys else members
        return self.comma.join(key + self.colon + self.write_value(members[key]) for key in keys)


@dataclass(frozen=True)
class TagArguments:
    """Each argument in tags, such as <parameter=key>value</parameter>. Strings are bare, the rest is JSON."""

    key_open: str
    before_string: str  # between a key and a value that is a string
    before_other: str  # between a key and any other value
    value_close: str
    separator: str = ""  # between one argument's `value_close` and the next one's `key_open`
    booleans: tuple[str, str] = ("false", "true")

    def write(self, arguments: dict[str, Any]) -> str:
        return self.separator.join(self._write_argument(*argument) for argument in arguments.items())

    def write_value(self, value: Any) -> str:
        if isinstance(value, bool):
            return self.booleans[value]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def _write_argument(self, key: str, value: Any) -> str:
        before = self.before_string if isinstance(value, str) else self.before_other
        return self.key_open + key + before + self.write_value(value) + self.value_close


@dataclass(frozen=True)
class JsonEnvelope:
    """Each call is one JSON object, which holds the tool's name beside its arguments."""

    open_marker: str  # empty if the JSON is bare
    close_marker: str
    name_key: str
    arguments_key: str


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are: open NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* close"""

    open: str
    middle: str
    arguments: ObjectArguments | TagArguments
    close: str
    between: str | None  # None if a turn has one call at most
    envelope: JsonEnvelope | None = None
    terminator: str = ""  # what ends a turn of calls, if that is not the usual end-of-turn token

    @property
    def is_harmony(self) -> bool:
        """Whether this is gpt-oss's format, in which a reply is a series of messages on channels."""
        return "<|channel|>" in self.open + self.middle and self.middle.endswith("<|message|>")

    @property
    def texts(self) -> list[str]:
        """Every fixed text in a call."""
        notation = [value for value in astuple(self.arguments) if isinstance(value, str)]
        return [self.open, self.middle, self.close, self.between or "", *notation]

    @property
    def openings(self) -> list[str]:
        """`open`, and each part of it that starts at a later tag, since models may omit an outer tag."""
        text = self.open.strip()
        return [text, *(text[tag.start() :] for tag in re.finditer(r"(?<=\s)<(?=\w+=)", text))]

    @property
    def triggers(self) -> list[str]:
        """The texts that start a call in mid-reply. With none, a call can only open the reply."""
        if self.envelope:
            return [self.envelope.open_marker] if self.envelope.open_marker else []
        return [opening for opening in map(_trigger_of, self.openings) if len(opening) > 2]

    @property
    def leading_openings(self) -> list[str]:
        """The texts that show, at the start of a reply, that it may be a call."""
        return self.triggers or (["{", "[{"] if self.envelope else self.openings)

    @property
    def description(self) -> str:
        if self.is_harmony:
            return "Harmony"
        if self.envelope:
            shape = "JSON"
        elif isinstance(self.arguments, TagArguments):
            shape = "key and value tags"
        else:
            shape = "a name and JSON" if self.arguments.is_json else "a name and bare keys"
        return f"{shape} after {self.triggers[0]}" if self.triggers else f"bare {shape}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        text = ""
        for index, call in enumerate(calls):
            opening = (self.between or self.close + self.open) if index else self.open
            values = dict(zip(PLACEHOLDERS, (call.id, str(index), call.name), strict=True))
            head = (opening + CALL_NAME + self.middle).translate(str.maketrans(values))
            text += head + self.arguments.write(call.arguments)
        return text + self.close.translate(str.maketrans(values))


def _trigger_of(opening: str) -> str:
    first = pieces(opening)[:1]
    return first[0] if first and is_marker(first[0]) else re.split(f"[{PLACEHOLDERS}]", opening)[0]


def json_calls(open_marker: str, close_marker: str, listed: bool) -> CallFormat:
    """Calls as {"name": ..., "arguments": ...}: all in one list, or each between markers of its own."""
    start, envelope = '{"name": "', JsonEnvelope(open_marker, close_marker, "name", "arguments")
    if listed:
        opening, close, between = f"{open_marker}[{start}", f"}}]{close_marker}", f"}}, {start}"
    else:
        opening, close = f"{open_marker}\n{start}", f"}}\n{close_marker}"
        between = f"{close}\n{opening}"
    return CallFormat(opening, '", "arguments": ', ObjectArguments(), close, between, envelope)


HERMES = json_calls("<tool_call>", "</tool_call>", listed=False)
THINK_TAGS = ReasoningFormat("<think>\n", "\n</think>\n")
