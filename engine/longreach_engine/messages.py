"""The messages between the engine's process and its client."""

import math
from array import array
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from longreach_engine.config import PAGE_SIZE, CheckpointInfo
from longreach_engine.errors import EngineError, RequestError
from longreach_engine.memory_path import AnyPath
from longreach_engine.positions.tiers import Tiers

MAX_LOGPROBS = 20
MAX_KEEP_SECONDS = 24 * 3600
HEARTBEAT_SECONDS = 1

type FinishReason = Literal["stop", "length"]
MissCause = Literal["new", "evicted", "state", "tier", "scoring"]


@dataclass(frozen=True)
class Bounds:
    """The values that a numeric sampling parameter takes."""

    kind: type[int] | type[float]
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: object) -> None:
        is_number = isinstance(value, int) or (self.kind is float and isinstance(value, float))
        if is_number and self.low <= value <= self.high:  # type: ignore[operator]
            return
        wanted = "a whole number" if self.kind is int else "a number"
        if self.high < math.inf:
            wanted += f" from {self.low} to {self.high}"
        elif self.low > -math.inf:
            wanted += f" of at least {self.low}"
        raise RequestError(f"{name} must be {wanted}, not {value!r}.", name)


def _number(default: float | None, bounds: Bounds, http: bool = True) -> Any:
    """With `http`, the HTTP API has a field of the same name and meaning, which it derives from this one."""
    return field(default=default, metadata={"bounds": bounds, "http": http})


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. The filters apply in the order min_p, top_k, top_p."""

    max_tokens: int | None = _number(None, Bounds(int, 1))  # the reply also ends at the limit
    temperature: float = _number(1.0, Bounds(float, 0, 100))  # 0 is greedy
    top_p: float = _number(1.0, Bounds(float, 0, 1))
    top_k: int = _number(0, Bounds(int, -1))  # 0 or -1 keeps all
    min_p: float = _number(0.0, Bounds(float, 0, 1))
    seed: int | None = _number(None, Bounds(int))
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = _number(0, Bounds(int, 0))  # until then, stop tokens are banned
    presence_penalty: float = _number(0.0, Bounds(float, -2, 2))  # on the reply's tokens
    frequency_penalty: float = _number(0.0, Bounds(float, -2, 2))  # on the reply's tokens
    repetition_penalty: float = _number(1.0, Bounds(float, 0.01, 100))  # on the prompt's tokens too
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in a form that llguidance reads; the reply ends when it is complete
    # Report each token's logprob, and this many of the likeliest tokens. Prompt logprobs bypass the cache.
    logprobs: int | None = _number(None, Bounds(int, 0, MAX_LOGPROBS), http=False)
    prompt_logprobs: int | None = _number(None, Bounds(int, 0, MAX_LOGPROBS), http=False)
    priority: int = _number(0, Bounds(int))  # the lower runs first, and preempts the higher
    keep_seconds: float = _number(0, Bounds(float, 0, MAX_KEEP_SECONDS), http=False)  # pin the prompt's pages

    def __post_init__(self) -> None:
        for parameter in fields(self):
            value = getattr(self, parameter.name)
            if "bounds" in parameter.metadata and value is not parameter.default:
                parameter.metadata["bounds"].check(parameter.name, value)
        for name in ("stop_token_ids", "logit_bias"):
            if not all(isinstance(token, Integral) for token in getattr(self, name)):
                raise RequestError(f"The token ids in {name} must be whole numbers.", name)
        if not isinstance(self.grammar, str | None):
            raise RequestError(f"grammar must be a string, not a {type(self.grammar).__name__}.", "grammar")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias must have values from -100 to 100.", "logit_bias")
        if self.min_tokens > (self.max_tokens or math.inf):
            raise RequestError(f"min_tokens, {self.min_tokens}, is more than max_tokens.", "min_tokens")
        if self.min_tokens and self.grammar:
            raise RequestError(
                "min_tokens cannot be used with a grammar, which decides where the reply ends.", "min_tokens"
            )

    def stop_tokens(self, eos_tokens: frozenset[int]) -> frozenset[int]:
        return frozenset(self.stop_token_ids).union(() if self.ignore_eos else eos_tokens)

    @property
    def greedy(self) -> bool:
        """Whether only the likeliest token can be sampled. A tinier temperature would overflow."""
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p == 0


@dataclass(frozen=True)
class Request:
    id: int
    prompt: "array[int]"
    sampling: Sampling
    namespace: tuple[str, ...] = ()  # cached pages are shared only within one; it begins with the tenant


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Logprobs:
    """From the model's own distribution, before penalties, temperature and filters."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


