"""The request fields that completions and chat share."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from longreach_engine import RequestError, Sampling
from longreach_server.api.errors import UnknownModelError
from longreach_server.generation import Job, Service, Truncation
from longreach_server.text.truncation import Prompt, prompt_budget


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is half of a surrogate pair, not valid Unicode") from None
    return text


Text = Annotated[str, AfterValidator(check_unicode)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(
        lambda value: [value] * bool(value) if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


class Schema(BaseModel):
    """Types are exact, null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Schema):
    model_config = ConfigDict(extra="allow")

    # Fields of other servers that would change the answer, with the values at which they do not.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "min_tokens": (0,),
        "response_format": ({"type": "text"},),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "prompt_logprobs": (),
        "structured_outputs": (),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        "truncate_prompt_tokens": (),
    }

    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncation: Truncation | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    def check(self, service: Service) -> None:
        if self.model not in (None, service.model):
            raise UnknownModelError(self.model or "", service.model)
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise RequestError(f"{name} is not supported with this value. Leave it out.", name)

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )

    def budget(self, service: Service, sampling: Sampling) -> int | None:
        if (self.truncation or service.truncation) == "disabled":
            return None
        return prompt_budget(service.engine.info.limit, sampling.max_tokens)

    def job(self, prompt: Prompt, sampling: Sampling, arrived: float, continues_text: bool) -> Job:
        namespace = () if self.cache_salt is None else (self.cache_salt,)
        return Job(prompt, sampling, self.stop, namespace, continues_text, self.skip_special_tokens, arrived)
