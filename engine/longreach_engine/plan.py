"""What the scheduler and the model runner exchange, as plain data: one step's plan, and its result."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from longreach_engine.messages import Logprobs, Sampling

MAX_SCORED_ROWS = 256  # prompt logprobs in one step, since each takes a whole row of logits

type ChunkKey = tuple[int, int]  # a request's id, and the position of the chunk's first token


@dataclass(frozen=True, slots=True)
class LogitsEdits:
    """What a request's logits processors do to one row of logits, in this order."""

    repeated_tokens: "array[int]"  # those under the repetition penalty
    biased_tokens: "array[int]"  # distinct tokens
    biases: "array[float]"  # what to add to each: `logit_bias`, the other penalties, and -inf for a ban
    grammar_bitmask: bytes | None  # a bit for each token, set if it is allowed


@dataclass(frozen=True, slots=True)
class Scoring:
    """A request for prompt logprobs."""

    targets: "array[int]"  # the prompt's next token, for each of the chunk's first rows
    top: int  # how many of the likeliest tokens to report too


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample one token. The same seed gives the same token from the same logits."""

    params: Sampling
    seed: int
    logits_edits: LogitsEdits | None = None


class Window(NamedTuple):
    """The entries that a sequence holds in one attention group."""

    first_span: int
    pages: "array[int]"  # of each entry in turn


class StateUpdate(NamedTuple):
    """Where a chunk reads its recurrent state, and where it writes it. Each state is a list of pages."""

    source: "array[int] | None"  # None at the sequence's start
    targets: "tuple[tuple[int, array[int]], ...]"  # after each of these positions, the last the chunk's end
    next_target: "array[int] | None" = None  # for the decode that `Chunk.decode_follows` announces


class GroupPages(NamedTuple):
    """A chunk's pages in the groups after the first (`layout.py`)."""

    windows: tuple[Window, ...]
    state: StateUpdate | None

    def of_next_decode(self) -> "GroupPages":
        if not self.state:
            return self
        position, source = self.state.targets[-1]
        assert self.state.next_target
        return self._replace(state=StateUpdate(source, ((position + 1, self.state.next_target),)))


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence whose KV this step computes: part of a prefill, or one decode."""

    request_id: int
    tokens: "array[int]"
    start: int  # the position of the first
    tier: int
    pages: "array[int]"  # the sequence's page table in the first group. Spans before its window are stale.
    sampling: SamplingMetadata | None  # set when the chunk reaches the sequence's end
    # For async scheduling: set if the next step will decode this sequence, unless a stop token is sampled.
    decode_follows: bool = False
    scoring: Scoring | None = None
    admitted_step: int = 0  # the step at which the sequence last got its pages
    is_draft: bool = False  # its one token is a draft of what the chunk before it will sample
    group_pages: GroupPages | None = None  # if the model has other groups

    @staticmethod
    def dummy(tokens: int, page: int = 0) -> "Chunk":
        """A chunk of no request, for warm-up and padding. It writes to one page."""
        sampling = SamplingMetadata(Sampling(), seed=0)
        return Chunk(-1, array("i", [0] * tokens), 0, 1, array("i", [page]), sampling)

    @property
    def key(self) -> ChunkKey:
        return self.request_id, self.start

    @property
    def num_logits(self) -> int:
        """How many of the last rows need logits."""
        return len(self.tokens) if self.scoring else int(self.sampling is not None)


type Plan = list[Chunk]


@dataclass(frozen=True, slots=True)
class SampledToken:
    token: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class StepResult:
    sampled: dict[ChunkKey, SampledToken | None]  # None for any chunk whose results were not finite
    seconds: float  # how long the step took
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by request id
    errors: dict[int, Exception] = field(default_factory=dict)  # what a request's chunks raised


class PageStorage(Protocol):
    """The cache's only access to KV: whole pages as bytes, in a backend's own layout.

    `read` and `write` may run on other threads during a step.
    """

    size: int  # of a page, in bytes

    def copy(self, source: int, target: int) -> None: ...

    def fence(self) -> None:
        """Order later writes after the steps already queued on the device, which may still touch a page."""

    def read(self, page: int) -> memoryview: ...

    def write(self, page: int, data: memoryview) -> None: ...