@dataclass(frozen=True)
class Output:
    """One generated token. The last of a reply has a finish reason."""

    request_id: int
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int  # how much of the prompt came from the cache
    rope_scale: float  # the RoPE scaling factor under which this token was computed
    prompt_logprobs: tuple[Logprobs, ...] = ()  # on the first output: for each prompt token but the first
    kept_tokens: int = 0  # how much of the prompt is pinned for `keep_seconds`


@dataclass(frozen=True)
class Failure:
    """The end of a request that could not be finished."""

    request_id: int
    error: EngineError


@dataclass(frozen=True)
class Heartbeat:
    """The engine is idle, or is getting on with its steps."""


@dataclass(frozen=True)
class Progress:
    """How far a prompt's prefill has come."""

    request_id: int
    computed: int  # tokens, the cached ones included
    cached_tokens: int


@dataclass(frozen=True)
class Admission:
    """A request's first move from the waiting queue to the running one, with its prefix cache hits."""

    request_id: int
    prompt_tokens: int
    hits: dict[str, int]  # tokens, by the level of the cache that had them
    misses: dict[MissCause, int]  # the other tokens, by why they missed
    saved_seconds: float  # an estimate of what computing the hits would have taken
    queue_seconds: float

    @property
    def cached_tokens(self) -> int:
        return sum(self.hits.values())


@dataclass(frozen=True)
class SchedulerStats:
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0  # held by sequences
    pages_cached: int = 0  # held by no sequence, and evictable
    pages_pinned: int = 0  # of either kind, under a request's `keep_seconds`
    level_bytes: dict[str, int] = field(default_factory=dict)  # in use in each lower level


@dataclass(frozen=True)
class StepReport:
    """One step's outputs and statistics."""

    outputs: list[Output] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    preemptions: int = 0
    tier_changes: int = 0  # replies that grew into the next tier, whose KV is recomputed
    draft_tokens: int = 0  # proposed by n-gram speculation
    accepted_draft_tokens: int = 0
    evictions: list[float] = field(default_factory=list)  # for each evicted page, seconds since its last use
    stats: SchedulerStats = field(default_factory=SchedulerStats)


@dataclass(frozen=True)
class EngineInfo:
    """What the engine chose at start-up."""

    folder: AnyPath  # the checkpoint's files
    vocabulary: int  # the number of logits
    eos_tokens: frozenset[int]
    tiers: Tiers
    limit: int  # on prompt plus reply: vLLM's max_model_len
    pages: int  # in the KV cache
    device: str
    dtype: str
    kernels: str
    kv_dtype: str = "auto"
    page_bytes: int = 0
    levels: tuple[str, ...] = ("memory",)  # of the cache
    page_size: int = PAGE_SIZE  # tokens
    ranks: int = 1
    async_scheduling: bool = False  # whether the runner starts a decode before it is planned
    adapter_folder: Path | None = None

    @property
    def checkpoint(self) -> CheckpointInfo:
        return CheckpointInfo(tuple(filter(None, (self.adapter_folder, self.folder))), self.vocabulary)

    @property
    def window(self) -> int:
        return self.tiers.window

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.page_size
