"""Keeping a client's text from becoming control tokens, whatever a template does to that text.

Before rendering, the characters that can begin or end a control token are swapped for stand-ins, which no
filter changes. Afterwards they are swapped back, and every control token that holds one is escaped.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from longreach_engine import RequestError
from longreach_server.chat.conversation import Conversation, Tool
from longreach_server.chat.formats import ReasoningFormat
from longreach_server.text.cancellation import stop_if_cancelled
from longreach_server.text.tokenizer import Tokenizer, first_characters_of

_STAND_INS = range(0x3400, 0x4DC0)  # rare CJK characters: printable, and without case
_STAND_IN = re.compile(f"[{chr(_STAND_INS[0])}-{chr(_STAND_INS[-1])}]")
_SLICE = 1 << 16  # characters that are searched at once
_ESCAPED_STAND_IN = re.compile(r"\\u([34][0-9a-f]{3})", re.IGNORECASE)

_DELETED_SWITCH = re.compile(r"""replace\(\s*["'](/\w+)["']""")  # such as SmolLM3's /no_think
_PATH_BEFORE, _WORD_AFTER = re.compile(r"(/[\w.-]*|<)\Z"), re.compile(r"[\w/-]|\.\w")

_Change = Callable[[str], object]


class ReservedTokens:
    """The tokens that only the template may write: control tokens, and the markers that it uses."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], reasoning: ReasoningFormat, source: str
    ) -> None:
        spellings = {*tokenizer.control_spellings, *markers}
        self.reasoning_markers = reasoning.open.strip(), reasoning.close.strip()
        plain_text = [each for each in self.reasoning_markers if not tokenizer.spells_added_token(each)]
        self.markers, self.splitter = [*markers, *plain_text], tokenizer.splitter
        switches = sorted(set(_DELETED_SWITCH.findall(source)), key=len, reverse=True)
        self.switches = re.compile("|".join(switches)) if switches else None
        self.starts = first_characters_of(spellings)
        self.edges = {edge for text in spellings for edge in (text[0], text[-1]) if not edge.isspace()}
        self.edges -= {text[-1] for text in spellings if text[-1].isalnum()}
        self.inner_texts = {text[1:-1].lower() for text in spellings if len(text) > 2}
        self.longest = max(map(len, spellings), default=0)


class Mask:
    """The stand-ins for one conversation."""

    def __init__(self, reserved: ReservedTokens, conversation: Conversation, template_text: str) -> None:
        self._reserved = reserved
        texts = [template_text]
        _map_conversation(conversation, texts.append, texts.append)
        self._unused = _unused_characters(texts)
        self._stand_ins: dict[str, str] = {}
        self._edges = [(edge, self._stand_in(edge)) for edge in sorted(reserved.edges)]
        self._markers = [(self._mask(marker), marker) for marker in reserved.markers]
        self.tag = self._stand_in("")  # one more character that the conversation does not contain

    def apply(self, conversation: Conversation) -> Conversation:
        return _map_conversation(conversation, self._mask, self._mask_all_but_markers)

    def unmask(self, rendered: str) -> str:
        """The prompt's text, or any part of it, escaped for the tokenizer."""
        if "\\u" in rendered:  # a template may have written JSON in ASCII
            for stand_in in self._stand_ins.values():
                rendered = rendered.replace(json.dumps(stand_in)[1:-1], stand_in)
        text = rendered
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character or stand_in)
        if text == rendered:
            return text
        starts = self._reserved.starts

        def escape_if_typed(start: re.Match[str]) -> str:
            is_the_templates = starts.match(rendered, start.start())
            return start[0] if is_the_templates else start[0] + self._reserved.splitter

        return starts.sub(escape_if_typed, text)

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            self._stand_ins[character] = next(self._unused)
        return self._stand_ins[character]

    def _mask(self, text: str) -> str:
        if len(text) <= self._reserved.longest and text.strip().lower() in self._reserved.inner_texts:
            last = text.rstrip()[-1]  # a template may put the brackets around it, as in <{{ key }}>
            text = self._stand_in(last).join(text.rsplit(last, 1))
        if self._reserved.switches:
            text = self._mask_false_switches(self._reserved.switches, text)
        for edge, stand_in in self._edges:
            text = text.replace(edge, stand_in)
        return text

    def _mask_false_switches(self, switches: re.Pattern[str], text: str) -> str:
        """In /home/me/thinkpad, the template must not find /think."""
        masked, done = io.StringIO(), 0  # `sub` would hold an object for every match
        for match in switches.finditer(text):
            stop_if_cancelled()
            start, end = match.span()
            if _WORD_AFTER.match(text, end) or _PATH_BEFORE.search(text, max(0, start - 64), start):
                masked.write(text[done:start] + self._stand_in("/"))
                done = start + 1
        return masked.getvalue() + text[done:] if done else text

    def _mask_all_but_markers(self, text: str) -> str:
        """The model's own turns may hold markers such as <think>, which templates look for.

        A text that only mentions a reasoning marker keeps it masked, or a template would cut it there.
        """
        opener, closer = self._reserved.reasoning_markers
        holds_reasoning = text.lstrip().startswith(opener) or f"{closer}\n" in text
        text = self._mask(text)
        for masked, marker in self._markers:
            if holds_reasoning or marker not in (opener, closer):
                text = text.replace(masked, marker)
        return text


def _map_conversation(
    conversation: Conversation, change: _Change, change_assistants: _Change
) -> Conversation:
    """Apply a change to every string that the client sent."""
    others, own = partial(_map_strings, change), partial(_map_strings, change_assistants)
    messages = [each.map_text(own if each.role == "assistant" else others) for each in conversation.messages]
    tools = [Tool(*others([tool.name, tool.description, tool.parameters])) for tool in conversation.tools]
    variables = {name: others(value) for name, value in conversation.variables.items()}
    return replace(conversation, messages=messages, tools=tools, variables=variables)


def _map_strings(change: _Change, value: Any) -> Any:
    match value:
        case str():
            return value and change(value)
        case list():
            return [_map_strings(change, item) for item in value]
        case dict():
            return {change(key): _map_strings(change, item) for key, item in value.items()}
    return value


def _unused_characters(texts: list[str]) -> Iterator[str]:
    used: set[int] = set()
    for text in texts:
        stop_if_cancelled()
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE + len("uXXXX")]
            if "\\" in part:
                used.update(int(digits, 16) for digits in _ESCAPED_STAND_IN.findall(part))
            if not part.isascii():
                used.update(map(ord, _STAND_IN.findall(part)))
    yield from (chr(code) for code in _STAND_INS if code not in used)
    raise RequestError(
        "The messages use nearly every character from U+3400 to U+4DBF. Use fewer.", "messages"
    )
