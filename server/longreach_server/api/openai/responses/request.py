"""A Responses request."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, override

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from longreach_engine import RequestError
from longreach_server.api.conversation_request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    ConversationRequest,
    ToolName,
    effort_variables,
    parse_arguments,
    text_of,
)
from longreach_server.api.openai.chat_request import ToolChoice
from longreach_server.api.openai.responses.tools import AnyTool, FlatTool, flat_name, flatten
from longreach_server.api.schema import Json, JsonObject, Schema, Text, at_most, list_or_scalar_tag
from longreach_server.chat.conversation import Message, Tool, ToolCall, merge_messages
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.chat.reply_plan import ReplyOptions
from longreach_server.settings import Truncation


class MessageItem(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def neutral(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role, text_of(self.content, field="input")
        )


class CallItem(Schema):
    call_id: Text
    name: Text
    namespace: Text | None = None
    arguments: Text = ""
    input: Text | None = None  # a custom tool's, in place of arguments

    def neutral(self) -> Message:
        arguments = parse_arguments(self.arguments) if self.input is None else {"input": self.input}
        return Message(
            "assistant", calls=(ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments),)
        )


class ResultItem(Schema):
    call_id: Text
    output: Content

    def neutral(self) -> Message:
        return Message("tool", text_of(self.output, from_tool=True), call_id=self.call_id)


class ReasoningItem(Schema):
    content: Content = ""
    summary: Content = ""

    def neutral(self) -> Message:
        return Message("assistant", reasoning=text_of(self.content or self.summary, field="input"))


_ITEM_TAGS = {
    "message": "as message",
    "reasoning": "as reasoning",
    **dict.fromkeys(("function_call", "custom_tool_call"), "as call"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "as result"),
}


def _item_tag(item: Any) -> str | None:
    return _ITEM_TAGS.get(str(item.get("type") or "message")) if isinstance(item, dict) else "as message"


Item = Annotated[
    Annotated[MessageItem, Tag("as message")]
    | Annotated[CallItem, Tag("as call")]
    | Annotated[ResultItem, Tag("as result")]
    | Annotated[ReasoningItem, Tag("as reasoning")],
    Discriminator(
        _item_tag,
        custom_error_type="item_type",
        custom_error_message=f"type should be one of {', '.join(_ITEM_TAGS)}",
    ),
]


class NamedTool(Schema):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: Text | None = None
    definition: Annotated[JsonObject | None, Field(alias="schema")] = None

    def answer_format(self) -> AnswerFormat | None:
        schema = self.definition if self.type == "json_schema" else None
        return (
            None
            if self.type == "text"
            else AnswerFormat("text", {"type": "object"} if schema is None else schema)
        )


class TextOptions(Schema):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Schema):
    effort: Text | None = None


class ResponseRequest(ConversationRequest):
    unsupported: ClassVar = ConversationRequest.unsupported | {
        "background": (False,),
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    }
    own_field_names: ClassVar = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}

    input: Annotated[
        Annotated[Text, Tag("as one")]
        | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), Tag("as list")],
        Discriminator(list_or_scalar_tag),
    ]
    instructions: Text | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice[NamedTool] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    metadata: Annotated[dict[Text, Text], at_most(16)] = {}
    truncation: Truncation = "disabled"

    @model_validator(mode="after")
    def _use_own_name(self) -> Self:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return self

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("Logprobs are not available here. Use /v1/chat/completions")
        return include

    @cached_property
    def flat_tools(self) -> list[FlatTool]:
        flat = flatten(self.tools)
        if len(flat) > MAX_TOOLS:
            raise RequestError(f"With its namespaces, tools has more than the limit of {MAX_TOOLS}.", "tools")
        return flat

    @override
    def arguments_as_text(self) -> Iterable[str]:
        items = [] if isinstance(self.input, str) else self.input
        return (item.arguments for item in items if isinstance(item, CallItem))

    @override
    def neutral_messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", self.input)]
        turns: list[list[Message]] = []  # an assistant's reasoning, text and calls are separate items
        has_calls = False
        for part in (item.neutral() for item in self.input):
            last = turns[-1][-1] if turns else None
            if (
                last
                and last.role == part.role == "assistant"
                and (has_calls or part.calls or not last.content)
            ):
                turns[-1].append(part)
                has_calls = has_calls or bool(part.calls)
            else:
                turns.append([part])
                has_calls = bool(part.calls)
        return [*messages, *map(merge_messages, turns)]

    @override
    def neutral_tools(self) -> list[Tool]:
        return [flat.tool for flat in self.flat_tools]

    @override
    def template_variables(self, defaults: Json) -> Json:
        return defaults | effort_variables(self.reasoning.effort)

    @override
    def reply_options(self) -> ReplyOptions:
        options = ReplyOptions(
            parallel_calls=self.parallel_tool_calls, answer=self.text.format.answer_format()
        )
        if isinstance(self.tool_choice, str):
            return replace(options, tool_choice=self.tool_choice)
        return replace(
            options,
            tool_choice="required",
            only_tool=flat_name(self.tool_choice.namespace, self.tool_choice.name),
        )
