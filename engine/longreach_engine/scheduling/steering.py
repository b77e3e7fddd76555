"""What a reply so far means for its next token: penalties, biases, a least length and a grammar."""

import math
from array import array
from collections import Counter
from typing import Protocol

from longreach_engine.messages import Request
from longreach_engine.plan import Shaping


class Matcher(Protocol):
    """A place in a grammar."""

    def compute_bitmask(self) -> bytes: ...

    def consume_token(self, token: int, /) -> bool: ...

    def is_stopped(self) -> bool: ...

    def is_error(self) -> bool: ...


class Steering:
    def __init__(self, request: Request, stop_tokens: frozenset[int], matcher: Matcher | None) -> None:
        self._sampling = sampling = request.sampling
        self._stop_tokens, self._matcher = stop_tokens, matcher
        self._counts: Counter[int] = Counter()
        self._generated = 0
        self._shifts = dict(sampling.logit_bias)
        self._seen = set(request.prompt) if sampling.repetition_penalty != 1 else set()
        self._seen_in_order = array("i", self._seen)

    @property
    def active(self) -> bool:
        """Whether the next draw, or any later one, needs shaping."""
        sampling = self._sampling
        penalized = sampling.presence_penalty or sampling.frequency_penalty or self._seen
        return bool(penalized or self._shifts or self._matcher or self._banned)

    @property
    def complete(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def failed(self) -> bool:
        return self._matcher is not None and self._matcher.is_error()

    @property
    def _banned(self) -> frozenset[int]:
        return self._stop_tokens if self._generated < self._sampling.min_tokens else frozenset()

    def shaping(self) -> Shaping | None:
        if not self.active:
            return None
        shifts = self._shifts | dict.fromkeys(self._banned, -math.inf)
        allowed = self._matcher.compute_bitmask() if self._matcher else None
        return Shaping(self._seen_in_order[:], array("i", shifts), array("f", shifts.values()), allowed)

    def record(self, token: int) -> None:
        sampling = self._sampling
        self._generated += 1
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._shifts[token] = sampling.logit_bias.get(token, 0) - penalty
        if self._seen and token not in self._seen:
            self._seen.add(token)
            self._seen_in_order.append(token)
        if self._matcher:
            self._matcher.consume_token(token)
