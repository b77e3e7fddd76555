"""A Chat Completions request."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, Self, TypeVar, override

from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from longreach_engine import RequestError
from longreach_engine.messages import MAX_LOGPROBS
from longreach_server.api.context import RequestContext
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
from longreach_server.api.openai.choices_request import ChoicesRequest
from longreach_server.api.openai.size_limits import bound_reply, check_prompts
from longreach_server.api.schema import Json, JsonObject, Schema, Text
from longreach_server.chat.conversation import Message, Tool, ToolCall, join_texts
from longreach_server.chat.reply_plan import ReplyOptions
from longreach_server.generation import Job


class FunctionCall(Schema):
    name: Text
    arguments: Text = ""


class PastCall(Schema):
    id: Text
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: Text | None = None
    reasoning_content: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True, max_length=MAX_TOOLS)] = []
    tool_call_id: Text | None = None
    refusal: Text = ""
    function_call: None = None  # the form that tool_calls replaced, which is refused

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"A {self.role} message cannot have tool_calls")
        return self

    def neutral(self) -> Message:
        calls = (
            ToolCall(each.id, each.function.name, parse_arguments(each.function.arguments))
            for each in self.tool_calls
        )
        return Message(
            "system" if self.role == "developer" else self.role,
            join_texts(text_of(self.content, from_tool=self.role == "tool"), self.refusal),
            self.reasoning_content if self.role == "assistant" else "",
            tuple(calls),
            self.tool_call_id,
            self.name,
        )


class Function(Schema):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    def neutral(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Schema):
    type: Literal["function"]
    function: Function


_Named = TypeVar("_Named")
ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("as word")] | Annotated[_Named, Tag("as tool")],
    Discriminator(lambda choice: "as word" if isinstance(choice, str) else "as tool"),
]


class ChatRequest(ChoicesRequest, ConversationRequest):
    unsupported: ClassVar = ConversationRequest.unsupported | {
        "functions": ([],),
        "modalities": (["text"],),
        **dict.fromkeys(("audio", "web_search_options"), ()),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice[FunctionTool] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Text | None = None

    @model_validator(mode="after")
    def _prefer_the_newer_name(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @override
    def arguments_as_text(self) -> Iterable[str]:
        return (call.function.arguments for message in self.messages for call in message.tool_calls)

    @override
    def neutral_messages(self) -> list[Message]:
        return [message.neutral() for message in self.messages]

    @override
    def neutral_tools(self) -> list[Tool]:
        return [tool.function.neutral() for tool in self.tools]

    @override
    def template_variables(self, defaults: Json) -> Json:
        return defaults | effort_variables(self.reasoning_effort)

    @override
    def reply_options(self) -> ReplyOptions:
        answer = self.response_format.answer_format()
        if isinstance(self.tool_choice, str):
            return ReplyOptions(self.tool_choice, None, self.parallel_tool_calls, answer)
        return ReplyOptions("required", self.tool_choice.function.name, answer=answer)

    def build_jobs(self, context: RequestContext) -> list[Job]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        job = self.build_job(context, logprobs=self.top_logprobs if self.logprobs else None)
        check_prompts(jobs := self.for_each_choice(job))
        return bound_reply(jobs, context.service.engine.info.limit, self.stream, prompts_returned_by=None)
