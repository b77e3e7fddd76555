"""The request fields that completions and chat share."""

import re
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, create_model

from longreach_engine import RequestError, Sampling
from longreach_engine.messages import MAX_KEEP_SECONDS
from longreach_server.api.context import RequestContext
from longreach_server.api.schema import Body, Json, JsonObject, Schema, Text, TokenIds, at_most
from longreach_server.chat.output_parser import ParserConfig
from longreach_server.generation import Job
from longreach_server.service import Service
from longreach_server.settings import Truncation
from longreach_server.text.truncation import Prompt, keep_last, prompt_budget

MAX_N = 128
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that choice 1 of seed 0 differs from choice 0 of seed 1
# The parameters of `Sampling` that requests have under the same names.
_SAMPLING_FIELDS: dict[str, Any] = {
    field.name: (field.metadata["bounds"].kind | None, None)
    for field in fields(Sampling)
    if field.metadata.get("http")
}

if TYPE_CHECKING:

    class _SamplingFields(Body):
        seed: int | None

else:
    _SamplingFields = create_model("SamplingFields", __base__=Body, **_SAMPLING_FIELDS)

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


class GenerationRequest(_SamplingFields):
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
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], at_most(4096)] = {}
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
    def prefill_only(self) -> bool:
        """Whether the request only fills the prefix cache, or scores its prompt."""
        return self.max_tokens == 0 or self.prompt_cache_options.prewarm

    def namespace(self, context: RequestContext) -> tuple[str, ...]:
        return (context.tenant,) if self.cache_salt is None else (context.tenant, self.cache_salt)

    def sampling(self, service: Service, **own: Any) -> Sampling:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.max_tokens == 0:
            given["max_tokens"] = 1
        own |= {
            "logit_bias": self.logit_bias,
            "ignore_eos": self.ignore_eos,
            "keep_seconds": self.prompt_cache_options.seconds,
        }
        return Sampling(
            **service.sampling_defaults | given, stop_token_ids=frozenset(self.stop_token_ids), **own
        )

    def budget(self, service: Service, sampling: Sampling) -> int | None:
        """None if the prompt must not be cut, or if the request has its own way to cut it."""
        scoring = sampling.prompt_logprobs is not None
        disabled = (self.truncation or service.settings.truncation) == "disabled"
        if scoring or disabled or self.truncate_prompt_tokens is not None:
            return None
        return prompt_budget(service.engine.info.limit, sampling.max_tokens)

    def truncate_tokens(self, service: Service, prompt: Prompt, sampling: Sampling) -> Prompt:
        if (count := self.truncate_prompt_tokens) is None:
            return prompt
        if count == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        return keep_last(
            prompt, count if count > 0 else prompt_budget(service.engine.info.limit, sampling.max_tokens)
        )

    def jobs(
        self, context: RequestContext, prompt: Prompt, sampling: Sampling, parser_config: ParserConfig
    ) -> list[Job]:
        """One for each of the n choices."""
        if self.prefill_only:  # the engine always samples one token, which the job throws away
            sampling = replace(sampling, max_tokens=1, min_tokens=0)
        job = Job(
            prompt,
            sampling,
            self.stop,
            self.namespace(context),
            self.skip_special_tokens,
            self.prefill_only,
            parser_config,
        )
        jobs = [job, *[replace(job, extra_choice=True)] * (self.n - 1)]
        if self.seed is None:
            return jobs
        seeds = (self.seed + choice * _SEED_STRIDE for choice in range(self.n))
        return [
            replace(job, sampling=replace(sampling, seed=seed)) for job, seed in zip(jobs, seeds, strict=True)
        ]
