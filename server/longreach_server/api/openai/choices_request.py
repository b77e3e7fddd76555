"""The request fields that completions and chat share, and that Responses lacks."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from longreach_engine import RequestError
from longreach_server.api.generation_request import GenerationRequest
from longreach_server.api.schema import JsonObject, Schema
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.generation import Job

MAX_N = 128
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that choice 1 of seed 0 differs from choice 0 of seed 1


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    definition: Annotated[JsonObject, Field(alias="schema")] = {"type": "object"}


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def answer_format(self) -> AnswerFormat | None:
        if self.type == "text":
            return None
        named = self.json_schema if self.type == "json_schema" else NamedSchema()
        if named is None:
            raise RequestError("response_format of type json_schema needs json_schema.", "response_format")
        return AnswerFormat("response_format", named.definition)


@dataclass(frozen=True)
class ReplyFields:
    """What writing a reply needs of its request. The request itself may be huge, so it is not kept."""

    n: int
    stream: bool
    stream_options: StreamOptions
    return_progress: bool
    return_token_ids: bool
    pins_prompt: bool


class ChoicesRequest(GenerationRequest):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    def reply_fields(self) -> ReplyFields:
        pins_prompt = bool(self.prompt_cache_options.ttl)
        return ReplyFields(
            self.n, self.stream, self.stream_options, self.return_progress, self.return_token_ids, pins_prompt
        )

    def for_each_choice(self, job: Job) -> list[Job]:
        jobs = [job, *[replace(job, extra_choice=True)] * (self.n - 1)]
        if self.seed is None:
            return jobs
        return [
            replace(each, sampling=replace(job.sampling, seed=self.seed + choice * _SEED_STRIDE))
            for choice, each in enumerate(jobs)
        ]
