"""One step's decision and its result, as plain data."""

from array import array
from dataclasses import dataclass

from longreach_engine.messages import Logprobs, Sampling


@dataclass(frozen=True, slots=True)
class Draw:
    """How to sample a token. The same seed gives the same token from the same logits."""

    sampling: Sampling
    seed: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, whose KV this step computes."""

    request_id: int
    tokens: "array[int]"
    start: int  # the position of the first
    tier: int
    pages: "array[int]"  # the sequence's page table
    draw: Draw | None  # set when the chunk reaches the sequence's end
    next_draw: Draw | None = None  # set if only a stop token can prevent a decode in the next step


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class Samples:
    by_request: dict[int, Sample | None]  # for each chunk with a draw; None if its logits were not finite
    seconds: float  # how long the step took


Plan = list[Chunk]
