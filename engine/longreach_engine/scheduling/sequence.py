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

    def chunk(self, count: int) -> Chunk:
        draw = None
        if count == self.lag:
            sampling = self.request.sampling
            seed = self.own_seed if sampling.seed is None else sampling.seed
            draw = Draw(sampling, seed % 2**64 << 32 | self.generated)
        tokens = self.chain.tokens[self.computed : self.computed + count]
        return Chunk(self.request.id, tokens, self.computed, self.tier, self.chain.pages[:], draw)
