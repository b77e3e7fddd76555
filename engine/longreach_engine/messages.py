"""What crosses between the engine's process and its client."""

import math
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from longreach_engine.config import PAGE_SIZE
from longreach_engine.errors import RequestError

MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length", "error"]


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
    logprobs: int | None = None  # report each token's logprob, and this many likeliest tokens

    def __post_init__(self) -> None:
        ranges = {
            "max_tokens": (1, math.inf),
            "temperature": (0, 100),
            "top_p": (0, 1),
            "top_k": (-1, math.inf),
            "min_p": (0, 1),
            "seed": (-math.inf, math.inf),
            "logprobs": (0, MAX_LOGPROBS),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is None and name in ("max_tokens", "seed", "logprobs"):
                continue
            if name in ("max_tokens", "top_k", "seed", "logprobs") and not isinstance(value, int):
                raise RequestError(f"{name} must be a whole number, not {value!r}.", name)
            if not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"{name} must be {allowed}, not {value}.", name)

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
    """From the model's own distribution, before temperature and filters."""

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


@dataclass(frozen=True)
class Admission:
    """A request has got its pages for the first time."""

    prompt_tokens: int
    cached_tokens: int
    queue_seconds: float


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0  # held by sequences; pages that are only cached count as free


@dataclass(frozen=True)
class StepReport:
    """What happened since the last report."""

    outputs: list[Output] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    preemptions: int = 0
    load: Load = Load()


@dataclass(frozen=True)
class EngineInfo:
    """What the engine settled on at start-up."""

    folder: Path  # the checkpoint's files
    vocabulary: int
    eos_tokens: frozenset[int]
    window: int
    limit: int
    pages: int
    device: str
    dtype: str
    kernels: str

    @property
    def kv_tokens(self) -> int:
        return self.pages * PAGE_SIZE
