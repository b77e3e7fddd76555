"""A request's state inside the engine."""

import secrets
import time
from array import array
from dataclasses import dataclass, field

from longreach_engine.cache.chain import Chain
from longreach_engine.cache.levels import Restore
from longreach_engine.messages import Logprobs, Request
from longreach_engine.plan import Chunk, Draw, Scoring
from longreach_engine.scheduling.lookup import Lookup
from longreach_engine.scheduling.steering import Steering


@dataclass(eq=False)
class Sequence:
    request: Request
    rank: tuple[int, int]  # priority, then order of arrival; the lower keeps its pages when they run short
    tier: int
    chain: Chain
    stop_tokens: frozenset[int]
    steering: Steering
    scores: list[Logprobs] = field(default_factory=list)  # of the prompt's tokens, if it asks for them
    lookup: Lookup = field(default_factory=Lookup)
    computed: int = 0  # tokens whose KV is written
    hits: dict[str, int] | None = None  # tokens from each level of the cache, at the first admission
    restore: Restore | None = None  # until it ends, the sequence holds pages but does not run
    kept_tokens: int = 0
    admitted: int = 0  # the step at which it last got its pages
    last_turn: int = 0  # the step in which it was admitted, or last had its turn at a share of one
    awaited: bytes | None = None  # the key of a page that another sequence is about to write
    arrived: float = field(default_factory=time.monotonic)
    own_seed: int = field(default_factory=lambda: secrets.randbits(63))

    @property
    def length(self) -> int:
        return len(self.chain.tokens)

    @property
    def cached_tokens(self) -> int:
        return sum((self.hits or {}).values())

    @property
    def lag(self) -> int:
        """Tokens without KV: 1 while decoding, and more after arrival, preemption or a new tier."""
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def unscored(self) -> bool:
        """Whether logits are still needed from prompt positions `len(scores)` onward."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return wanted and len(self.scores) < len(self.request.prompt) - 1

    def tokens_left(self, limit: int) -> int:
        return min((self.request.sampling.max_tokens or limit) - self.generated, limit - self.length)

    def goes_on_with(self, chunk: Chunk) -> bool:
        """Whether a guessed chunk turned out to be this sequence's next decode."""
        return self.computed == chunk.start and self.chain.tokens[chunk.start :] == chunk.tokens

    def chunk(self, count: int, goes_on: bool) -> Chunk:
        """`goes_on` says that the token drawn after this chunk will have a slot, and be decoded there."""
        tokens, ends = self.chain.tokens[self.computed : self.computed + count], count == self.lag
        scoring = None
        if self.unscored and self.computed + count > len(self.scores):
            targets = self.request.prompt[self.computed + 1 : self.computed + 1 + count]
            scoring = Scoring(targets, self.request.sampling.prompt_logprobs or 0)
        draws = self._draw(0) if ends else None, self._draw(1) if ends and goes_on else None
        return Chunk(
            self.request.id,
            tokens,
            self.computed,
            self.tier,
            self.chain.pages[:],
            *draws,
            scoring,
            self.admitted,
        )

    def guessed(self, tokens: list[int]) -> list[Chunk]:
        return [
            Chunk(
                self.request.id,
                array("i", [token]),
                self.computed + ahead,
                self.tier,
                self.chain.pages[:],
                self._draw(ahead),
                guessed=True,
            )
            for ahead, token in enumerate(tokens, 1)
        ]

    def _draw(self, ahead: int) -> Draw:
        sampling = self.request.sampling
        seed = self.own_seed if sampling.seed is None else sampling.seed
        return Draw(sampling, seed % 2**64 << 32 | self.generated + ahead, self.steering.shaping())
