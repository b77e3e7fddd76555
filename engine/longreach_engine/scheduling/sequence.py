"""A request's state inside the engine."""

import math
import secrets
import time
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from longreach_engine.cache.page_table import PageTable
from longreach_engine.cache.restore import Restore
from longreach_engine.messages import Logprobs, Request
from longreach_engine.plan import Chunk, SamplingMetadata, Scoring
from longreach_engine.sampling.processors import LogitsProcessors
from longreach_engine.scheduling.ngram import NgramProposer


class PriorityKey(NamedTuple):
    """Within a tenant, the lower key is admitted first and preempted last."""

    not_overdue: bool  # False during the time slice that `aging.py` gives it
    priority: int
    arrival: int


@dataclass(eq=False)
class Sequence:
    request: Request
    priority_key: PriorityKey
    tier: int
    page_table: PageTable
    stop_tokens: frozenset[int]
    processors: LogitsProcessors
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # so far, if the request asks for them
    proposer: NgramProposer = field(default_factory=NgramProposer)
    computed: int = 0  # tokens whose KV is written
    hits: dict[str, int] | None = None  # tokens from each level of the cache, at the first admission
    restore: Restore | None = None  # until this ends, the sequence holds pages but does not run
    restorable_spans: int = 2**31  # a restore has failed on the one after these
    pinned_tokens: int = 0  # for the request's `keep_seconds`
    admitted_step: int = 0  # the step at which it last got its pages
    last_turn: int = 0  # the step at which it was admitted, or last had its round-robin turn at prefill
    waited_seconds: float = 0.0  # in the waiting queue, while it was the oldest there
    furthest_computed: int = 0  # at the end of any of its time slices
    stalled_slices: int = 0  # how many of those got no further
    share: float = math.inf  # of the engine that its tenant needs to run it (`ranking.py`)
    share_since: int = 0  # the step at which that last shrank
    arrival_time: float = field(default_factory=time.monotonic)
    default_seed: int = field(default_factory=lambda: secrets.randbits(63))

    @property
    def length(self) -> int:
        return len(self.page_table.tokens)

    @property
    def is_running(self) -> bool:
        return self.page_table.slots > 0

    @property
    def tenant(self) -> str:
        return self.request.namespace[0] if self.request.namespace else ""

    @property
    def public_priority(self) -> int:
        """As other tenants see it: a tenant may give way to them, but cannot put itself first."""
        return max(self.priority_key.priority, 0)

    @property
    def reusable_spans(self) -> int:
        """How many full spans a hit may cover. The cache holds no logits."""
        if self.needs_prompt_logprobs:
            return len(self.prompt_logprobs) // self.page_table.span_size
        return self.page_table.reusable

    @property
    def cached_tokens(self) -> int:
        return sum((self.hits or {}).values())

    @property
    def uncomputed(self) -> int:
        """Tokens without KV: 1 in decode, and more in prefill, as after preemption or a change of tier."""
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether logits are still needed, from position `len(prompt_logprobs)` of the prompt onward."""
        requested = self.request.sampling.prompt_logprobs is not None
        return requested and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    def tokens_left(self, limit: int) -> int:
        return min((self.request.sampling.max_tokens or limit) - self.generated, limit - self.length)

    def accepts_draft(self, chunk: Chunk) -> bool:
        """Whether the draft token in this chunk is the one that was just sampled."""
        return self.computed == chunk.start and self.page_table.tokens[chunk.start :] == chunk.tokens

    def chunk(self, count: int, decode_follows: bool) -> Chunk:
        """`decode_follows` says that the token sampled after this chunk has a slot, and will run there."""
        start, stop = self.computed, self.computed + count
        reaches_end = stop == self.length
        scoring = None
        if self.needs_prompt_logprobs and stop > len(self.prompt_logprobs):
            targets = self.request.prompt[start + 1 : stop + 1]
            scoring = Scoring(targets, self.request.sampling.prompt_logprobs or 0)
        return Chunk(
            self.request.id,
            self.page_table.tokens[start:stop],
            start,
            self.tier,
            self.page_table.first_group_pages(),
            sampling=self._sampling_metadata(0) if reaches_end else None,
            next_sampling=self._sampling_metadata(1) if reaches_end and decode_follows else None,
            scoring=scoring,
            admitted_step=self.admitted_step,
            group_pages=self.page_table.plan_other_groups(start, stop, decode_follows),
        )

    def draft_chunks(self, tokens: list[int]) -> list[Chunk]:
        """A decode chunk for each draft token, to follow the sequence's own."""
        return [
            Chunk(
                self.request.id,
                array("i", [token]),
                self.computed + ahead,
                self.tier,
                self.page_table.first_group_pages(),
                self._sampling_metadata(ahead),
                is_draft=True,
                group_pages=self.page_table.plan_other_groups(
                    self.computed + ahead, self.computed + ahead + 1
                ),
            )
            for ahead, token in enumerate(tokens, 1)
        ]

    def _sampling_metadata(self, ahead: int) -> SamplingMetadata:
        """Each position of a reply has its own seed, so batching and preemption cannot change a token."""
        params = self.request.sampling
        request_seed = (self.default_seed if params.seed is None else params.seed) % 2**64
        seed = (request_seed << 32) | (self.generated + ahead)
        return SamplingMetadata(params, seed, self.processors.edits())
