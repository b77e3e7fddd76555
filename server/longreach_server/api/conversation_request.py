"""What Chat, Responses and Messages requests share. Each translates itself to the neutral conversation."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Discriminator, Field, Tag

from longreach_engine import RequestError
from longreach_server.api.context import RequestContext
from longreach_server.api.generation_request import GenerationRequest
from longreach_server.api.json_size import check_values
from longreach_server.api.schema import Json, JsonObject, Schema, Text, check_json, list_or_scalar_tag
from longreach_server.chat.conversation import Conversation, Message, Tool
from longreach_server.chat.reply_plan import ReplyOptions
from longreach_server.generation import Job
from longreach_server.service import Service
from longreach_server.settings import RESERVED_TEMPLATE_VARIABLES

MAX_MESSAGES, MAX_TOOLS = 16_384, 512

ToolName = Annotated[Text, Field(pattern=r"^[\w.-]{1,128}$")]


class ContentPart(Schema):
    """A part of a message. Only those with text can go into a prompt."""

    type: Annotated[Text, Field(max_length=64)]
    text: Text | None = None
    refusal: Text | None = None


Content = Annotated[
    Annotated[Text, Tag("as one")]
    | Annotated[list[ContentPart], Field(fail_fast=True, max_length=MAX_MESSAGES), Tag("as list")],
    Discriminator(list_or_scalar_tag),
]


def non_text_part(kind: str, from_tool: bool, field: str = "messages") -> str:
    """A tool's image becomes a note, since an agent cannot take it back. A user's is refused."""
    if not from_tool:
        raise RequestError(f"This server is text only, but {field} has a part of type {kind!r}.", field)
    return f"[{'An image' if 'image' in kind else 'A file'} was left out: this model reads text only.]"


def text_of(content: str | list[ContentPart], from_tool: bool = False, field: str = "messages") -> str:
    if isinstance(content, str):
        return content
    texts = (part.refusal if part.text is None else part.text for part in content)
    return "\n".join(
        non_text_part(part.type, from_tool, field) if text is None else text
        for part, text in zip(content, texts, strict=True)
    )


def parse_arguments(text: str) -> Json:
    """Arguments that a model wrote badly are kept as text, so that it can see its mistake and retry."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := check_json(json.loads(text or "{}")), dict):
            return arguments
    return {"invalid_json": text}


def effort_variables(effort: str | None) -> Json:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


class ConversationRequest(GenerationRequest, ABC):
    unsupported: ClassVar = GenerationRequest.unsupported | {
        "echo": (False,),
        **dict.fromkeys(("chat_template", "documents"), ()),
    }
    own_field_names: ClassVar[dict[str, str]] = {}  # for the fields that errors name as Chat does

    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    thinking_token_budget: Annotated[int, Field(ge=0, le=1 << 24)] | None = None

    @abstractmethod
    def neutral_messages(self) -> list[Message]: ...

    @abstractmethod
    def neutral_tools(self) -> list[Tool]: ...

    @abstractmethod
    def template_variables(self, defaults: Json) -> Json:
        """The server's default variables, with what this API's own fields say of reasoning."""

    @abstractmethod
    def reply_options(self) -> ReplyOptions: ...

    def arguments_as_text(self) -> Iterable[str]:
        """The arguments of past calls that `neutral_messages` will parse."""
        return ()

    def conversation(self, service: Service) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            problem = "continue_final_message and add_generation_prompt exclude each other."
            raise RequestError(problem, "continue_final_message")
        if reserved := RESERVED_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        check_values(self.arguments_as_text(), "the arguments of tool calls", "messages")
        if not (messages := self.neutral_messages()):
            raise RequestError("The conversation is empty. It needs at least one message.", "messages")
        return Conversation(
            messages,
            self.neutral_tools(),
            self.template_variables(service.settings.chat_template_kwargs) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )

    def tokenize(self, context: RequestContext) -> Sequence[int]:
        """The whole prompt, untruncated."""
        return context.service.template.encode_array(
            self.conversation(context.service), self.namespace(context)
        )

    def build_job(self, context: RequestContext, **own_sampling: Any) -> Job:
        """This renders, tokenizes and compiles, so call it off the event loop."""
        service, namespace = context.service, self.namespace(context)
        sampling, options = self.sampling(service, **own_sampling), self.reply_options()
        options = replace(options, answer=self.answer_format(options.answer))
        if self.thinking_token_budget is not None:
            options = replace(options, thinking_budget=self.thinking_token_budget)
        conversation = self.conversation(service)
        prompt = service.chat_truncator.fit(conversation, self.budget(service, sampling), namespace)
        profile = service.template.profile(conversation)
        plan = service.reply_planner.plan(profile, conversation, options, prompt.tokens, namespace)
        stop_token_ids = sampling.stop_token_ids.union(() if self.ignore_eos else plan.stop_token_ids)
        sampling = replace(sampling, grammar=plan.grammar, stop_token_ids=stop_token_ids)
        return self.job(context, prompt, sampling, plan.parser_config)

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            error.field = self.own_field_names.get(error.field or "", error.field)
            raise
