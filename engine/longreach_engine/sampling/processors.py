"""A request's logits processors: penalties, `logit_bias`, `min_tokens` and its grammar.

The scheduler keeps this state, so it holds no tensors. `logits.py` applies the edits that it asks for.
"""

import math
from array import array
from collections import Counter
from typing import Protocol

from longreach_engine.errors import GrammarError
from longreach_engine.messages import Request
from longreach_engine.plan import LogitsEdits


class GrammarMatcher(Protocol):
    """A reply's state in its grammar: the part of llguidance's `LLMatcher` that is used."""

    def compute_bitmask(self) -> bytes: ...

    def consume_token(self, token: int, /) -> bool: ...

    def is_stopped(self) -> bool: ...

    def get_error(self) -> str: ...


class LogitsProcessors:
    def __init__(self, request: Request, stop_tokens: frozenset[int], matcher: GrammarMatcher | None) -> None:
        self._params = params = request.sampling
        self._stop_tokens, self._matcher = stop_tokens, matcher
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._generated = 0
        self._biases = dict(params.logit_bias)
        # Empty without a repetition penalty. The array is the same tokens, in a form that copies quickly.
        self._repeated = set(request.prompt) if params.repetition_penalty != 1 else set()
        self._repeated_array = array("i", self._repeated)

    @property
    def active(self) -> bool:
        """Whether the logits of the next token, or of any later one, need edits."""
        penalized = self._params.presence_penalty or self._params.frequency_penalty or self._repeated
        return bool(penalized or self._biases or self._matcher or self._banned)

    @property
    def grammar_complete(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def _banned(self) -> frozenset[int]:
        return self._stop_tokens if self._generated < self._params.min_tokens else frozenset()

    def edits(self) -> LogitsEdits | None:
        """For the next token."""
        if not self.active:
            return None
        biases = self._biases | dict.fromkeys(self._banned, -math.inf)
        bitmask = self._matcher.compute_bitmask() if self._matcher else None
        self._check_grammar()
        return LogitsEdits(self._repeated_array[:], array("i", biases), array("f", biases.values()), bitmask)

    def accept(self, token: int) -> None:
        """Take note of a sampled token."""
        params = self._params
        self._generated += 1
        if params.presence_penalty or params.frequency_penalty:
            self._counts[token] += 1
            penalty = params.presence_penalty + params.frequency_penalty * self._counts[token]
            self._biases[token] = params.logit_bias.get(token, 0) - penalty
        if self._repeated and token not in self._repeated:
            self._repeated.add(token)
            self._repeated_array.append(token)
        if self._matcher:
            self._matcher.consume_token(token)
            self._check_grammar()

    def _check_grammar(self) -> None:
        if self._matcher and (error := self._matcher.get_error()):
            cause = error.strip().partition("\n")[0][:200]
            raise GrammarError(
                f"The grammar or schema is invalid, endless, or too complex to follow: {cause}"
            )
