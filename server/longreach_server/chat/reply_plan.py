"""Deciding how a chat's reply is constrained and parsed, from what the request asks and the template does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from longreach_engine import RequestError
from longreach_server.chat.conversation import Conversation, Tool
from longreach_server.chat.formats import ReasoningFormat
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.chat.grammars.lark import build_grammar
from longreach_server.chat.grammars.reply import ReplyGrammar
from longreach_server.chat.parsing.output_parser import ParserConfig
from longreach_server.chat.templates.probes import Profile
from longreach_server.text.tokenizer import Tokenizer

_PROMPT_TAIL = 32  # tokens, enough to hold a generation prompt's reasoning markers


@dataclass(frozen=True)
class ReplyOptions:
    """What a request asks of its reply, in any API."""

    tool_choice: Literal["none", "auto", "required"] = "auto"
    only_tool: str | None = None  # with "required": the one to call, once
    parallel_calls: bool = True
    answer: AnswerFormat | None = None
    thinking_budget: int | None = None  # tokens


@dataclass(frozen=True)
class ReplyPlan:
    parser_config: ParserConfig
    grammar: str | None
    stop_token_ids: frozenset[int]  # besides the model's own


@dataclass(frozen=True)
class ReplyPlanner:
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]  # those that the engine knows

    def plan(
        self,
        profile: Profile,
        conversation: Conversation,
        options: ReplyOptions,
        prompt: Sequence[int],
        namespace: tuple[str, ...],
    ) -> ReplyPlan:
        """This may compile a grammar, so call it off the event loop."""
        tools, must_call = _callable_tools(conversation.tools, options), options.tool_choice == "required"
        state = self._reasoning_state(profile.reasoning, conversation, prompt)
        config = ParserConfig(
            reasoning=None if state == "closed" else profile.reasoning,
            starts_in_reasoning=state == "open",
            calls=profile.call_format,
            tools=tools,
            parallel_calls=options.parallel_calls and not options.only_tool,
            constrained=must_call or bool(options.answer),
            continues=conversation.continue_final_message,
        )
        terminator = self.tokenizer.added_ids.get(profile.call_format.terminator) if tools else None
        stop_token_ids = frozenset(() if terminator is None else (terminator,))

        expects_reasoning = profile.reasons or conversation.variables.get("enable_thinking") is True
        expects_reasoning = expects_reasoning or options.thinking_budget is not None
        has_budget = options.thinking_budget is not None and config.reasoning
        if not (config.constrained or has_budget or any(tool.strict for tool in tools.values())):
            return ReplyPlan(config, None, stop_token_ids)
        if conversation.continue_final_message:
            problem = (
                "continue_final_message cannot be used with a schema, a strict or forced call, or a budget."
            )
            raise RequestError(problem, "continue_final_message")
        if not expects_reasoning and state != "open":
            config = replace(config, reasoning=None)
        end_token = None if self.tokenizer.eos in self.eos_tokens else self.tokenizer.eos
        grammar = ReplyGrammar(config, options.answer, must_call, options.thinking_budget, end_token)
        field = options.answer.field if options.answer and not tools else "tools"
        return ReplyPlan(
            config, build_grammar(grammar.write, field, self.tokenizer, namespace), stop_token_ids
        )

    def _reasoning_state(
        self, reasoning: ReasoningFormat, conversation: Conversation, prompt: Sequence[int]
    ) -> Literal["open", "closed", "unstarted"]:
        """A generation prompt may open the reasoning, or close it at once to turn thinking off."""
        opener, closer = reasoning.open.strip(), reasoning.close.strip()
        final = conversation.messages[-1]
        if conversation.continue_final_message and final.content:
            return "open" if final.content.rfind(opener) > final.content.rfind(closer) else "closed"
        tail_bytes = b"".join(map(self.tokenizer.token_bytes, prompt[-_PROMPT_TAIL:]))
        tail = tail_bytes.decode(errors="replace").rstrip()
        if tail.endswith(opener):
            return "open"
        is_empty = tail.removesuffix(closer).rstrip().endswith(opener)
        return "closed" if is_empty else "unstarted"


def _callable_tools(tools: list[Tool], options: ReplyOptions) -> dict[str, Tool]:
    if options.tool_choice == "none":
        return {}
    by_name = {tool.name: tool for tool in tools if options.only_tool in (None, tool.name)}
    if options.tool_choice == "required" and not by_name:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    return by_name
