"""One step's decision and its result, as plain data; and the one thing that the cache does to KV."""

from array import array
from dataclasses import dataclass, field
from typing import Protocol

from longreach_engine.messages import Logprobs, Sampling

MAX_SCORED_ROWS = 256  # in a step, since each is a row of logits


@dataclass(frozen=True, slots=True)
class Shaping:
    """Changes to the logits, in this order."""

    seen: "array[int]"  # tokens under the repetition penalty
    shifted: "array[int]"  # distinct tokens, and what to add to each
    shifts: "array[float]"
    allowed: bytes | None  # a bit for each token


@dataclass(frozen=True, slots=True)
class Scoring:
    targets: "array[int]"  # the prompt's next token, for each of the chunk's first rows
    top: int


@dataclass(frozen=True, slots=True)
class Draw:
    """How to sample a token. The same seed gives the same token from the same logits."""

    sampling: Sampling
    seed: int
    shaping: Shaping | None = None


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
    scoring: Scoring | None = None
    admitted: int = 0  # the step at which the sequence last got its pages
    guessed: bool = False  # its one token is a guess at what the chunk before it will draw

    @staticmethod
    def blank(tokens: int, page: int = 0) -> "Chunk":
        """Work of no request, for warming up and padding. It writes to one page."""
        return Chunk(-1, array("i", [0] * tokens), 0, 1, array("i", [page]), Draw(Sampling(), 0))

    @property
    def key(self) -> tuple[int, int]:
        return self.request_id, self.start

    @property
    def wanted(self) -> int:
        """How many of the last rows need logits."""
        return len(self.tokens) if self.scoring else int(self.draw is not None)


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class Samples:
    drawn: dict[tuple[int, int], Sample | None]  # by a chunk's key; None if its logits were not finite
    seconds: float  # how long the step took
    scores: dict[int, list[Logprobs]] = field(default_factory=dict)  # for each chunk with scoring


Plan = list[Chunk]


class PageMemory(Protocol):
    """Whole pages as bytes, in a backend's own layout. `read` and `write` may run beside a step."""

    size: int  # of a page

    def copy(self, source: int, target: int) -> None: ...

    def fence(self) -> None:
        """Make later writes follow the steps that are under way, which may yet touch a page."""

    def read(self, page: int) -> memoryview: ...

    def write(self, page: int, data: memoryview) -> None: ...
