"""Telling a reply's reasoning, answer and tool calls apart, the same however its text is split."""

from dataclasses import dataclass

from longreach_server.chat.tool_calls import CallFormat, ToolCall, parse_calls
from longreach_server.text.detokenizer import partial_match_start

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ParserConfig:
    """What to look for in a reply. The default finds only an answer."""

    continues: bool = True  # the prompt's text, as opposed to opening a message
    may_reason: bool = False
    is_reasoning: bool = False  # the prompt has opened the reasoning already
    calls: CallFormat | None = None
    tools: frozenset[str] = frozenset()
    max_calls: int | None = None
    forced: bool = False  # what follows a call is then another that was cut short


@dataclass(frozen=True)
class ParsedText:
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class OutputParser:
    """Calls are held until the reply ends, so that one which does not parse can still be text."""

    def __init__(self, parser_config: ParserConfig) -> None:
        self._config, self._held = parser_config, ""
        self._call_text: list[str] | None = None
        self._may_reason, self._is_reasoning = parser_config.may_reason, parser_config.is_reasoning
        self._trim = parser_config.is_reasoning  # the blank lines after a reasoning tag
        self._answered = False

    def feed(self, text: str, final: bool) -> ParsedText:
        text, self._held, reasoning = self._held + text, "", ""
        if self._may_reason and not self._is_reasoning:
            opening = text.lstrip()
            if THINK.startswith(opening) and opening != THINK and not final:
                self._held = text
                return ParsedText()
            self._may_reason = False
            if opening.startswith(THINK):
                text, self._is_reasoning, self._trim = opening.removeprefix(THINK), True, True
        if self._is_reasoning:
            reasoning, text = self._until(END_THINK, self._trimmed(text), final)
            if not text:
                return ParsedText(reasoning=reasoning)
            text, self._may_reason, self._is_reasoning, self._trim = (
                text[len(END_THINK) :],
                False,
                False,
                True,
            )
        answer, calls = self._answer(self._trimmed(text), final)
        return ParsedText(answer, reasoning, calls)

    def _answer(self, text: str, final: bool) -> tuple[str, tuple[ToolCall, ...]]:
        form, answer = self._config.calls, ""
        if self._call_text is not None:
            self._call_text.append(text)
        elif form is None or (form.leads and self._answered):
            return text, ()
        elif not form.leads:
            answer, rest = self._until(form.opener, text, final)
            self._call_text = [rest] if rest else None
        elif text.lstrip().startswith(form.opener):
            self._call_text = [text]
        elif text.strip() or final:
            answer, self._answered = text, True
        else:
            self._held = text
        if not (final and form and self._call_text):
            return answer, ()
        calls, rest = parse_calls("".join(self._call_text), self._config.tools, form)
        if calls and self._config.forced:
            rest = ""
        return answer + rest, tuple(calls[: self._config.max_calls])

    def _until(self, marker: str, text: str, final: bool) -> tuple[str, str]:
        """The text before a marker, and from it on. What may be a marker's beginning is held."""
        if (at := text.find(marker)) >= 0:
            return text[:at], text[at:]
        safe = len(text) if final else partial_match_start(text, marker)
        self._held = text[safe:]
        return text[:safe], ""

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        return text
