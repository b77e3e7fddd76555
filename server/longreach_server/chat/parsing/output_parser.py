"""Telling a reply's reasoning, answer and tool calls apart."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from longreach_server.chat.conversation import Tool
from longreach_server.chat.events import CallEnd, CallStart, Event, Reasoning, Text
from longreach_server.chat.formats import CallFormat, ReasoningFormat, is_marker, pieces
from longreach_server.chat.parsing.calls import CallParser
from longreach_server.chat.parsing.stream import SPACE, Parser, TextStream

_NEWLINES = re.compile(r"\n*")
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_HARMONY_ENDS)


@dataclass(frozen=True)
class ParserConfig:
    """What to look for in a reply. The default finds only text."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    parallel_calls: bool = True
    constrained: bool = False  # a grammar shapes the answer, so a call can only come in its place
    continues: bool = True  # the reply continues the prompt's text, and does not open a message

    @property
    def markers(self) -> set[str]:
        """The control tokens that the parser must see. Others are left out of the text."""
        if self.calls and self.calls.is_harmony:
            return set(_HARMONY_MARKERS)
        texts = [self.reasoning.open, self.reasoning.close] if self.reasoning else []
        if self.calls and self.tools:
            texts += self.calls.texts
        return {piece for text in texts for piece in pieces(text) if is_marker(piece)}


class OutputParser:
    def __init__(self, config: ParserConfig) -> None:
        self._config, self._stream = config, TextStream()
        self._events: list[Event] = []
        self._calls = (
            CallParser(self._stream, config.calls, config.tools, self._emit) if config.calls else None
        )
        self._held_space = ""  # at the end of the text so far: the template's own, if a marker follows
        self._trailing_calls_start: int | None = None  # of the calls that no text has followed
        self.completed_calls = 0
        self.in_reasoning = config.starts_in_reasoning
        self.stopped = False  # a second call began where only one is allowed
        is_harmony = config.calls and config.calls.is_harmony
        self._parser = self._harmony_reply() if is_harmony else self._reply()

    @property
    def in_call(self) -> bool:
        return bool(self._calls and self._calls.in_call and not self.stopped)

    def feed(self, text: str) -> list[Event]:
        """The events that this text completes."""
        self._stream.feed(text)
        next(self._parser, None)
        events, self._events = self._events, []
        return events

    def finish(self, text: str, cut: bool) -> list[Event]:
        """Feed the last text. `cut` says that a limit on length ended the reply."""
        self._stream.ended, self._stream.cut = True, cut
        return self.feed(text)

    def close(self) -> None:
        """Break the parser's reference cycles, since the server seldom collects garbage."""
        self._parser.close()
        self._calls = None

    def _reply(self) -> Parser[None]:
        reasoning = self._config.reasoning
        if reasoning and (self.in_reasoning or (yield from self._stream.accept(reasoning.open))):
            yield from self._reasoning(reasoning.close.strip())
        if self._calls and self._config.tools:
            yield from self._answer_with_calls(self._calls)
        else:
            yield from self._stream.pass_until((), self._emit_verbatim)

    def _reasoning(self, close: str) -> Parser[None]:
        stream, config = self._stream, self._config
        self.in_reasoning = True
        yield from stream.take_while(_NEWLINES)
        triggers = config.calls.triggers if config.calls and config.tools else []
        end = yield from stream.pass_until([close, *triggers], self._emit_reasoning)
        if end in triggers:  # a draft of a call, unless the model ends its turn without closing its reasoning
            rest, end = yield from stream.take_until([close])
            if end or stream.cut:
                self._emit_reasoning(rest)
            else:
                self._recover_calls(rest)
        if end:
            stream.take(len(close))
            self.in_reasoning = False
            yield from stream.take_while(_NEWLINES)
        self._held_space = ""

    def _recover_calls(self, text: str) -> None:
        """Emit the complete calls that end `text` as calls, and what comes before them as reasoning."""
        config = replace(self._config, reasoning=None, starts_in_reasoning=False, constrained=False)
        trial = OutputParser(replace(config, parallel_calls=True))
        trial.finish(text, cut=False)
        start = None if trial.in_call else trial._trailing_calls_start
        self._emit_reasoning(text[:start])
        if start is not None:
            for event in OutputParser(config).finish(text[start:], cut=False):
                self._emit(event)

    def _answer_with_calls(self, calls: CallParser) -> Parser[None]:
        stream, form = self._stream, self._config.calls
        assert form
        triggers = [] if self._config.constrained else form.triggers
        while True:
            if triggers:
                if not (yield from stream.pass_until(triggers, self._emit_text)):
                    break
            elif not (yield from self._at_call(form)):
                yield from stream.pass_until((), self._emit_text)
                break
            start, completed = stream.consumed, self.completed_calls
            leftover = yield from calls.parse()
            if self.completed_calls > completed and self._trailing_calls_start is None:
                self._trailing_calls_start = start
            if stream.cut and stream.ran_out and (form.triggers or self.completed_calls):
                return  # what is left is the beginning of a call
            self._emit_text(leftover if stream.consumed > start else stream.take(1))
            if not triggers and self.completed_calls == completed:
                yield from stream.pass_until((), self._emit_text)
                break
        if self._held_space and self._trailing_calls_start is None:
            self._emit(Text(self._held_space))

    def _at_call(self, form: CallFormat) -> Parser[bool]:
        self._emit_text((yield from self._stream.take_while(SPACE)))
        for opening in form.leading_openings:
            if (yield from self._stream.match(opening)) is not None:
                return not self._stream.ran_out
        return False

    def _harmony_reply(self) -> Parser[None]:
        """A series of messages, each with a header that names its channel and any tool that it calls."""
        stream, header = self._stream, "<|channel|>final"
        assert self._calls
        has_header = not self._config.continues
        while (yield from stream.peek()):
            if has_header:
                header, end = yield from stream.take_until(["<|message|>"])
                if not end:
                    if "<|" not in header and not stream.cut:  # the model did not use the format at all
                        self._emit(Text(header))
                    return
                stream.take(len(end))
            has_header = True
            recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", header)
            if recipient and recipient[1] in self._config.tools:
                yield from self._calls.parse_body(recipient[1])
                _, end = yield from stream.take_until(_HARMONY_ENDS)
            else:
                self.in_reasoning = "<|channel|>analysis" in header
                end = yield from stream.pass_until(_HARMONY_ENDS, self._emit_verbatim)
                self.in_reasoning = False
            stream.take(len(end or ""))

    def _emit_verbatim(self, text: str) -> None:
        self._emit(Reasoning(text) if self.in_reasoning else Text(text))

    def _emit_reasoning(self, text: str) -> None:
        if released := self._hold_trailing(text, "\n"):
            self._emit(Reasoning(released))

    def _emit_text(self, text: str) -> None:
        if released := self._hold_trailing(text, None):
            self._trailing_calls_start = None
            self._emit(Text(released))

    def _hold_trailing(self, text: str, characters: str | None) -> str:
        """Hold back the whitespace that ends a text. Returns the rest, after what was held before."""
        visible = text.rstrip(characters)
        if not visible:
            self._held_space += text
            return ""
        released, self._held_space = self._held_space + visible, text[len(visible) :]
        return released

    def _emit(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._held_space = ""
            self.stopped = self.stopped or (self.completed_calls > 0 and not self._config.parallel_calls)
        if not self.stopped:
            self._events.append(event)
            self.completed_calls += isinstance(event, CallEnd)
