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
    cached, table, size = sequence.computed, sequence.page_table, cache.span_size
    if sequence.needs_prompt_logprobs:
        return {"scoring": sequence.length - cached}
    adjacent_tiers = sequence.tier // 2, max(sequence.tier * 2, 1)
    spans_in_other_tier = max(_spans_in_tier(sequence, tier, cache) for tier in adjacent_tiers)
    ends: dict[MissCause, int] = {  # each cause explains the tokens up to here
        "state": table.matched * size,
        "evicted": table.reused * size,
        "tier": spans_in_other_tier * size,
        "new": sequence.length,
    }
    misses = {}
    for cause, end in ends.items():
        misses[cause] = max(end - cached, 0)
        cached += misses[cause]
    return misses


def _spans_in_tier(sequence: Sequence, tier: int, cache: PrefixCache) -> int:
    """How many would hit there. Mostly not even the first is known, and then the rest need not be hashed."""
    tokens, namespace = sequence.page_table.tokens, sequence.request.namespace
    first_span = cache.new_page_table(tokens[: cache.span_size + 1], tier, namespace)
    if tier == sequence.tier or not cache.index.count_known(first_span, first_span.reusable):
        return 0
    table = cache.new_page_table(tokens, tier, namespace)
    return cache.estimate_hit(table, table.reusable)
