"""The request fields that completions and chat share."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from longreach_engine import RequestError, Sampling
from longreach_engine.messages import MAX_KEEP_SECONDS
from longreach_server.api.guard import Visit
from longreach_server.api.schema import Body, Json, JsonObject, Schema, Text, TokenIds, at_most
from longreach_server.chat.output_parser import Reading
from longreach_server.generation import Job
from longreach_server.service import Service, Truncation
from longreach_server.text.truncation import Prompt, keep_last, prompt_budget

MAX_N = 128
_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps the choices under one seed apart from those under the next
_PASSED_ON = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "priority"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(
        lambda value: [value] * bool(value) if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CacheOptions(Schema):
    ttl: Annotated[str, Field(max_length=8)] | None = None
    prewarm: bool = False

    @property
    def seconds(self) -> int:
        if self.ttl is None:
            return 0
        given = re.fullmatch(r"([0-9]+)([smh])", self.ttl)
        if (
            not given
            or not 0 < (seconds := int(given[1]) * {"s": 1, "m": 60, "h": 3600}[given[2]]) <= MAX_KEEP_SECONDS
        ):
            advice = f"ttl is {self.ttl!r}; use a time such as 90s, 30m or 12h, of at most 24h."
            raise RequestError(advice, "prompt_cache_options")
        return seconds


class NamedSchema(Schema):
    definition: Annotated[JsonObject, Field(alias="schema")] = {"type": "object"}


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format of type json_schema needs json_schema.", "response_format")
        return self.json_schema.definition


class GenerationRequest(Body):
    """A sampling field that is None takes the checkpoint's default, or else the engine's."""

    unsupported: ClassVar = {
        "best_of": (1,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
        "bad_words": ([],),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "structured_outputs", "grammar"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    }

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], at_most(4096)] = {}
    seed: int | None = None
    priority: int | None = None
    stop: Stops = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=4096)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_progress: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncation: Truncation | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: Annotated[Text, Field(max_length=1024)] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    @property
    def silent(self) -> bool:
        """Whether the prompt is only to be read."""
        return self.max_tokens == 0 or self.prompt_cache_options.prewarm

    def namespace(self, visit: Visit) -> tuple[str, ...]:
        return (visit.tenant,) if self.cache_salt is None else (visit.tenant, self.cache_salt)

    def sampling(self, service: Service, **own: Any) -> Sampling:
        given = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        if self.max_tokens == 0:
            given["max_tokens"] = 1
        own |= {"logit_bias": self.logit_bias, "keep_seconds": self.prompt_cache_options.seconds}
        return Sampling(**service.defaults | given, stop_token_ids=frozenset(self.stop_token_ids), **own)

    def budget(self, service: Service, sampling: Sampling) -> int | None:
        """None if the prompt must not be cut, or if the request has its own way to cut it."""
        scoring = sampling.prompt_logprobs is not None
        disabled = (self.truncation or service.settings.truncation) == "disabled"
        if scoring or disabled or self.truncate_prompt_tokens is not None:
            return None
        return prompt_budget(service.engine.info.limit, sampling.max_tokens)

    def cut(self, service: Service, prompt: Prompt, sampling: Sampling) -> Prompt:
        if (count := self.truncate_prompt_tokens) is None:
            return prompt
        if count == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        return keep_last(
            prompt, count if count > 0 else prompt_budget(service.engine.info.limit, sampling.max_tokens)
        )

    def jobs(self, visit: Visit, prompt: Prompt, sampling: Sampling, reading: Reading) -> list[Job]:
        """One for each of the n choices."""
        if self.silent:  # the engine draws a token from any prompt, which the job ignores
            sampling = replace(sampling, max_tokens=1, min_tokens=0)
        job = Job(
            prompt,
            sampling,
            self.stop,
            self.namespace(visit),
            self.skip_special_tokens,
            self.silent,
            reading,
        )
        jobs = [job, *[replace(job, repeat=True)] * (self.n - 1)]
        if self.seed is None:
            return jobs
        seeds = (self.seed + choice * _SEED_STRIDE for choice in range(self.n))
        return [
            replace(job, sampling=replace(sampling, seed=seed)) for job, seed in zip(jobs, seeds, strict=True)
        ]
