"""A request's state inside the engine."""

import secrets
import time
from dataclasses import dataclass, field

from longreach_engine.cache.prefix import Chain
from longreach_engine.messages import Request
from longreach_engine.plan import Chunk, Draw


@dataclass(eq=False)
class Sequence:
    request: Request
    rank: int  # order of arrival; the lower keeps its pages when they run short
    tier: int
    chain: Chain
    computed: int = 0  # tokens whose KV is written
    cached_tokens: int | None = None  # set at the first admission
    last_turn: int = 0  # the step in which it was admitted, or last had its turn at a share of one
    awaited: bytes | None = None  # the key of a page that another sequence is about to write
    arrived: float = field(default_factory=time.monotonic)
    own_seed: int = field(default_factory=lambda: secrets.randbits(63))

    @property
    def length(self) -> int:
        return len(self.chain.tokens)

    @property
    def lag(self) -> int:
        """Tokens without KV: 1 while decoding, and more after arrival, preemption or a new tier."""
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    def chunk(self, count: int, goes_on: bool) -> Chunk:
        """`goes_on` says that the token drawn after this chunk will have a slot, and be decoded there."""
        tokens, ends = self.chain.tokens[self.computed : self.computed + count], count == self.lag
        draws = self._draw(0) if ends else None, self._draw(1) if ends and goes_on else None
        return Chunk(self.request.id, tokens, self.computed, self.tier, self.chain.pages[:], *draws)

    def _draw(self, ahead: int) -> Draw:
        sampling = self.request.sampling
        seed = self.own_seed if sampling.seed is None else sampling.seed
        return Draw(sampling, seed % 2**64 << 32 | self.generated + ahead)
