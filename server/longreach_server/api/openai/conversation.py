"""A chat request, and how it becomes jobs. Chat, Responses and /tokenize all come through here."""

import json
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AliasChoices, Discriminator, Field, Tag, field_validator, model_validator

from longreach_engine import RequestError
from longreach_engine.messages import MAX_LOGPROBS
from longreach_server.api.context import RequestContext
from longreach_server.api.openai.fields import GenerationRequest
from longreach_server.api.schema import JsonObject, Schema, Text, check_json, list_or_scalar_tag
from longreach_server.chat import grammar
from longreach_server.chat.output_parser import ParserConfig
from longreach_server.chat.template import Message, Rendering
from longreach_server.chat.tool_calls import BARE_JSON
from longreach_server.generation import Job

MAX_MESSAGES, MAX_TOOLS = 16_384, 512
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

ToolName = Annotated[Text, Field(pattern=r"^[\w.-]{1,128}$")]


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text"]
    text: Text


Content = Annotated[
    Annotated[Text, Tag("as one")]
    | Annotated[list[TextPart], Field(fail_fast=True, max_length=MAX_MESSAGES), Tag("as list")],
    Discriminator(list_or_scalar_tag),
]


class FunctionCall(Schema):
    name: Text
    arguments: Any

    @field_validator("arguments", mode="before", json_schema_input_type=str)
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        """The API carries JSON text, and templates expect the object."""
        try:
            return check_json(json.loads(arguments or "{}"))
        except (TypeError, RecursionError, json.JSONDecodeError):
            raise ValueError("Input should be a string of JSON") from None


class PastCall(Schema):
    id: Text
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: Text | None = None
    reasoning_content: Text | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True, max_length=MAX_TOOLS)] = []
    tool_call_id: Text | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude=set() if self.tool_calls else {"tool_calls"})
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        return message | {"role": "system" if self.role == "developer" else self.role}


class Function(Schema):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None


class Tool(Schema):
    type: Literal["function"]
    function: Function


_Named = TypeVar("_Named")
ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("as word")] | Annotated[_Named, Tag("as tool")],
    Discriminator(lambda choice: "as word" if isinstance(choice, str) else "as tool"),
]


class ChatRequest(GenerationRequest):
    unsupported: ClassVar = GenerationRequest.unsupported | {
        "echo": (False,),
        "functions": ([],),
        "modalities": (["text"],),
        **dict.fromkeys(("chat_template", "audio", "web_search_options", "documents"), ()),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice[Tool] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Text | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _prefer_the_newer_name(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def build_jobs(self, context: RequestContext) -> list[Job]:
        """This tokenizes and compiles, so call it off the event loop."""
        service, template = context.service, context.service.template
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        callable_tools = self._callable_tools()
        rules = self._grammar(callable_tools, context)
        sampling = self.sampling(
            service, logprobs=self.top_logprobs if self.logprobs else None, grammar=rules
        )
        prompt = service.chat_truncator.fit(
            self.for_template(), self.budget(service, sampling), self.rendering(context)
        )
        parser_config = ParserConfig(
            may_reason=template.reasons and not rules,
            is_reasoning=template.opens_reasoning(prompt.tokens) and not rules,
            calls=None if not callable_tools else BARE_JSON if rules else template.call_format,
            tools=frozenset(function.name for function in callable_tools),
            max_calls=None if self.parallel_tool_calls else 1,
            forced=bool(rules),
            continues=self.continue_final_message,
        )
        return self.jobs(context, self.truncate_tokens(service, prompt, sampling), sampling, parser_config)

    def for_template(self) -> list[Message]:
        return [message.for_template() for message in self.messages]

    def rendering(self, context: RequestContext) -> Rendering:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt exclude each other.",
                "continue_final_message",
            )
        effort = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none",
        }
        return Rendering(
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            variables=(effort if self.reasoning_effort else {}) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            namespace=self.namespace(context),
        )

    def _callable_tools(self) -> list[Function]:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions and choice not in ("none", "auto"):
            raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        return [] if choice == "none" else functions

    def _grammar(self, functions: list[Function], context: RequestContext) -> str | None:
        schema, forced = self.response_format.required_schema(), self.tool_choice not in ("none", "auto")
        if functions and (forced or schema is not None):
            parameters = {function.name: function.parameters or _NO_PARAMETERS for function in functions}
            several = self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)
            write, field = (
                partial(grammar.for_calls, parameters, several, None if forced else schema),
                "tools",
            )
        elif schema is not None:
            write, field = partial(grammar.for_schema, schema), "response_format"
        else:
            return None
        if self.continue_final_message:
            raise RequestError(
                "continue_final_message cannot be used under a grammar.", "continue_final_message"
            )
        return grammar.checked(write, field, context.service.tokenizer, self.namespace(context))
