"""The account of a request's first admission: what the cache had, and why it lacked the rest."""

import time

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import Admission, MissCause
from longreach_engine.scheduling.budget import Clock
from longreach_engine.scheduling.sequence import Sequence


def describe_admission(sequence: Sequence, cache: PrefixCache, clock: Clock) -> Admission:
    cached, waited = sequence.computed, time.monotonic() - sequence.arrived
    misses, saved = _misses(sequence, cache), clock.seconds(0, cached)
    return Admission(sequence.request.id, sequence.length, sequence.hits or {}, misses, saved, waited)


def _misses(sequence: Sequence, cache: PrefixCache) -> dict[MissCause, int]:
    cached, chain = sequence.computed, sequence.chain
    if sequence.unscored:
        return {"scoring": sequence.length - cached}
    evicted = max(
        cache.page_size * cache.once_cached(chain, cached // cache.page_size) - cached % cache.page_size, 0
    )
    neighbours = sequence.tier // 2, max(sequence.tier * 2, 1)
    elsewhere = max(
        len(cache.match(cache.chain(chain.tokens, tier, sequence.request.namespace))) for tier in neighbours
    )
    tier = max(cache.page_size * elsewhere - cached - evicted, 0)
    return {"evicted": evicted, "tier": tier, "new": sequence.length - cached - evicted - tier}
