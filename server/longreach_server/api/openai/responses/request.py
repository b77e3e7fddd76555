"""A Responses request, and the chat request that means the same."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, ValidationError

from longreach_engine import RequestError
from longreach_server.api.errors import explain
from longreach_server.api.openai.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    Content,
    Function,
    ToolChoice,
)
from longreach_server.api.schema import Body, Json, JsonObject, Schema, Text, at_most, list_or_scalar_tag
from longreach_server.settings import Truncation

# A chat's fields mean the same here, but for those that this API has in another form or lacks.
_CHAT_ONLY = {"n", "messages", "max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"}
_CHAT_ONLY |= {"logprobs", "top_logprobs", "return_token_ids", "stream_options"}
_EXTENSIONS = ChatRequest.model_fields.keys() - _CHAT_ONLY
_OWN_NAMES = {"messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}


class MessageItem(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Schema):
    call_id: Text
    name: Text
    arguments: Text


class ResultItem(Schema):
    call_id: Text
    output: Content


class ReasoningPart(Schema):
    text: Text


class ReasoningItem(Schema):
    content: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []


def _kind(item: Any) -> str:
    return f"as {item.get('type') or 'message'}" if isinstance(item, dict) else "as message"


Item = Annotated[
    Annotated[MessageItem, Tag("as message")]
    | Annotated[CallItem, Tag("as function_call")]
    | Annotated[ResultItem, Tag("as function_call_output")]
    | Annotated[ReasoningItem, Tag("as reasoning")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message="type should be message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool | None = None


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: Text | None = None
    definition: Annotated[JsonObject | None, Field(alias="schema")] = None


class TextOptions(Schema):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Schema):
    effort: Text | None = None


class ResponseRequest(Body):
    unsupported: ClassVar = ChatRequest.unsupported | {
        "n": (1,),
        "background": (False,),
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    }

    input: Annotated[
        Annotated[Text, Tag("as one")]
        | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), Tag("as list")],
        Discriminator(list_or_scalar_tag),
    ]
    instructions: Text | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice[FunctionTool] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    metadata: Annotated[dict[Text, Text], at_most(16)] = {}
    truncation: Truncation = "disabled"
    stream: bool = False

    def as_chat(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include cannot ask for logprobs here. Use /v1/chat/completions.", "include")
        choice, form, extra = self.tool_choice, self.text.format, self.model_extra or {}
        fields = {name: extra[name] for name in _EXTENSIONS if name in extra} | {
            **self.model_dump(include={"temperature", "top_p", "parallel_tool_calls", "truncation"}),
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": choice.model_dump()},
            "response_format": {"type": form.type, "json_schema": {"schema": form.definition}},
            "reasoning_effort": self.reasoning.effort,
        }
        try:
            return ChatRequest.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise RequestError(*explain({**fault, "loc": ("body", own_name(str(fault["loc"][0])))})) from None

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def assistant(still_without: str | None = None) -> Json:
            """One turn's reasoning, text and calls are separate items, and one message."""
            if not messages or messages[-1]["role"] != "assistant" or still_without in messages[-1]:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            match item:
                case MessageItem(role="assistant"):
                    assistant("content").update(item.model_dump())
                case MessageItem():
                    messages.append(item.model_dump())
                case ReasoningItem():
                    assistant("content")["reasoning"] = "".join(part.text for part in item.content) or None
                case CallItem():
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    assistant().setdefault("tool_calls", []).append(call)
                case ResultItem():
                    messages.append(
                        {"role": "tool", "tool_call_id": item.call_id, "content": item.model_dump()["output"]}
                    )
        return messages


def own_name(chat_field: str) -> str:
    return _OWN_NAMES.get(chat_field, chat_field)
