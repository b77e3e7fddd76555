"""What crosses between the engine's process and its client."""

import math
from array import array
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Literal

from longreach_engine.config import PAGE_SIZE
from longreach_engine.errors import RequestError
from longreach_engine.positions.tiers import Tiers

MAX_LOGPROBS = 20
MAX_KEEP_SECONDS = 24 * 3600

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, -math.inf, math.inf),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "keep_seconds": (float, 0, MAX_KEEP_SECONDS),
    "priority": (int, -math.inf, math.inf),
}

FinishReason = Literal["stop", "length", "error"]
MissCause = Literal["new", "evicted", "tier", "scoring"]


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens and when to stop. Filters apply in the order min_p, top_k, top_p."""

    max_tokens: int | None = None  # a ceiling; the reply also ends at the limit
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all
    min_p: float = 0.0
    seed: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = 0  # until then, no token that would stop the reply is drawn
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # and this one the prompt's too
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in a form that llguidance reads; the reply ends when it is complete
    logprobs: int | None = None  # report each token's logprob, and this many likeliest tokens
    prompt_logprobs: int | None = None  # the same for the prompt, which is then computed afresh
    priority: int = 0  # the lower is admitted first, and preempted last
    keep_seconds: float = 0  # hold the prompt's pages in the cache for this long

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(Sampling, name) is None:
                continue
            if not (isinstance(value, int if kind is int else int | float) and low <= value <= high):
                span = f" of at least {low}" if high == math.inf else f" from {low} to {high}"
                wanted = f"a {'whole ' * (kind is int)}number{span * (low > -math.inf)}"
                raise RequestError(f"{name} must be {wanted}, not {value!r}.", name)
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
                "min_tokens cannot be kept under a grammar, which decides the end.", "min_tokens"
            )

    def stop_tokens(self, eos_tokens: frozenset[int]) -> frozenset[int]:
        return frozenset(self.stop_token_ids).union(() if self.ignore_eos else eos_tokens)

    @property
    def greedy(self) -> bool:
        """Whether only the likeliest token can be drawn. Dividing by a tinier temperature overflows."""
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p == 0


@dataclass(frozen=True)
class Request:
    id: int
    prompt: "array[int]"
    sampling: Sampling
    namespace: tuple[str, ...] = ()  # requests share cached pages only within one namespace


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
    rope_scale: float  # under which this token was computed
    prompt_logprobs: tuple[Logprobs, ...] = ()  # on the first output: for each prompt token but the first
    kept_tokens: int = 0  # how much of the prompt is held for `keep_seconds`


@dataclass(frozen=True)
class Progress:
    """How far a prompt has been read."""

    request_id: int
    computed: int  # tokens, the cached ones included
    cached_tokens: int


@dataclass(frozen=True)
class Admission:
    """A request has got its pages for the first time."""

    request_id: int
    prompt_tokens: int
    hits: dict[str, int]  # tokens, by the level of the cache that had them
    misses: dict[MissCause, int]  # the other tokens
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
    pages_cached: int = 0  # held by none, but kept for a later hit
    pages_pinned: int = 0  # of either kind, under a request's `keep_seconds`
    level_bytes: dict[str, int] = field(default_factory=dict)  # in use in each lower level


@dataclass(frozen=True)
class StepReport:
    """What happened since the last report."""

    outputs: list[Output] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    preemptions: int = 0
    tier_changes: int = 0  # replies that grew into the next tier, and so start over
    draft_tokens: int = 0  # tokens that were run before they were drawn
    accepted_draft_tokens: int = 0
    evictions: list[float] = field(default_factory=list)  # seconds since each page's last use
    load: SchedulerStats = field(default_factory=SchedulerStats)


@dataclass(frozen=True)
class EngineInfo:
    """What the engine settled on at start-up."""

    folder: Path  # the checkpoint's files
    vocabulary: int
    eos_tokens: frozenset[int]
    tiers: Tiers
    limit: int
    pages: int
    device: str
    dtype: str
    kernels: str
    kv_dtype: str = "auto"
    page_bytes: int = 0
    levels: tuple[str, ...] = ("memory",)  # of the cache
    page_size: int = PAGE_SIZE  # tokens
    ranks: int = 1
    async_scheduling: bool = False  # whether the runner starts a decode before it is planned

    @property
    def window(self) -> int:
        return self.tiers.window

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.page_size
