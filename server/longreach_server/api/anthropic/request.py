"""A Messages request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self, override

from pydantic import Field, model_validator

from longreach_server.api.anthropic.blocks import (
    Blocks,
    Cacheable,
    CacheControl,
    PlainBlock,
    PlainBlocks,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from longreach_server.api.conversation_request import MAX_MESSAGES, MAX_TOOLS, ConversationRequest, ToolName
from longreach_server.api.generation_request import CacheOptions, Stops
from longreach_server.api.schema import Json, JsonObject, Schema, Text
from longreach_server.chat.conversation import Message, Tool, ToolCall, join_texts
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.chat.reply_plan import ReplyOptions
from longreach_server.settings import Truncation

# Claude Code's first system block. It varies and means nothing to a model, so it would only void the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class InputMessage(Schema):
    role: Literal["system", "user", "assistant"]
    content: Blocks

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        wrong = ToolResultBlock if self.role == "assistant" else ToolUseBlock | ThinkingBlock
        if any(isinstance(block, wrong) for block in self.content):
            raise ValueError(
                "tool_use and thinking blocks are the assistant's, and tool_result blocks the user's"
            )
        return self

    def neutral(self) -> Iterator[Message]:
        blocks = self.content
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        yield from (Message("tool", result.as_text(), call_id=result.tool_use_id) for result in results)
        text = "\n".join(block.as_text() for block in blocks if isinstance(block, PlainBlock))
        reasoning = join_texts(*(block.as_text() for block in blocks if isinstance(block, ThinkingBlock)))
        calls = (
            ToolCall(each.id, each.name, each.input) for each in blocks if isinstance(each, ToolUseBlock)
        )
        if text or not results:
            yield Message(self.role, text, reasoning, tuple(calls))


class ToolDefinition(Cacheable):
    type: Text = "custom"  # any other is one that Anthropic defines, such as web search, and is left out
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject | None = None
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("A choice of type tool needs a name")
        return self


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, le=1 << 24)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    definition: Annotated[JsonObject, Field(alias="schema")]


class OutputConfig(Schema):
    effort: Text | None = None
    format: OutputFormat | None = None


class KeptTurns(Schema):
    value: Annotated[int, Field(ge=1)] | None = None  # None keeps all


class ClearThinking(Schema):
    type: Annotated[str, Field(pattern="^clear_thinking_")]
    keep: KeptTurns | Literal["all"] = KeptTurns(value=1)


class ContextManagement(Schema):
    edits: Annotated[list[ClearThinking], Field(max_length=1)] = []

    def apply(self, messages: list[Message]) -> list[Message]:
        keep = self.edits[0].keep if self.edits else "all"
        if isinstance(keep, str) or keep.value is None:
            return messages
        turn_starts = [index for index, message in enumerate(messages) if message.role == "user"]
        first_kept = min(turn_starts[-keep.value - (messages[-1].role == "user") :], default=0)
        return [replace(message, reasoning="") for message in messages[:first_kept]] + messages[first_kept:]


class MessagesRequest(ConversationRequest):
    unsupported: ClassVar = ConversationRequest.unsupported | {"mcp_servers": ([],), "container": ()}

    messages: Annotated[list[InputMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: PlainBlocks = []
    stop_sequences: Stops = []
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    cache_control: CacheControl | None = None
    truncation: Truncation = "disabled"  # this API's clients compact their own history

    @model_validator(mode="after")
    def _set_shared_fields(self) -> Self:
        self.stop = self.stop_sequences or self.stop
        last = self.messages[-1]
        if last.role == "assistant" and all(isinstance(block, PlainBlock) for block in last.content):
            self.continue_final_message = True
        blocks = [
            *self.system,
            *self.tools,
            *(block for message in self.messages for block in message.content),
        ]
        controls = filter(None, [self.cache_control, *(block.cache_control for block in blocks)])
        if (ttls := {control.ttl for control in controls}) and not self.prompt_cache_options.ttl:
            ttl = "1h" if "1h" in ttls else "5m"
            self.prompt_cache_options = CacheOptions(ttl=ttl, prewarm=self.prompt_cache_options.prewarm)
        return self

    @override
    def neutral_messages(self) -> list[Message]:
        system = join_texts(*(_without_billing_header(block.as_text()) for block in self.system))
        turns = self.context_management.apply(
            [each for message in self.messages for each in message.neutral()]
        )
        return [Message("system", system), *turns] if system else turns

    @override
    def neutral_tools(self) -> list[Tool]:
        own = [tool for tool in self.tools if tool.type == "custom"]
        return [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own]

    @override
    def template_variables(self, defaults: Json) -> Json:
        """Thinking is off unless asked for. The server's default decides what the request leaves open."""
        mode = self.thinking.type if self.thinking else None
        variables = {"enable_thinking": mode == "adaptive"} | defaults
        if mode in ("enabled", "disabled"):
            variables["enable_thinking"] = mode == "enabled"
        return variables | (
            {"reasoning_effort": self.output_config.effort} if self.output_config.effort else {}
        )

    @override
    def reply_options(self) -> ReplyOptions:
        choice, form = self.tool_choice, self.output_config.format
        return ReplyOptions(
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            answer=AnswerFormat("output_config", form.definition) if form else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
