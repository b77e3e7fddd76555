"""Work past a sequence's last token: guessed tokens, and the decode that a GPU starts early.

A guess is an ordinary decode of a token that has not been drawn yet. It counts only if that very token
is then drawn, with the seed that it would have had anyway. So guessing changes no reply.
"""

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import EngineConfig
from longreach_engine.messages import EngineInfo
from longreach_engine.plan import Chunk
from longreach_engine.scheduling.budget import Clock
from longreach_engine.scheduling.sequence import Sequence

_MOST_GUESSES = 15
_MARGIN = 2  # a guess must promise this many times what it costs
_LEAST_CHANCE_AHEAD = 0.5  # guessing costs more where it stops a runner from running ahead


class Lookahead:
    def __init__(self, config: EngineConfig, info: EngineInfo, cache: PrefixCache, clock: Clock) -> None:
        self._config, self._info, self._cache, self._clock = config, info, cache, clock
        self._promised = False  # whether the runner may have started this step's decodes already

    def chunks(self, counts: dict[Sequence, int]) -> list[Chunk]:
        """A chunk for each sequence's count, with its guesses after it."""
        guesses = self._guesses(list(counts))
        promising = self._info.runs_ahead and not guesses
        if self._promised:
            guesses = {}
        chunks = []
        for sequence, count in counts.items():
            own = guesses.get(sequence, [])
            own = own[: self._room(sequence, len(own))]
            chunks += [
                sequence.chunk(count, promising and self._room(sequence, 1) > 0),
                *sequence.guessed(own),
            ]
        self._promised = any(chunk.next_draw for chunk in chunks)
        return chunks

    def _guesses(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Those that should yield tokens faster than the step does without them. Prompts leave no time."""
        if self._config.speculation == "none" or not sequences or any(each.lag > 1 for each in sequences):
            return {}
        work_per_token = self._clock.decoding([each.computed for each in sequences]) / len(sequences)
        guesses, rows = {}, self._config.max_running - len(sequences)
        for sequence in sequences:
            least = _MARGIN * self._clock.further_token(sequence.computed) / work_per_token
            least = max(least, _LEAST_CHANCE_AHEAD * self._info.runs_ahead)
            if least >= 1 or sequence.steering.active:
                continue
            if own := sequence.lookup.guesses(sequence.chain.tokens, least, min(rows, _MOST_GUESSES)):
                guesses[sequence], rows = own, rows - len(own)
        return guesses

    def _room(self, sequence: Sequence, wanted: int) -> int:
        """How many of that many decodes can follow this one, which is given slots for them."""
        if not wanted or sequence.lag > 1 or sequence.steering.active:
            return 0
        count = min(wanted, sequence.tokens_left(self._info.limit) - 1)
        while self._info.tiers.of(sequence.length + count) != sequence.tier:
            count -= 1
        return count if self._cache.grow(sequence.chain, ahead=count) else 0
