"""The grammar of a whole reply: free reasoning, and then an answer or calls in the model's own format."""

from dataclasses import dataclass

from longreach_server.chat.conversation import Tool
from longreach_server.chat.formats import CALL_NAME, CallFormat
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.chat.grammars.arguments import arguments_grammar
from longreach_server.chat.grammars.lark import Lark
from longreach_server.chat.parsing.output_parser import ParserConfig

MAX_CALLS = 16
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_HARMONY_ANSWER = "<|channel|>final<|message|>"
# gpt-oss usually names the tool after the channel, though its template names it before.
_HARMONY_CALL = "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"


@dataclass(frozen=True)
class ReplyGrammar:
    """It allows only replies that a parser with the same `config` reads as intended."""

    config: ParserConfig
    answer: AnswerFormat | None
    must_call: bool
    thinking_budget: int | None
    end_token: int | None  # one that ends a turn, though the engine's grammar matcher does not know it

    def write(self, lark: Lark) -> str:
        form = self.config.calls
        assert form
        answer_start = lark.format_text(_HARMONY_ANSWER if form.is_harmony else "")
        if self.must_call or self.answer:
            options = [self._calls(lark, form.open)] if self.config.tools else []
            if self.answer and not self.must_call:
                options.append(f"{answer_start} {self.answer.grammar(lark)}")
        else:
            options = self._free_answer_or_calls(lark, form, answer_start)
        return f"{self._reasoning(lark)} {lark.one_of(options)}"

    def _reasoning(self, lark: Lark) -> str:
        if not (reasoning := self.config.reasoning):
            return ""
        if self.thinking_budget == 0:
            rest = lark.format_text(reasoning.close)
        else:
            before, marker, after = reasoning.close.partition(reasoning.close.strip())
            thought = lark.text_then(
                lark.text_without([marker]), marker, self.thinking_budget, padding=before
            )
            rest = f"{thought} {lark.format_text(after)}"
        if self.config.starts_in_reasoning:
            return rest
        return f"({lark.format_text(reasoning.open.rstrip())} {rest})?"

    def _free_answer_or_calls(self, lark: Lark, form: CallFormat, answer_start: str) -> list[str]:
        """The text may not spell what starts a call or reasoning, which would escape the grammar."""
        has_tools, reasoning = bool(self.config.tools), self.config.reasoning
        triggers = form.triggers if has_tools and not form.is_harmony else []
        openings = [reasoning.open.strip()] if reasoning else []
        if has_tools and not form.triggers:
            openings += filter(None, form.leading_openings)
        text = lark.text_without(triggers, openings)
        end = "" if self.end_token is None else f"<[{self.end_token}]>?"
        options = [f"{answer_start} {text} {end}"]
        if triggers:
            after_trigger = form.open.partition(triggers[0])[2]
            options.append(f"{lark.text_then(text, triggers[0])} {self._calls(lark, after_trigger)}")
        elif has_tools:
            options.append(self._calls(lark, form.open))
        return options

    def _calls(self, lark: Lark, opening: str) -> str:
        form = self.config.calls
        assert form
        arguments = {name: self._arguments(lark, form, tool) for name, tool in self.config.tools.items()}

        def call(middle: str) -> str:
            heads = {name: lark.format_text(name + middle.replace(CALL_NAME, name)) for name in arguments}
            return lark.one_of(f"{heads[name]} {arguments[name]}" for name in arguments)

        first, more = call(form.middle), ""
        if form.between is not None and self.config.parallel_calls:
            more = f"({lark.format_text(form.between)} {first}){{0,{MAX_CALLS - 1}}}"
        options = [f"{lark.format_text(opening)} {first} {more} {lark.format_text(form.close)}"]
        if form.is_harmony:
            options.append(f"{lark.format_text(_HARMONY_CALL[0])} {call(_HARMONY_CALL[1])}")
        return lark.one_of(options)

    def _arguments(self, lark: Lark, form: CallFormat, tool: Tool) -> str:
        is_enforced = tool.strict or self.must_call or self.answer
        return arguments_grammar(
            lark, form.arguments, (tool.parameters or _NO_PARAMETERS) if is_enforced else {}
        )
