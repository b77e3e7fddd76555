"""Work past a sequence's last token: speculative decoding, and slots for the GPU's async scheduling.

A draft token runs as an ordinary decode, before it has been sampled. It is accepted only if that very
token is then sampled, with the seed that it would have had anyway. So speculation changes no reply.
"""

from collections.abc import Callable

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import EngineConfig
from longreach_engine.messages import EngineInfo
from longreach_engine.plan import Chunk
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.sequence import Sequence

_MAX_DRAFT_TOKENS = 15
_MIN_PAYOFF = 2  # a draft token's expected saving must be this many times its cost
_MIN_ASYNC_ACCEPTANCE = 0.5  # a step with drafts cannot be scheduled asynchronously, so they cost more there


class Speculator:
    def __init__(
        self, config: EngineConfig, info: EngineInfo, cache: PrefixCache, cost_model: CostModel
    ) -> None:
        self._config, self._info, self._cache, self._cost_model = config, info, cache, cost_model
        self._decodes_in_flight = False  # whether the runner may have started this step's decodes already

    def chunks(self, counts: dict[Sequence, int], fail: Callable[[Sequence, Exception], None]) -> list[Chunk]:
        """A chunk of that many tokens for each sequence, followed by its draft chunks."""
        drafts = self._propose(list(counts))
        # Drafts cannot join decodes in flight. They wait for the next step, so that must not start early.
        start_next_early = self._info.async_scheduling and not drafts
        if self._decodes_in_flight:
            drafts = {}
        chunks = []
        for sequence, wanted in counts.items():
            count = (
                self._cache.reserve_slots(sequence.page_table, sequence.computed + wanted) - sequence.computed
            )
            proposed = drafts.get(sequence, [])
            draft_tokens = proposed[: self._reserve_for_drafts(sequence, len(proposed))]
            decode_follows = start_next_early and self._reserve_for_next_decode(sequence)
            try:
                chunks += [sequence.chunk(count, decode_follows), *sequence.draft_chunks(draft_tokens)]
            except Exception as error:  # from its logits processors
                fail(sequence, error)
        self._decodes_in_flight = any(chunk.next_sampling for chunk in chunks)
        return chunks

    def _propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """The drafts that should yield tokens faster than plain decoding. No drafts while a prefill runs."""
        any_prefill = any(sequence.uncomputed > 1 for sequence in sequences)
        if self._config.speculation == "none" or not sequences or any_prefill:
            return {}
        depths = [sequence.computed for sequence in sequences]
        plain_token_cost = self._cost_model.decode_step_cost(depths) / len(sequences)
        drafts, rows_left = {}, self._config.max_running - len(sequences)
        for sequence in sequences:
            min_acceptance = (
                _MIN_PAYOFF * self._cost_model.draft_token_cost(sequence.computed) / plain_token_cost
            )
            if self._info.async_scheduling:
                min_acceptance = max(min_acceptance, _MIN_ASYNC_ACCEPTANCE)
            if min_acceptance >= 1 or sequence.processors.active:
                continue
            max_tokens = min(rows_left, _MAX_DRAFT_TOKENS)
            if tokens := sequence.proposer.propose(sequence.page_table.tokens, min_acceptance, max_tokens):
                drafts[sequence] = tokens
                rows_left -= len(tokens)
        return drafts

    def _reserve_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Recurrent state cannot be rolled back, so each draft token writes a state of its own."""
        count, state = self._reserve_lookahead_slots(sequence, wanted), sequence.page_table.state
        return count if not (count and state) or state.reserve(count + 1) else 0

    def _reserve_for_next_decode(self, sequence: Sequence) -> bool:
        state = sequence.page_table.state
        return self._reserve_lookahead_slots(sequence, 1) > 0 and (not state or state.reserve_next_decode())

    def _reserve_lookahead_slots(self, sequence: Sequence, wanted: int) -> int:
        """Allocate slots for up to `wanted` decodes after this step's, and return how many."""
        if not wanted or sequence.uncomputed > 1 or sequence.processors.active:
            return 0
        count = min(wanted, sequence.tokens_left(self._info.limit) - 1)
        while self._info.tiers.of(sequence.length + count) != sequence.tier:
            count -= 1
        return self._cache.reserve_slots(sequence.page_table, sequence.length + count) - sequence.length
