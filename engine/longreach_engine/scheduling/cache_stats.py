"""A request's prefix cache hits at its first admission, and why the rest of its prompt missed."""

import time

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import Admission, MissCause
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.sequence import Sequence


def admission_stats(sequence: Sequence, cache: PrefixCache, cost_model: CostModel) -> Admission:
    return Admission(
        sequence.request.id,
        prompt_tokens=sequence.length,
        queue_seconds=time.monotonic() - sequence.arrival_time,
        hits=sequence.hits or {},
        misses=_misses(sequence, cache),
        saved_seconds=cost_model.seconds(0, sequence.computed),
    )


def _misses(sequence: Sequence, cache: PrefixCache) -> dict[MissCause, int]:
    cached, table, page_size = sequence.computed, sequence.page_table, cache.page_size
    if sequence.needs_prompt_logprobs:
        return {"scoring": sequence.length - cached}
    cached_pages, partial_page_tokens = divmod(cached, page_size)
    evicted = max(page_size * cache.count_evicted(table, cached_pages) - partial_page_tokens, 0)
    adjacent_tiers = sequence.tier // 2, max(sequence.tier * 2, 1)
    pages_in_other_tier = max(
        len(cache.match(cache.new_page_table(table.tokens, tier, sequence.request.namespace)))
        for tier in adjacent_tiers
    )
    other_tier = max(page_size * pages_in_other_tier - cached - evicted, 0)
    return {"evicted": evicted, "tier": other_tier, "new": sequence.length - cached - evicted - other_tier}
