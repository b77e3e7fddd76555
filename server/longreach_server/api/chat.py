"""POST /v1/chat/completions"""

import json
import time
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from longreach_engine import RequestError
from longreach_engine.messages import MAX_LOGPROBS
from longreach_server.api.fields import GenerationRequest, Schema, Text, check_unicode
from longreach_server.api.reply import Json, Reply, token_label
from longreach_server.generation import Piece, Service
from longreach_server.text.template import Message
from longreach_server.text.tokenizer import Tokenizer

router = APIRouter()


class TextPart(Schema):
    type: Literal["text"]
    text: Text


class FunctionCall(Schema):
    name: Text
    arguments: Any

    @field_validator("arguments", mode="before", json_schema_input_type=str)
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        """The API carries JSON text, and templates expect the object."""
        try:
            parsed = json.loads(arguments or "{}")
            check_unicode(json.dumps(parsed, ensure_ascii=False))
        except (TypeError, RecursionError, json.JSONDecodeError):
            raise ValueError("Input should be a string of JSON") from None
        return parsed


class ToolCall(Schema):
    id: Text
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[Text, Tag("as text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("as parts")],
        Discriminator(lambda content: "as parts" if isinstance(content, list) else "as text"),
    ] = ""
    name: Text | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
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


class ChatRequest(GenerationRequest):
    unsupported: ClassVar = GenerationRequest.unsupported | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "continue_final_message": (False,),
        "chat_template": (),
        "chat_template_kwargs": ({},),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0


class _Format:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def content(self, text: str, streamed: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None} if first else {"content": text}
        return {"delta" if streamed else "message": message}

    def logprobs(self, pieces: list[Piece]) -> Json:
        entries = []
        for piece in pieces:
            logprobs = piece.output.logprobs
            assert logprobs
            top = [self._entry(*ranked) for ranked in logprobs.top]
            entries.append(self._entry(piece.output.token, logprobs.chosen) | {"top_logprobs": top})
        return {"content": entries, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(self._tokenizer.token_bytes(token))
        return {"token": token_label(self._tokenizer, token), "logprob": logprob, "bytes": spelling}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
    arrived = time.monotonic()
    service: Service = http.app.state.service
    body.check(service)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    sampling = body.sampling(
        body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
    )
    messages = [message.for_template() for message in body.messages]
    fit = partial(service.truncator.fit_chat, messages, body.budget(service, sampling))
    prompt = await service.prepare(fit, len(await http.body()))
    return Reply(
        service, body, body.job(prompt, sampling, arrived, continues_text=False), _Format(service.tokenizer)
    )
