"""The fields that every generating endpoint takes, mostly under vLLM's names, and the job that they make."""

import re
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, create_model

from longreach_engine import ContextOverflowError, RequestError, Sampling
from longreach_engine.messages import MAX_KEEP_SECONDS
from longreach_server.api.context import RequestContext
from longreach_server.api.schema import Body, JsonObject, Schema, Text, TokenIds, at_most
from longreach_server.chat.grammars.answers import AnswerFormat
from longreach_server.chat.parsing.output_parser import ParserConfig
from longreach_server.generation import Job
from longreach_server.service import Service
from longreach_server.settings import Truncation
from longreach_server.text.truncation import Prompt, keep_last, prompt_budget

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}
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
        lambda value: ([value] if value else []) if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]
ChoiceList = Annotated[list[Text], Field(min_length=1, fail_fast=True)]


class CacheOptions(Schema):
    ttl: Annotated[str, Field(max_length=8)] | None = None
    prewarm: bool = False

    @property
    def seconds(self) -> int:
        if self.ttl is None:
            return 0
        given = re.fullmatch(r"([0-9]+)([smh])", self.ttl)
        seconds = int(given[1]) * _SECONDS_PER_UNIT[given[2]] if given else 0
        if not 0 < seconds <= MAX_KEEP_SECONDS:
            advice = f"ttl is {self.ttl!r}; use a time such as 90s, 30m or 12h, of at most 24h."
            raise RequestError(advice, "prompt_cache_options")
        return seconds


class StructuredOutputs(Schema):
    model_config = ConfigDict(extra="forbid")

    json_schema: Annotated[JsonObject | None, Field(alias="json")] = None
    json_object: bool = False
    regex: Text | None = None
    choice: ChoiceList | None = None


class GenerationRequest(_SamplingFields):
    """A sampling field that is None takes the checkpoint's default, or else the engine's."""

    unsupported: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
        "bad_words": ([],),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "grammar", "guided_grammar"), ()),
    }

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], at_most(4096)] = {}
    stop: Stops = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=4096)] = []
    ignore_eos: bool = False
    structured_outputs: Annotated[StructuredOutputs, at_most(64)] = StructuredOutputs()
    guided_json: JsonObject | None = None  # these three are vLLM's older names for the above
    guided_regex: Text | None = None
    guided_choice: ChoiceList | None = None
    skip_special_tokens: bool = True
    return_progress: bool = False
    stream: bool = False
    truncation: Truncation | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: Annotated[Text, Field(max_length=1024)] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    def namespace(self, context: RequestContext) -> tuple[str, ...]:
        return (context.tenant,) if self.cache_salt is None else (context.tenant, self.cache_salt)

    def answer_format(self, own: AnswerFormat | None) -> AnswerFormat | None:
        """The one constraint on the answer. `own` comes from the API's own field for that."""
        outputs = self.structured_outputs
        candidates = (
            AnswerFormat("structured_outputs", schema=outputs.json_schema),
            AnswerFormat("structured_outputs", schema={"type": "object"} if outputs.json_object else None),
            AnswerFormat("structured_outputs", regex=outputs.regex),
            AnswerFormat("structured_outputs", choices=outputs.choice),
            AnswerFormat("guided_json", schema=self.guided_json),
            AnswerFormat("guided_regex", regex=self.guided_regex),
            AnswerFormat("guided_choice", choices=self.guided_choice),
            own,
        )
        given = [each for each in candidates if each and each != AnswerFormat(each.field)]
        if len(given) > 1:
            problem = (
                f"Only one constraint on the answer is allowed, but {given[0].field} has another beside it."
            )
            raise RequestError(problem, given[0].field)
        return given[0] if given else None

    def sampling(self, service: Service, **own: Any) -> Sampling:
        """`own` has the parameters that only some endpoints set."""
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.max_tokens == 0:
            given["max_tokens"] = 1
        return Sampling(
            **service.sampling_defaults | given | own,
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            logit_bias=self.logit_bias,
            keep_seconds=self.prompt_cache_options.seconds,
        )

    def budget(self, service: Service, sampling: Sampling) -> int | None:
        """The prompt's budget. None if it must not be truncated, or if the request says how to do that."""
        scoring = sampling.prompt_logprobs is not None
        disabled = (self.truncation or service.settings.truncation) == "disabled"
        if scoring or disabled or self.truncate_prompt_tokens is not None:
            return None
        return prompt_budget(service.engine.info.limit, sampling.max_tokens)

    def job(self, context: RequestContext, prompt: Prompt, sampling: Sampling, config: ParserConfig) -> Job:
        if (count := self.truncate_prompt_tokens) == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        limit = context.service.engine.info.limit
        if count is not None:
            prompt = keep_last(prompt, count if count > 0 else prompt_budget(limit, sampling.max_tokens))
        if len(prompt.tokens) >= limit:  # the engine would say so too, but only once every prompt is built
            raise ContextOverflowError(len(prompt.tokens), limit)
        prefill_only = self.max_tokens == 0 or self.prompt_cache_options.prewarm
        if prefill_only:  # the engine always samples one token, which the job throws away
            sampling = replace(sampling, max_tokens=1, min_tokens=0)
        namespace = self.namespace(context)
        return Job(prompt, sampling, self.stop, namespace, self.skip_special_tokens, prefill_only, config)
